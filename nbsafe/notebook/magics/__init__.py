"""`%%portable`, and `%portable` with its commands. `commands.py` has the magics; the rest is their work.

listing        `%portable` alone
cleaning       `%portable clean`
debugging      `%portable debug`
export         `%portable export`
withdrawing    `%portable withdraw`
cell_summary   what has become of one cell's definitions, for the listing and for JupyterLab's tooltip
taken_along    the data that goes with them, for the same two
tables         how tables and sizes are shown

`%portable add` is in `notebook/adding.py`, and `%portable check` in `notebook/guarding.py`. All run in the kernel.
"""
