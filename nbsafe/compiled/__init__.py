"""Support for numba, in the kernel and in workers. No other folder uses numba's private names.

It has two independent jobs:

    pickling/    sends what numba has made: functions, types, jitclass instances and typed containers
    cache/       lets one process load the machine code that another has compiled

The other modules serve both, or the rest of nbsafe. Those marked * never import numba, so anyone may import them.

    kinds *        tells numba's objects apart, and reads their private attributes
    inspection *   answers the questions of the guard and the magics
    settings *     the cache's size and off switch
    numba_types    takes numba's types apart
    patching       wraps numba's functions so that a change in numba cannot break compiling

`install` is called when the process imports numba. nbsafe never imports it first.
"""

from __future__ import annotations

import importlib
from functools import partial

from nbsafe.compiled import kinds
from nbsafe.definitions import registry
from nbsafe.hooks.faults import log_fault, surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

# The modules that hook numba, each with what the user risks if it does not fit the installed release.
_UNSENDABLE = "numba's objects may fail to reach workers"
_PARTS = {
    "patching": "a worker that is forked while numba compiles may hang",
    "pickling.reducers": _UNSENDABLE,
    "pickling.box_classes": _UNSENDABLE,
    "cache.numbas_cache": "a portable function with `cache=True` may fail in workers",
    # Without it, workers compile for themselves, and NB304 is not given. The next one wraps the same methods after it.
    "cache.hooks": "",
    "pickling.added_signatures": "a numba function may choose other types in a worker than it does here",
}

# Format 1 names modules that were once in this package. They must be in `sys.modules` before Python looks for them.
importlib.import_module("nbsafe.transport")


class _Installation(InheritedState):
    """Whether numba is hooked in this process, and whether it ever has been."""

    def __init__(self) -> None:
        self.present: list[Patches] = []  # one item while the hooks are in place, and else none
        self.has_been_made = False  # stays true after `%unload_ext`


def install(patches: Patches) -> None:
    """Hooks numba, which must have been imported. A part that does not fit this numba is left out whole."""
    installation = _Installation.here()
    if installation.present:
        return
    installation.has_been_made = True
    patches.add(installation.present, patches)
    for name, risk in _PARTS.items():
        part = Patches()
        patches.on_undo(part.undo)
        try:
            importlib.import_module(f"{__name__}.{name}").install(part)
        except Exception as error:
            part.undo()
            log_fault(f"installing {__name__}.{name}", error)
            if risk:
                patches.add(registry.observers, partial(_warn_if_numbas, risk, error))


def install_for_good() -> None:
    """Hooks numba in a process that is sent one of its objects before, or without, any definition.

    Nothing undoes these hooks. It does nothing if numba has been hooked before, so that loading a pickle does not
    reverse `%unload_ext`.
    """
    if not _Installation.here().has_been_made:
        install(Patches())


def _warn_if_numbas(risk: str, error: Exception, definition: registry.Definition) -> None:
    """Gives NB308 for a part that is missing, once a portable cell makes something that needs it."""
    if kinds.kind_of(definition.obj) is not None:
        with surviving("hooking this version of numba", risk):
            raise error.with_traceback(None)
