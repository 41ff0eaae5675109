"""Brings what a portable task prints, logs, warns of and displays back to the cell that called it.

`Output` installs hooks in the worker, and says which task is running. Each hook sends what it catches with `task.tell`,
to a function beside it that runs in the kernel. The hooks stay between tasks, and pass on whatever other code does.

    streams.py     sys.stdout and sys.stderr, and tqdm's notebook bar
    logs.py        log records and warnings
    displays.py    display() and plt.show()
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task
from nbsafe.tasks.calling_cell import Limits
from nbsafe.tasks.output import displays, logs, streams
from nbsafe.tasks.output.running import RunningTasks, TaskOutput, own_task


class _Installed(ProcessState):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.hooks = Patches()
        self.cell: int | None = None  # that of the latest task, while the hooks are in place
        self.limits = Limits()  # of that cell


class Output(Surrounding):
    """Catches a portable task's output in the worker, for as long as the task runs."""

    def __init__(self, cell: int, figures: dict[str, Any] | None, on_threads: bool) -> None:
        self._cell = cell
        self._figures = figures  # see `displays.figure_options`
        self._on_threads = on_threads  # the worker runs several tasks at once

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        installed, running = _Installed.here(), RunningTasks.here().tasks
        with installed.lock:
            if installed.cell != self._cell:
                self._begin_cell(installed, is_alone=not running)
        older_threads = set(threading.enumerate()) if self._on_threads else None
        output = TaskOutput(task.tell, self._figures, installed.limits, older_threads)
        token, running[output] = own_task.set(output), None
        yield
        running.pop(output, None)
        own_task.reset(token)
        for line in list(output.unfinished_lines.values()):
            line.send(is_last=True)

    def _begin_cell(self, installed: _Installed, *, is_alone: bool) -> None:
        """Get ready for the first task from another cell: put the hooks in, and start its limits afresh.

        `is_alone` means that no other task is running, whose figures might still be in use.
        """
        if installed.cell is None or not self._on_threads:  # again, in case a task has replaced `sys.stdout`
            installed.hooks.undo()
            for module in (streams, logs, displays):
                module.install(installed.hooks)
        installed.cell, installed.limits = self._cell, Limits()
        if is_alone:
            displays.close_old_figures(is_inline=bool(self._figures))


class NoOutput(Surrounding):
    """For a task whose output goes where it does without nbsafe."""

    def prepare(self) -> None:
        installed = _Installed.here()
        installed.hooks.undo()
        installed.cell = None
