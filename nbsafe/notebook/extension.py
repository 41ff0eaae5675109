"""`%load_ext nbsafe` and `%unload_ext nbsafe`: the one place that connects every part of nbsafe to a shell.

Each part makes its hooks through one `Patches`, so unloading is undoing that. The log of cells and the notebook's
definitions stay, and are taken up again by the next `%load_ext`.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.libraries import adapters, saved_files
from nbsafe.notebook import frontend, guarding, tasks
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.magics import commands
from nbsafe.saved import constants
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.pickling import class_tracking, messages, sentinels, shared_globals


@functools.cache
def state_of(shell: Any) -> tuple[Cells, Patches]:
    """The shell's `Cells`, which stays after unloading, and the hooks that nbsafe has in it at present."""
    return Cells(shell), Patches()


def load(shell: Any) -> None:
    """Installs all of nbsafe's hooks in the shell, after undoing those of any earlier load.

    The log of cells is installed before `Cells`, whose callbacks count on the log's having run first.
    """
    cells, patches = state_of(shell)
    patches.undo()
    history, settings = cells.history, cells.history.settings

    # The notebook: its settings, cells, magics and front end.
    patches.add(shell.configurables, settings)
    history.install(patches)
    cells.install(patches)
    commands.install(patches, cells)
    frontend.install(patches, cells)

    # Parallel calls: what surrounds a task, the guard, and each library's adapter.
    tasks.install(patches, shell, history, settings)
    adapters.install(patches, guarding.install(patches, shell, settings))
    patches.when_imported("numba", lambda _: importlib.import_module("nbsafe.compiled").install(patches))
    patches.on_undo(sentinels.Sentinels.here().patches.undo)
    class_tracking.share_with_joblib(patches)
    shared_globals.install(patches)
    messages.announce_other_messages(patches)

    # Files: those that the user saves, and nbsafe's temporary ones.
    constants.install(patches, shell)
    saved_files.install(patches)
    spool.remove_abandoned()
    if hasattr(shell, "kernel"):
        shell.observe(_remove_temporary_files, "exit_now")
        patches.on_undo(lambda: shell.unobserve(_remove_temporary_files, "exit_now"))


def unload(shell: Any) -> None:
    _, patches = state_of(shell)
    patches.undo()


def _remove_temporary_files(change: Any) -> None:
    """Deletes nbsafe's temporary files at the request to shut down.

    `atexit` is too late: a kernel that has workers is usually killed before that gets its turn.
    """
    if change["new"]:
        spool.close()
