"""Sends a call's surroundings with a Dask graph. This runs in the kernel; running.py is the worker's side.

A pool is handed a `Task` in place of the user's function. On Dask that would change the task's key, and the graph holds
functions where no adapter can reach them. So each task gets a `Ticket` as an annotation, which is in no key, and the
worker makes the `Task` from that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbsafe.libraries.dask.running import ANNOTATION, DaskFailures, EventMessages, Ticket, Tickets
from nbsafe.snapshot.call import Call, next_task_number
from nbsafe.snapshot.task import Surrounding, Task, Work
from nbsafe.tasks import failures, mailbox, surroundings
from nbsafe.tasks.calling_cell import CallingCell


class SubmittedTask(Task):
    """The kernel's record of a task of `submit` or `map`, for `%portable debug`."""

    def __init__(self, work: Work, first: int | None) -> None:
        super().__init__(work, (), next_task_number(), first)

    @staticmethod
    def for_kernel(work: Work) -> Work:
        """Put results in place of the futures among the arguments, as a worker would."""
        function, args, kwargs = work
        return function, tuple(map(_gathered, args)), {name: _gathered(value) for name, value in kwargs.items()}


def _gathered(value: Any) -> Any:
    futures = sys.modules["distributed"].futures_of(value)
    return futures[0].client.gather(value) if futures else value


def surround(call: Call, topic: Callable[[], str], *, is_on_this_machine: bool) -> None:
    """Give the call its surroundings, with Dask's own ways to send a message and to report a failure.

    `topic` gives that of the events which carry messages. It is called only if the call turns out to be portable.
    """
    name, shows_notes = call.route.call, sys.modules["IPython"].version_info >= (8, 16)

    def messages(cell: CallingCell) -> EventMessages:
        mailbox.folder()  # its thread keeps a task's own progress bar moving
        return EventMessages(topic(), cell.number)

    def of_failures(cell: CallingCell, folder: str) -> Surrounding:
        return DaskFailures(name, cell.count, shows_notes=shows_notes)

    surroundings.surround(call, messages, of_failures, is_on_this_machine=is_on_this_machine)


def annotate(message: dict[str, Any], call: Call, tasks: dict[Any, SubmittedTask], look: list[Surrounding]) -> None:
    """Add the tickets to an "update-graph" message.

    `tasks` are by key, for those whose arguments the kernel has. `look` is what the guard wants around the others.
    """
    call.is_portable = True
    _, pickled = call.surroundings()
    failures.FailedItems.here().sent.update({task.number: task for task in tasks.values()})
    known = {key: Ticket(pickled, task.number, task.first, task.surroundings) for key, task in tasks.items()}
    tickets = Tickets(known, Ticket(pickled, next_task_number(), None, look, is_in_graph=True))
    annotations = message["annotations"]
    message["annotations"] = type(annotations)({**annotations.data, ANNOTATION: tickets})
