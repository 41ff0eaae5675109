"""Makes a fork wait while another thread compiles, or the child would inherit numba's lock held, and hang.

Pools pickle on a thread of their own, and pickling a jitclass instance for the first time compiles.
"""

from __future__ import annotations

import os
import threading

from numba.core.compiler_lock import global_compiler_lock

from nbsafe.runtime.patches import Patches

_installed: list[Patches] = []  # a fork hook cannot be removed
_forking = threading.local()


def _before() -> None:
    _forking.holds_lock = False
    if _installed:
        global_compiler_lock.acquire()
        _forking.holds_lock = True


def _after() -> None:
    if _forking.holds_lock:
        global_compiler_lock.release()


def install(patches: Patches) -> None:
    patches.add(_installed, patches)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
