"""The names by which `frontend.py` reaches `notebook/fix.py`."""
