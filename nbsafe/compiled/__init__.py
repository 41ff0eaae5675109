"""numba's objects in workers, and compiling them once. This is the only user of numba's private API."""

from __future__ import annotations

import importlib

from nbsafe.runtime.faults import log_fault
from nbsafe.runtime.patches import Patches

_PARTS = ("type_pickles", "reducers", "boxes", "numbas_cache", "cache", "signatures", "forks")

_installed: list[Patches] = []
_was_installed = False


def install_for_good() -> None:
    """For a process that is sent something of numba's before, or without, any definition."""
    if not _was_installed:
        install(Patches())


def install(patches: Patches) -> None:
    """Call once numba has been imported. A part that does not fit this numba is left out whole."""
    global _was_installed
    if _installed:
        return
    _was_installed = True
    patches.add(_installed, patches)
    for name in _PARTS:
        hooks = Patches()
        try:
            importlib.import_module(f"{__name__}.{name}").install(hooks)
        except Exception:
            log_fault(f"installing {__name__}.{name}")
            hooks.undo()
        else:
            patches.on_undo(hooks.undo)
