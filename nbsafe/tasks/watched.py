"""Looks at some random generators around a call's first tasks, and tells the guard which of them moved."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import registry
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task
from nbsafe.tasks import generators
from nbsafe.tasks.generators import State

Address = tuple[str, str]  # a module, or "" for the notebook, and a dotted name in it
Order = tuple[int, tuple[Address, ...]]  # a call's number, and where to look
_CALLS_KEPT = 256


class Move(NamedTuple):
    address: Address
    process: tuple[str, int]
    start: int  # digests of the generator's state
    end: int
    distance: float | None  # None if the task may have seeded it


class _Calls(ProcessState):
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.listeners: dict[int, Callable[[Move], object]] = {}  # in the kernel
        self.latest: Order | None = None  # in a worker: the last that it looked at


def listen(listener: Callable[[Move], object]) -> int:
    """Gives a number for one call's tasks. The listener is called on a pool's thread, ahead of the task's result."""
    calls = _Calls.here()
    number = next(calls.numbers)
    calls.listeners[number] = listener
    calls.listeners.pop(number - _CALLS_KEPT, None)
    return number


class Look(Surrounding):
    def __init__(self, order: Order) -> None:
        self._order = order

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        calls, (number, addresses) = _Calls.here(), self._order
        before: dict[int, tuple[Address, object, State]] = {}
        if calls.latest != self._order:
            calls.latest = self._order
            for address in addresses:
                for each in _generators_at(address):
                    before.setdefault(id(each), (address, each, generators.state_of(each)))
        yield
        if moves := list(filter(None, itertools.starmap(_move, before.values()))):
            task.tell(hear, number, moves)


def _generators_at(address: Address) -> Iterator[object]:
    module, name = address
    owners = () if module else (*registry.origins.values(), *registry.replicas.values())
    head, *rest = name.split(".")
    for namespace in (_variables(sys.modules.get(module or "__main__")), *(owner.namespace for owner in owners)):
        found = namespace.get(head)
        for attribute in rest:
            found = _variables(found).get(attribute)
        if generators.is_generator(found):
            yield found


def _variables(obj: object) -> Any:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _move(address: Address, generator: object, before: State) -> Move | None:
    after = generators.state_of(generator)
    if after.data == before.data:
        return None
    start, end = map(xxhash.xxh3_128_intdigest, (before.data, after.data))
    return Move(address, (socket.gethostname(), os.getpid()), start, end, generators.distance(before, after))


def hear(number: int, moves: list[Move]) -> None:
    if (listener := _Calls.here().listeners.get(number)) is not None:
        for move in moves:
            listener(move)
