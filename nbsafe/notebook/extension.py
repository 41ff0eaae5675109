"""`%load_ext nbsafe` and `%unload_ext nbsafe`."""

from __future__ import annotations

import importlib
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState
from nbsafe.libraries import adapters, by_name
from nbsafe.notebook import frontend, guarding, tasks
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import history_of
from nbsafe.notebook.magics import commands
from nbsafe.notebook.settings import NBSafe
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.pickling import class_tracking, messages, sentinels
from nbsafe.snapshot.sending import texts


class _Shells(InheritedState):
    def __init__(self) -> None:
        self.loaded: dict[Any, Patches] = {}
        self.cells: dict[Any, Cells] = {}


def load(shell: Any) -> None:
    unload(shell)
    patches = _Shells.here().loaded[shell] = Patches()
    history = history_of(shell)
    cells = _Shells.here().cells.get(shell) or _Shells.here().cells.setdefault(shell, Cells(shell, history))
    settings = NBSafe(parent=shell)
    patches.add(shell.configurables, settings)
    history.install(patches)
    patches.add(history.before_run, texts.note)
    cells.install(patches)
    commands.install(patches, shell, cells, history)
    tasks.install(patches, shell, history, settings)
    adapters.install(patches, guarding.install(patches, shell, settings))
    frontend.install(patches, shell, cells, history)
    patches.when_imported("numba", lambda _: importlib.import_module("nbsafe.compiled").install(patches))
    patches.on_undo(sentinels.Sentinels.here().patches.undo)
    class_tracking.share_with_joblib(patches)
    messages.announce_other_messages(patches)
    patches.at_exit(by_name.flush)
    spool.remove_abandoned()
    if hasattr(shell, "kernel"):
        shell.observe(_remove_temporary_files, "exit_now")
        patches.on_undo(lambda: shell.unobserve(_remove_temporary_files, "exit_now"))


def unload(shell: Any) -> None:
    if shell in _Shells.here().loaded:
        by_name.flush()
        _Shells.here().loaded.pop(shell).undo()


def _remove_temporary_files(change: Any) -> None:
    """At the request to shut down: a kernel that has workers is usually killed before `atexit` gets its turn."""
    if change["new"]:
        spool.close()
