"""Connects the kernel's side of tasks to the shell: its cells, its set-up cells, and the `worker_output` setting."""

from __future__ import annotations

from typing import Any

from nbsafe.diagnostics.location import cell_label
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.settings import NBSafe
from nbsafe.runtime.faults import surviving
from nbsafe.runtime.patches import Patches
from nbsafe.tasks.kernel import dispatch, tracebacks, unloading
from nbsafe.tasks.kernel.readings import Reading


def install(patches: Patches, shell: Any, history: History, settings: NBSafe) -> None:
    dispatcher = dispatch.Dispatcher.here()
    dispatcher.install(patches, shell)
    unloading.take_over(dispatcher.ordered_pools)
    patches.on_undo(lambda: unloading.release_workers(dispatcher.ordered_pools))

    def follow_setting(change: object = None) -> None:
        dispatcher.forwards_output = settings.worker_output

    follow_setting()
    settings.observe(follow_setting, "worker_output")

    def name_cell(filename: str) -> str | None:
        run = history.files.get(filename)
        return None if run is None or run.count is None else cell_label(run.count)

    tracebacks.install(patches, name_cell)
    before_set_up: dict[CellRun, Reading] = {}

    def begin_cell(run: CellRun) -> None:
        if run.setup:
            before_set_up[run] = dispatcher.reader.read()

    def end_cell(result: object) -> None:
        dispatch.catch_up()
        for run in [run for run in before_set_up if run is not history.current]:
            with surviving("noting what a set-up cell has set"):
                dispatcher.ledger.note_set_up(before_set_up.pop(run), dispatcher.reader.read())

    patches.add(history.before_run, begin_cell)
    patches.add(shell.events.callbacks["post_run_cell"], end_cell)
