"""One file for each code. `checks.py` says which of them run when."""
