"""`%%portable`, and `%portable` with its commands. `commands.py` has the magics; the rest is their work."""
