"""The tasks that have failed lately, kept so that `%portable debug` can run one again."""

from __future__ import annotations

import itertools
import pickle
import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from nbsafe.hooks.weak import WeakValues
from nbsafe.tasks.chunks import Item
from nbsafe.tasks.protocol import FAILURE_NUMBER

_KEPT = 20  # of one cell's first failures, and as many of its last; each holds a task's arguments


class Sent(Protocol):
    """A task that has gone. Its pool, or its future, keeps it alive until the result is in."""

    def item_at(self, position: int) -> Callable[[], Item]:
        """What gives the function and arguments of one item. It must not keep the others alive."""


class SentSeries(Protocol):
    """The same for several tasks, each with a number of its own."""

    def item_numbered(self, number: int) -> Item | None: ...


class Failure(NamedTuple):
    call: str
    item: int | None
    recall: Callable[[], Item] | None  # None if the kernel does not have its arguments


class Failures:
    def __init__(self) -> None:
        self.next_number = itertools.count(1).__next__
        self._sent: dict[int, weakref.ref[Sent]] = {}
        self._series: WeakValues[int, SentSeries] = WeakValues()  # by id
        self._next_sweep = 1000
        self._cell: int | None = None
        self._failed: dict[int, Failure] = {}

    def register(self, sent: Sent) -> int:
        """Gives the task its number. A `WeakValueDictionary` would take five times as long."""
        number = self.next_number()
        self._sent[number] = weakref.ref(sent)
        if number >= self._next_sweep:
            for each, reference in self._sent.copy().items():
                if reference() is None:
                    self._sent.pop(each, None)
            self._next_sweep = number + 1000 + len(self._sent)
        return number

    def register_series(self, series: SentSeries) -> None:
        self._series[id(series)] = series

    def note(
        self, cell: int, number: int, call: str, item: int | None, position: int | None, data: bytes | None
    ) -> None:
        """`data` is the pickled item, from a worker that knows that the kernel never had it."""
        if cell != self._cell:
            self._cell, self._failed = cell, {}
        sent = reference() if (reference := self._sent.get(number)) else None
        recall: Callable[[], Item] | None = partial(pickle.loads, data) if data else None
        if sent is not None and position is not None:
            recall = sent.item_at(position)
        elif found := next(filter(None, (series.item_numbered(number) for series in self._series.values())), None):
            recall = lambda: found  # noqa: E731
        self._failed.setdefault(number, Failure(call, item, recall))
        if len(self._failed) > 2 * _KEPT:
            del self._failed[list(self._failed)[_KEPT]]

    def find(self, number: int) -> Failure | None:
        return self._failed.get(number)

    def latest(self, shown: BaseException | None) -> int | None:
        """The one that the last traceback named, if that is of the last cell to have had any; else its first."""
        failed = self._failed.copy()
        return next((number for number in _numbers_in(shown) if number in failed), min(failed, default=None))


def _numbers_in(error: BaseException | None) -> list[int]:
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    texts = (text for each in chain.values() for text in (*getattr(each, "__notes__", ()), vars(each).get("tb")))
    return [int(number) for text in texts if isinstance(text, str) for number in re.findall(FAILURE_NUMBER, text)]
