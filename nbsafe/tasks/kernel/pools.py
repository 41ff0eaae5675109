"""The wrappers in which tasks go to a pool. `worker/pools.py` has what they unpickle to."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from nbsafe.snapshot.files import spool
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending.submission import Sealed, Work
from nbsafe.tasks import chunks
from nbsafe.tasks.kernel.dispatch import Moment
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.settings import Environment
from nbsafe.tasks.worker import pools

_LONGEST_SERIES = 256
_LARGEST_IN_SERIES = 1000  # bytes; an item is kept until the last of its series has been answered


class Heading:
    """What all the tasks of a long `map` or loop begin with, in a temporary file that they need only name.

    The environment stays in each task, as it holds passwords.
    """

    def __init__(self, orders: bytes, call: str, carrier: Sealed) -> None:
        self.orders, self.carrier = orders, carrier
        unpacked = Orders.unpacked(orders)
        environment = unpacked.changes.pop(Environment.name, b"")
        self.file = spool.write(pickle.dumps((tuple(unpacked), call, carrier.data)))
        self._fields = (orders, call, carrier.data) if self.file is None else (self.file.path, environment)

    def reduced(self, number: int, first: int | None, shape: int) -> tuple[Any, ...]:
        return pools.filed if self.file else pools.Task, (number, first, shape, *self._fields)

    def reduced_for_series(self) -> tuple[Any, ...]:
        if self.file is None:
            return pools.SeriesTask, (0, None, chunks.SINGLE, *self._fields)
        return pools.of_series, self._fields


class PoolTask:
    """Stands in for the function that a pool is given. It unpickles to one that runs under the call's orders."""

    __slots__ = ("__weakref__", "_call", "_chunk", "_first", "_heading", "_number", "_orders", "task")

    def __init__(
        self,
        moment: Moment,
        route: Route,
        carrier: Any,
        chunk: chunks.Chunk,
        first: int | None,
        heading: Heading | None = None,
    ) -> None:
        """`carrier` is what goes in place of the chunk's function. `first` is the chunk's place in a `map`."""
        self.task, self._chunk, self._first, self._heading = carrier, chunk, first, heading
        self._orders, self._call = heading.orders if heading else moment.orders(route.pool), route.call
        self._number = moment.dispatcher.failures.register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        task, shape = self.task, self._chunk[0]
        if self._heading is not None:
            return self._heading.reduced(self._number, self._first, shape)
        if type(task) is Sealed:  # the case of tiny tasks, for which one more object is a large part of the cost
            return pools.Task, (self._number, self._first, shape, self._orders, self._call, task.data)
        # The task is state, and not an argument, so that it is loaded after the environment has been set.
        return pools.Task, (self._number, self._first, shape, self._orders, self._call), (None, {"function": task})

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.task(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.task)

    def item_at(self, position: int) -> Callable[[], chunks.Item]:
        item = chunks.item_at(position, *self._chunk)
        return lambda: item


class Series:
    """One `PoolTask` for a run of small, immutable items, since one for each would add a fifth to their time.

    What differs, the task's number and its place in the call, goes ahead of its arguments as two more.
    """

    def __init__(self, moment: Moment, heading: Heading, shape: int, function: object) -> None:
        self.moment, self.heading, self.task = moment, heading, heading.carrier
        self._shape, self._function = shape, function
        self._arguments: dict[int, Sequence[Any]] = {}  # by number
        self._ledger, failures = moment.dispatcher.ledger, moment.dispatcher.failures
        self._version, self._next_number = self._ledger.version, failures.next_number
        self._reduced = heading.reduced_for_series()
        failures.register_series(self)

    def add(self, args: Sequence[Any], place: int | None) -> tuple[Any, ...] | None:
        """What to send in place of a task's arguments, or None if it cannot be one of this series."""
        given = args if self._shape == chunks.SINGLE else args[0][0]
        if self._version != self._ledger.version or len(self._arguments) >= _LONGEST_SERIES:
            return None
        for each in given:
            if each.__sizeof__() > _LARGEST_IN_SERIES:
                return None
        number = self._next_number()
        self._arguments[number] = args
        return number, place, *args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def item_numbered(self, number: int) -> chunks.Item | None:
        args = self._arguments.get(number)
        return None if args is None else chunks.item_at(0, self._shape, self._function, args, {})


class UnmarkedTask:
    """Unpickles to the task itself, once the worker has put back the settings that it had before any portable one."""

    __slots__ = ("task",)

    def __init__(self, task: Any) -> None:
        self.task = task

    def __reduce__(self) -> tuple[Any, ...]:
        return pools.second, (_Release(), self.task)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.task(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.task)


class _Release:
    def __reduce__(self) -> tuple[Any, ...]:
        return pools.release, ()


def unwrap(work: Work) -> Work:
    function, args, kwargs = work
    if type(function) is Series:
        return function.task, args[2:], kwargs
    return function.task if type(function) in (PoolTask, UnmarkedTask) else function, args, kwargs
