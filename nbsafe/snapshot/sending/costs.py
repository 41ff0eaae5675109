"""Moved to `snapshots.py`."""

Costs = object
