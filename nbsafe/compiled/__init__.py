"""numba's objects in workers, and compiling them once. This is the only user of numba's private API."""

from __future__ import annotations

import importlib

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

# Imported late, as they import numba. With each, what the user risks if it does not fit the installed numba.
_UNSENDABLE = "numba's objects may fail to reach workers"
_PARTS = {
    "pickling.type_reducers": _UNSENDABLE,
    "pickling.reducers": _UNSENDABLE,
    "pickling.box_classes": _UNSENDABLE,
    "cache.numbas_cache": "a portable function with `cache=True` may fail in workers",
    "cache.threads": "",
    "cache.hooks": "",  # before the next, which wraps the same methods in a subclass
    "pickling.added_signatures": "a numba function may choose other types in a worker than it does here",
    "forks": "a worker that is forked while numba compiles may hang",
}

# Format 1 names modules that were once in this package. They must be in `sys.modules` before Python looks for them.
importlib.import_module("nbsafe.transport")


class _Installation(InheritedState):
    def __init__(self) -> None:
        self.present: list[Patches] = []
        self.has_been_made = False


def install_for_good() -> None:
    """For a process that is sent something of numba's before, or without, any definition."""
    if not _Installation.here().has_been_made:
        install(Patches())


def install(patches: Patches) -> None:
    """Call once numba has been imported. A part that does not fit this numba is left out whole."""
    installation = _Installation.here()
    if installation.present:
        return
    installation.has_been_made = True
    patches.add(installation.present, patches)
    for name, risk in _PARTS.items():
        hooks = Patches()
        with surviving(f"installing {__name__}.{name}", risk):
            importlib.import_module(f"{__name__}.{name}").install(hooks)
            patches.on_undo(hooks.undo)
            continue
        hooks.undo()
