"""Makes a fork wait while another thread compiles, or the child would inherit numba's lock held, and hang.

Pools pickle on a thread of their own, and pickling a jitclass instance for the first time compiles.
"""

from __future__ import annotations

import os

from numba.core.compiler_lock import global_compiler_lock

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class _Registration(InheritedState):
    def __init__(self) -> None:
        self.is_made = False


def install(patches: Patches) -> None:
    """The lock's own methods are written in C, so no interrupt can land in the one that releases it."""
    if hasattr(os, "register_at_fork") and not _Registration.here().is_made:
        lock = global_compiler_lock._lock
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
        _Registration.here().is_made = True
