"""`%%portable`, and `%portable` with its commands. `commands.py` has the magics; the rest is their work.

listing        `%portable` alone, and JupyterLab's tooltip for one cell
taken_along    the data that goes with some code, for those two
cleaning       `%portable clean`
debugging      `%portable debug`
export         `%portable export`
tables         how tables and sizes are shown

`%portable add` is in `notebook/adding.py`, and `%portable check` in `notebook/guarding.py`. All run in the kernel.
"""
