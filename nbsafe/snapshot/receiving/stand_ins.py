"""Until `hooks/upcalls.py` has moved."""

from nbsafe.snapshot.receiving.resolving import hand_over

__all__ = ["hand_over"]
