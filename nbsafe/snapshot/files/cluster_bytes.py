"""Moved to `large.py`."""

from nbsafe.snapshot.files.large import instances_of as instances_of
