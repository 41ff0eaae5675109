"""Sends orders with a Dask graph, as an annotation: that reaches each of its tasks, and is in no key."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks import chunks
from nbsafe.tasks.kernel.dispatch import Moment
from nbsafe.tasks.watched import Order
from nbsafe.tasks.worker.dask import ACTOR, ANNOTATION, Ticket, Tickets, method_runner_name, task_runner_name


class _Clients(ProcessState):
    def __init__(self) -> None:
        self.topics: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.unfinished: dict[Any, tuple[weakref.ref[Any], DaskTask]] = {}  # by key, with its future


class DaskTask:
    """A task of `submit` or `map`, whose arguments the kernel has."""

    __slots__ = ("__weakref__", "chunk", "first")

    def __init__(self, chunk: chunks.Chunk, first: int | None) -> None:
        self.chunk, self.first = chunk, first

    def item_at(self, position: int) -> Callable[[], chunks.Item]:
        function, args, kwargs = chunks.item_at(position, *self.chunk)
        return lambda: (function, _with_results(args), _with_results(kwargs))


def _with_results(value: Any) -> Any:
    """Replaces futures as Dask does. A container that holds none stays the same object."""
    if isinstance(value, sys.modules["distributed.client"].Future):
        return value.result()
    if type(value) not in (list, tuple, set, dict):
        return value
    members = list(value.values() if type(value) is dict else value)
    results = [_with_results(member) for member in members]
    if all(result is member for result, member in zip(results, members, strict=True)):
        return value
    return dict(zip(value, results, strict=True)) if type(value) is dict else type(value)(results)


def can_follow() -> bool:
    """Whether this version of Dask has the function through which its workers take orders."""
    return task_runner_name(sys.modules.get("distributed.worker")) is not None


def annotate(
    message: dict[str, Any],
    moment: Moment,
    client: Any,
    call: str,
    tasks: dict[Any, DaskTask],
    order: Order | None,
    snapshots: bytes,
    *,
    is_local: bool,
) -> None:
    """Adds the orders to an "update-graph" message. `tasks` are by key, for those that the kernel knows."""
    failures = moment.dispatcher.failures
    orders = moment.orders(client, topic=_topic(moment, client), is_local=is_local)
    known = {key: (failures.register(task), task.first, task.chunk[0]) for key, task in tasks.items()}
    tickets = Tickets(Ticket(orders, call, failures.next_number(), None, None, snapshots), known, order)
    annotations = message["annotations"]
    message["annotations"] = type(annotations)({**annotations.data, ANNOTATION: tickets})


def actors_can_follow() -> bool:
    return can_follow() and method_runner_name(sys.modules["distributed.worker"]) is not None


def ticket_for_actor(moment: Moment, client: Any, *, is_local: bool) -> Ticket:
    """It goes as a keyword in the call of a method, and the worker takes it out again."""
    return Ticket(moment.orders(client, topic=_topic(moment, client), is_local=is_local), ACTOR, -1, None, None)


def keep(tasks: dict[Any, DaskTask], futures: Iterable[Any]) -> None:
    """Keeps each task's arguments until it ends, or its future is dropped."""
    unfinished = _Clients.here().unfinished
    for future in futures:
        if (key := future.key) in tasks:
            unfinished[key] = weakref.ref(future, partial(unfinished.pop, key)), tasks[key]
            if future.done():
                unfinished.pop(key, None)


def install(patches: Patches, future_state: Any) -> None:
    """Lets go of an ended task's arguments: a future among them would keep its data on the cluster."""
    for name in ("finish", "set_error", "cancel"):
        patches.set_attribute(future_state, name, _letting_go(getattr(future_state, name)))


def _letting_go(method: Callable[..., None]) -> Callable[..., None]:
    def end(state: Any, *args: Any, **named: Any) -> None:
        method(state, *args, **named)
        _Clients.here().unfinished.pop(getattr(state, "key", None), None)

    return end


def _topic(moment: Moment, client: Any) -> str:
    """Dask passes on a worker's events and its results in order, so output comes before its task's result."""
    topics, deliver = _Clients.here().topics, moment.dispatcher.delivery.deliver
    if client not in topics:
        topics[client] = f"nbsafe-{os.urandom(16).hex()}"

        async def receive(event: Any) -> None:
            author, message = event[1]
            deliver(message, author)

        client.subscribe_topic(topics[client], receive)
    return topics[client]
