"""Moved to `reducers.py`."""

from nbsafe.snapshot.pickling.reducers import ANNOTATED as ANNOTATED
