"""Connects the kernel's side of tasks to the shell: its cells, its set-up cells, and the `worker_output` setting."""

from __future__ import annotations

from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.settings import NBSafe
from nbsafe.tasks.kernel import tracebacks, unloading
from nbsafe.tasks.kernel.host import Host, catch_up
from nbsafe.tasks.kernel.readings import Reading


def install(patches: Patches, shell: Any, history: History, settings: NBSafe) -> None:
    host = Host.here()
    host.install(patches, shell)
    unloading.take_over(host.ordered_pools)
    patches.on_undo(lambda: unloading.release_workers(host.ordered_pools))

    def follow_setting(change: object = None) -> None:
        host.forwards_output = settings.worker_output
        host.revision += 1

    follow_setting()
    settings.observe(follow_setting, "worker_output")

    def name_cell(filename: str) -> str | None:
        from nbsafe.diagnostics.location import cell_label

        run = history.files.get(filename)
        return None if run is None or run.count is None else cell_label(run.count)

    tracebacks.install(patches, name_cell)
    before_set_up: dict[CellRun, Reading] = {}

    def begin_cell(run: CellRun) -> None:
        host.revision += 1
        if run.setup:
            before_set_up[run] = host.reader.read()

    def end_cell(result: object) -> None:
        catch_up()
        for run in [run for run in before_set_up if run is not history.current]:
            with surviving("noting what a set-up cell has set"):
                from nbsafe.tasks.kernel.dispatch import Dispatcher

                Dispatcher.here().ledger.note_set_up(before_set_up.pop(run), host.reader.read())

    patches.add(history.before_run, begin_cell)
    patches.add(shell.events.callbacks["post_run_cell"], end_cell)
