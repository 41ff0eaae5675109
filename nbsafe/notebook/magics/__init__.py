"""`%%portable`, and `%portable` with its commands."""
