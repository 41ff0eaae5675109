"""The wrappers in which tasks go to a pool. `worker/pools.py` has what they unpickle to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbsafe.sending.submission import Sealed, Work
from nbsafe.tasks import chunks
from nbsafe.tasks.kernel.dispatch import Moment
from nbsafe.tasks.worker import pools
from nbsafe.wire.route import Route

_LONGEST_SERIES = 256
_LARGEST_IN_SERIES = 1000  # bytes; an item is kept until the last of its series has been answered


class PoolTask:
    """Stands in for the function that a pool is given. It unpickles to one that runs under the call's orders."""

    __slots__ = ("__weakref__", "_call", "_chunk", "_first", "_number", "_orders", "task")

    def __init__(self, moment: Moment, route: Route, carrier: Any, chunk: chunks.Chunk, first: int | None) -> None:
        """`carrier` is what goes in place of the chunk's function. `first` is the chunk's place in a `map`."""
        self.task, self._chunk, self._first = carrier, chunk, first
        self._orders, self._call = moment.orders(route.pool), route.call
        self._number = moment.dispatcher.failures.register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        task, shape = self.task, self._chunk[0]
        if type(task) is Sealed:  # the case of tiny tasks, for which one more object is a large part of the cost
            return pools.Task, (self._orders, self._call, self._number, self._first, shape, task.data)
        # The task is state, and not an argument, so that it is loaded after the environment has been set.
        return pools.Task, (self._orders, self._call, self._number, self._first, shape), (None, {"function": task})

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.task(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.task)

    def item_at(self, position: int) -> Callable[[], chunks.Item]:
        item = chunks.item_at(position, *self._chunk)
        return lambda: item


class Series:
    """One `PoolTask` for a run of small, immutable items, since one for each would add a fifth to their time.

    What differs, the task's number and its place in the call, goes ahead of the item as two more arguments.
    """

    def __init__(self, moment: Moment, route: Route, carrier: Sealed, function: object) -> None:
        self.task, self._function, self._items = carrier, function, dict[int, object]()  # by number
        self._ledger, failures = moment.dispatcher.ledger, moment.dispatcher.failures
        self._version, self._next_number = self._ledger.version, failures.next_number
        orders = moment.orders(route.pool)
        self._reduced = pools.Task, (orders, route.call, pools.IN_ARGUMENTS, None, chunks.SINGLE, carrier.data)
        failures.register_series(self)

    def add(self, item: object, place: int) -> tuple[int, int, object] | None:
        """The task's arguments, or None if it cannot be one of this series."""
        items, is_stale = self._items, self._version != self._ledger.version
        if is_stale or len(items) >= _LONGEST_SERIES or sys.getsizeof(item) > _LARGEST_IN_SERIES:
            return None
        number = self._next_number()
        items[number] = item
        return number, place, item

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def item_numbered(self, number: int) -> chunks.Item | None:
        return (self._function, (self._items[number],), {}) if number in self._items else None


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
