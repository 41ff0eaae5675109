"""Connects what surrounds tasks (nbsafe/tasks) to the shell: its cells, its set-up cells and its tracebacks.

It runs in the kernel. The code in nbsafe/tasks cannot import the log of cells, so this tells it where a line of a
worker's traceback is in the editor, when a cell ends, and which settings a set-up cell changed.
"""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import store
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History, listen
from nbsafe.notebook.settings import NBSafe
from nbsafe.tasks import chunks, mailbox, progress, surroundings, tracebacks
from nbsafe.tasks.settings.comparing import KernelSettings, Reading


def install(patches: Patches, shell: Any, history: History, settings: NBSafe) -> None:
    surroundings.install(patches, shell, settings)
    patches.add(mailbox.on_tick(), progress.show_all)
    kernel_settings = KernelSettings.here()
    before_set_up: dict[CellRun, Reading] = {}

    def locate(filename: str, line: int) -> str | None:
        """Names a line of a worker's traceback as the editor numbers it. None if it is not in a numbered cell."""
        from nbsafe.diagnostics.location import cell_label

        run = history.files.get(filename)
        if run is None or run.count is None:
            return None
        return f"Cell {cell_label(run.count)}, line {run.line_in_editor(filename, line) + run.lines_added}"

    def begin_cell(run: CellRun) -> None:
        """Reads the kernel's settings before a set-up cell, so that `end_cell` can tell which of them it changed."""
        if run.setup:
            before_set_up[run] = kernel_settings.read()

    def end_cell(result: Any) -> None:
        """Takes in what workers have sent, ends the cell's progress, and clears up after workers that have gone."""
        with surviving("ending a cell's tasks"):
            mailbox.catch_up()
            progress.end_cell(getattr(result, "error_in_exec", None))
            for run in [run for run in before_set_up if run is not history.current]:
                kernel_settings.note_set_up(before_set_up.pop(run), kernel_settings.read())
            for pid in chunks.read_positions(mailbox.open_folder()):
                if not store.is_running(pid):
                    chunks.remove_position(mailbox.open_folder(), pid)

    tracebacks.install(patches, locate)
    patches.add(history.before_run, begin_cell)
    listen(patches, shell, "post_run_cell", end_cell)
