"""Makes a fork wait while another thread compiles, or the child would inherit numba's lock held, and hang.

Pools pickle on a thread of their own, and pickling a jitclass instance for the first time compiles.
"""

from __future__ import annotations

from numba.core.compiler_lock import global_compiler_lock

from nbsafe.hooks.patches import Patches


def install(patches: Patches) -> None:
    lock = global_compiler_lock
    patches.at_fork(before=lock.acquire, in_parent=lock.release, in_child=lock.release)
