"""`%load_ext nbsafe` and `%unload_ext nbsafe`."""

from __future__ import annotations

import importlib
from typing import Any

from nbsafe.notebook import frontend, guarding
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import history_of
from nbsafe.notebook.magics import commands
from nbsafe.notebook.settings import NBSafe
from nbsafe.pickling import class_tracking, entry_points, sentinels
from nbsafe.runtime.patches import Patches
from nbsafe.senders import adapters
from nbsafe.sending import costs, saving
from nbsafe.storage import spool

_loaded: dict[Any, Patches] = {}
_cells: dict[Any, Cells] = {}


def load(shell: Any) -> None:
    unload(shell)
    patches = _loaded[shell] = Patches()
    history = history_of(shell)
    cells = _cells.get(shell) or _cells.setdefault(shell, Cells(shell, history))
    settings = NBSafe(parent=shell)
    patches.add(shell.configurables, settings)
    history.install(patches)
    cells.install(patches)
    commands.install(patches, shell, cells.origin, history)
    adapters.install(patches, guarding.install(patches, shell, settings))
    frontend.install(patches, shell, history)
    patches.when_imported("numba", lambda _: importlib.import_module("nbsafe.compiled").install(patches))
    patches.add(saving.on_globals_saved, lambda names, definition: _notices().saved_globals(names, definition))
    patches.add(saving.on_store_error, lambda error: _notices().store_unusable(error))
    patches.add(entry_points.on_older_class, lambda name: _notices().older_class(name))
    patches.add(costs.on_slow_global, lambda name: _notices().slow_global(name))
    patches.on_undo(sentinels.patches.undo)
    class_tracking.share_with_joblib(patches)
    saving.flush_at_exit()
    spool.remove_abandoned()
    if hasattr(shell, "kernel"):
        shell.observe(_remove_temporary_files, "exit_now")
        patches.on_undo(lambda: shell.unobserve(_remove_temporary_files, "exit_now"))


def unload(shell: Any) -> None:
    if shell in _loaded:
        saving.flush()
        _loaded.pop(shell).undo()


def _remove_temporary_files(change: Any) -> None:
    """At the request to shut down: a kernel that has workers is usually killed before `atexit` gets its turn."""
    if change["new"]:
        spool.close()


def _notices() -> Any:
    return importlib.import_module("nbsafe.diagnostics.notices")
