"""A task around which its worker looks at some random generators. Those that it moved come back with its result.

Only a call's first tasks go like this, and a worker looks at just one of them. On Dask the order is in the ticket.
"""

from __future__ import annotations

import functools
import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import registry
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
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


class WatchedTask:
    """Stands in for the function that a pool is given."""

    __slots__ = ("_order", "task")

    def __init__(self, task: Any, order: Order) -> None:
        self.task, self._order = task, order

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_run, self.task, self._order)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.task(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.task)


def unwrap(function: Any) -> Any:
    return function.task if type(function) is WatchedTask else function


class Look:
    """The generators as a task finds them."""

    def __init__(self, order: Order) -> None:
        self._before: dict[int, tuple[Address, object, State]] = {}
        self.number, calls = order[0], _Calls.here()
        if calls.latest != order:
            calls.latest = order
            with surviving("looking at a task's random generators"):
                for address in order[1]:
                    for each in _generators_at(address):
                        self._before.setdefault(id(each), (address, each, generators.state_of(each)))

    def moves(self) -> list[Move]:
        with surviving("looking at a task's random generators"):
            return list(filter(None, itertools.starmap(_move, self._before.values())))
        return []


def _run(task: Any, order: Order, /, *args: object, **kwargs: object) -> Any:
    look = Look(order)
    try:
        result = task(*args, **kwargs)
    except Exception as error:
        BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)  # this frame
        raise
    return _Answer(result, look.number, moves) if (moves := look.moves()) else result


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


class _Answer:
    """Unpickles to the result."""

    def __init__(self, result: object, number: int, moves: list[Move]) -> None:
        self._fields = result, number, moves

    def __reduce__(self) -> tuple[Any, ...]:
        return _come_back, self._fields

    def __repr__(self) -> str:
        return repr(self._fields[0])


def _come_back(result: object, number: int, moves: list[Move]) -> object:
    hear(number, moves)
    return result


def hear(number: int, moves: list[Move]) -> None:
    with surviving("comparing the workers' random generators"):
        if (listener := _Calls.here().listeners.get(number)) is not None:
            for move in moves:
                listener(move)
