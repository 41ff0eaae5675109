"""What a worker's output hooks share: which task is running, and what the worker inherited.

A pool's worker runs one task at a time, so all its threads speak for that task. Dask's runs several, beside unmarked
tasks and its own threads.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbsafe.hooks.state import InheritedState, ProcessState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.tasks.calling_cell import Limits

# On threads: the task that this code is part of. Dask's adapter sets it to None for an unmarked task.
own_task: ContextVar[TaskOutput | None] = ContextVar("nbsafe_own_task")


class RunningTasks(ProcessState):
    def __init__(self) -> None:
        self.tasks: dict[TaskOutput, None] = {}  # the latest last


class TaskOutput:
    """One portable task, for as long as it runs."""

    def __init__(self, tell: Callable[..., bool], figures: Any, limits: Limits, older_threads: Any) -> None:
        self.tell, self.figures, self.limits = tell, figures, limits
        self.older_threads: set[threading.Thread] | None = older_threads  # None in a pool's worker
        self.unfinished_lines: dict[tuple[str, int], Any] = {}  # by stream and thread


def current() -> TaskOutput | None:
    """Give the portable task that the calling code is part of. None means that its output is not to be caught.

    A thread that a task has started is not told which task that was. It is taken to belong to the latest task that
    began before it did, or in a pool's worker to whichever task is running.
    """
    running = RunningTasks.here().tasks.copy()
    try:
        own = own_task.get()
    except LookupError:  # this thread was started by some task, or is the worker's own
        thread = threading.current_thread()
        return next((task for task in reversed(running) if thread not in (task.older_threads or ())), None)
    if own in running:
        return own
    return next((task for task in running if task.older_threads is None), None)  # a thread left by an earlier task


# Inheritance. The kernel shows a task's output itself. If a forked worker also used its copies of the kernel's streams,
# log handlers and figures, things would be shown twice.


class KernelsOutput(InheritedState):
    """The streams, figures, log handlers and log filters that a forked worker has from the kernel, by identity."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}
        # By handler: the number by which forked workers know it, and its level, formatter and filters at their fork.
        self.handler_notes: WeakKeys[tuple[int, list[object]]] = WeakKeys()
        self.numbers = itertools.count(1)
        self.handlers: dict[tuple[str, int], Any] = {}  # in a forked worker, by logger and number

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._objects

    def add(self, *objects: object) -> None:
        self._objects.update({id(obj): obj for obj in objects})

    def number_of(self, handler: Any) -> int | None:
        """Give a log handler's number. None if no fork has seen it, or if it has been configured since."""
        number, configuration = self.handler_notes.get(handler) or (None, [])
        return number if configuration == _configuration_of(handler) else None


def before_fork() -> None:
    """In the kernel. A worker names inherited log filters by address, which no other may then take."""
    output = KernelsOutput.here()
    output.add(*(each for _, each in _of_loggers("filters")))
    for _, handler in _of_loggers("handlers"):
        if output.number_of(handler) is None:
            output.handler_notes[handler] = next(output.numbers), _configuration_of(handler)


def note_inheritance() -> None:
    """In a child of the kernel, just after the fork."""
    output, handlers = KernelsOutput.here(), _of_loggers("handlers")
    output.add(sys.stdout, sys.stderr, *open_figures(), *(each for _, each in handlers))
    output.handlers = {(name, number): each for name, each in handlers if (number := output.number_of(each))}


def _configuration_of(handler: Any) -> list[object]:
    variables = vars(handler)
    return [variables.get("level"), variables.get("formatter"), *variables.get("filters", ())]


def _of_loggers(attribute: str) -> list[tuple[str, Any]]:
    """Give the "handlers" or the "filters" of every logger, each with its name, without importing `logging`."""
    logging: Any = sys.modules.get("logging")
    loggers = (logging.root, *logging.root.manager.loggerDict.copy().values()) if hasattr(logging, "root") else ()
    return [(logger.name, each) for logger in loggers for each in getattr(logger, attribute, ())]


def open_figures() -> list[Any]:
    """Private: pyplot's own way to a figure also makes it the current one."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return [manager.canvas.figure for manager in registry.get_all_fig_managers()] if registry else []
