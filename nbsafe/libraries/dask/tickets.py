"""Sends a call's surroundings with a Dask graph. This runs in the kernel; running.py is the worker's side.

A pool is handed a `Task` in place of the user's function. On Dask that would change the task's key, and the graph holds
functions where no adapter can reach them. So each task gets a `Ticket` as an annotation, which is in no key, and the
worker makes the `Task` from that.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.dask.running import ANNOTATION, DaskFailures, EventMessages, Ticket, Tickets
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.call import Call, next_task_number
from nbsafe.snapshot.task import Surrounding, Task, Work
from nbsafe.tasks import failures, mailbox, surroundings, tracebacks
from nbsafe.tasks.calling_cell import CallingCell


class _Clients(ProcessState):
    def __init__(self) -> None:
        self.topics: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.unfinished: dict[Any, tuple[weakref.ref[Any], Task]] = {}  # by key, with its future


class SubmittedTask(Task):
    """The kernel's record of a task of `submit` or `map`, for `%portable debug`."""

    def __init__(self, work: Work, first: int | None) -> None:
        super().__init__(work, (), next_task_number(), first)

    @staticmethod
    def for_kernel(work: Work) -> Work:
        function, args, kwargs = work
        return function, _with_results(args), _with_results(kwargs)


def _with_results(value: Any) -> Any:
    """Replace futures as Dask does. A container that holds none stays the same object."""
    if isinstance(value, sys.modules["distributed.client"].Future):
        return value.result()
    if type(value) not in (list, tuple, set, dict):
        return value
    members = list(value.values() if type(value) is dict else value)
    results = [_with_results(member) for member in members]
    if all(result is member for result, member in zip(results, members, strict=True)):
        return value
    return dict(zip(value, results, strict=True)) if type(value) is dict else type(value)(results)


def surround(call: Call, client: Any, *, is_on_this_machine: bool) -> None:
    """Give the call its surroundings, with Dask's own ways to send a message and to report a failure."""
    shows_notes = sys.modules["IPython"].version_info >= (8, 16)

    def messages(cell: CallingCell) -> EventMessages:
        mailbox.folder()  # its thread keeps a task's own progress bar moving
        return EventMessages(_topic(client), cell.number)

    def of_failures(cell: CallingCell, folder: str) -> Surrounding:
        return DaskFailures(call_name, cell.count, shows_notes=shows_notes)

    call_name = call.route.call
    surroundings.surround(call, messages, of_failures, is_on_this_machine=is_on_this_machine)


def _topic(client: Any) -> str:
    """Give the topic of the events that carry this client's messages, and subscribe to it the first time.

    Dask passes on a worker's events and its results in order, so output comes before its task's result.
    """
    topics = _Clients.here().topics
    if client not in topics:
        topics[client] = f"nbsafe-{os.urandom(16).hex()}"

        async def receive(event: tuple[float, bytes]) -> None:
            _, message = event
            mailbox.deliver(message)

        client.subscribe_topic(topics[client], receive)
    return topics[client]


def annotate(message: dict[str, Any], call: Call, tasks: dict[Any, SubmittedTask], look: list[Surrounding]) -> None:
    """Add the tickets to an "update-graph" message. `tasks` are by key, for those whose arguments the kernel has."""
    call.is_portable = True
    _, pickled_surroundings = call.surroundings()
    failures.FailedItems.here().sent.update({task.number: task for task in tasks.values()})
    known = {key: (task.number, task.first, task.surroundings) for key, task in tasks.items()}
    tickets = Tickets(Ticket(pickled_surroundings, next_task_number()), known, look)
    annotations = message["annotations"]
    message["annotations"] = type(annotations)({**annotations.data, ANNOTATION: tickets})


def keep(tasks: dict[Any, SubmittedTask], futures: Iterable[Any]) -> None:
    """Keep each task's arguments until it ends, or its future is dropped."""
    unfinished = _Clients.here().unfinished
    for future in futures:
        if (key := future.key) in tasks:
            unfinished[key] = weakref.ref(future, partial(unfinished.pop, key)), tasks[key]
            if future.done():
                unfinished.pop(key, None)


def hook_future_state(hooks: Hooks, future_state: Any) -> None:
    """Hear when a task ends. Its arguments are let go: a future among them would keep its data on the cluster."""

    def end(proceed: Proceed, state: Any, /, *args: Any, **named: Any) -> None:
        proceed(state, *args, **named)
        _Clients.here().unfinished.pop(getattr(state, "key", None), None)
        if state.status == "error":
            is_portable = bool(failures.numbers_in(state.exception))
            failures.FailedItems.here().latest_is_unknown = not is_portable
            if is_portable:
                state.traceback = tracebacks.with_first_lines(state.traceback)

    for name in ("finish", "set_error", "cancel"):
        hooks.around(future_state, name)(end)
