"""Runs a portable task in a pool's worker.

The orders stay in force after it, since the next task nearly always has the same, and applying them takes longer than a
tiny task does. The kernel has them released before an unmarked task.
"""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from nbsafe.hooks import upcalls
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks import chunks, protocol
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.settings import Environment, WarningFilters
from nbsafe.tasks.worker import leftovers, output
from nbsafe.tasks.worker.applying import Applied, Refusal, changes_in, groups_in
from nbsafe.tasks.worker.filters import Filters
from nbsafe.tasks.worker.running import Outbox, Running, Stage, under_frame_named

T = TypeVar("T")
_NOT_YET = -1


class _Worker(ProcessState):
    orders: Orders

    def __init__(self) -> None:
        self.stage = Stage.here()
        self.data = b""  # the orders, as they came
        self.settled_at = _NOT_YET  # the number of modules when they were last applied
        self.applied: Applied | None = None
        self.filters: Filters | None = None
        self.news: list[tuple[str, object]] = []  # for the next task to tell the kernel: kinds and details
        self.lost: Refusal | None = None  # if the orders' file could not be read
        self.hooks = Patches()
        self.series: tuple[object, SeriesTask | None] = None, None  # the latest: its heading, and its one task

    def take(self, data: bytes) -> None:
        """Before the task is loaded, since its imports may read the environment."""
        self.settled_at, self.series = _NOT_YET, (None, None)
        self.data, self.orders, self.lost = data, Orders.unpacked(data), None
        if self.orders.file:
            self._read_file()
        with surviving("applying the kernel's settings"):
            self.hooks.undo()
            self._apply()
        if self.orders.forwards_output:
            output.install(self.hooks)
            output.begin_cell(self.orders)

    def _read_file(self) -> None:
        try:
            with open(self.orders.file, "rb") as file:
                self.orders.changes.update(pickle.load(file))
        except OSError as error:
            self.lost = "settings", "", f"a worker could not read them from their temporary file: {error}"

    def _refuse(self, refusal: Refusal) -> None:
        self.news.append((protocol.REFUSAL, refusal))

    def settle(self) -> None:
        """Again after it is loaded, since an import or a set-up cell may have set what the kernel changed later."""
        with surviving("applying the kernel's settings"):
            self._retire_filters()
            self._apply()
            if self.lost:
                self._refuse(self.lost)
            else:
                self.news += [(protocol.LEFTOVER, each) for each in leftovers.find(self.orders)]
            self.filters = Filters(changes_in(self.orders, WarningFilters.name))
        self.settled_at = len(sys.modules)

    def release(self) -> None:
        self.data, self.settled_at, self.series = b"", _NOT_YET, (None, None)
        with surviving("putting back a worker's settings"):
            self._undo()
            self._retire_filters()
            self.hooks.undo()

    def _apply(self) -> None:
        if self.applied is None or not self.applied.fulfils(self.orders):
            self._undo()
            self.applied = Applied(self.orders, groups_in(self.orders), self._refuse)

    def _undo(self) -> None:
        self.news.clear()
        if self.applied is not None:
            self.applied.undo()
        self.applied = None  # last, in case of an interrupt

    def _retire_filters(self) -> None:
        if self.filters is not None:
            self.filters.retire()
        self.filters = None


class Task(Running):
    """What the kernel's `PoolTask` unpickles to."""

    __slots__ = ("_worker", "function")
    function: Any
    is_of_series = False

    def __init__(self, number: int, first: int | None, shape: int, data: bytes, call: str, sealed: bytes = b"") -> None:
        """`data` is the packed orders. The function is in the `sealed` pickle, or else comes afterwards as state."""
        self._worker = worker = _Worker.here()
        if data != worker.data:
            if worker.stage.is_kernel:  # after `%unload_ext`, `Pool.terminate` loads the tasks that it discards
                return
            worker.take(data)
        self.orders, self.call, self.number, self.first, self.shape = worker.orders, call, number, first, shape
        self.voices = {}
        if sealed:
            self.function = upcalls.load_task(sealed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        worker, shape, function = self._worker, self.shape, self.function
        if worker.settled_at != len(sys.modules):
            worker.settle()
        given: Sequence[Any] = args
        if self.is_of_series:
            self.number, self.first, given = args[0], args[1], args[2:]
        elif shape != chunks.SINGLE:
            function, given, kwargs = self.count_items(function, args, kwargs)
        filters = worker.filters
        if filters is not None:
            warnings.filters = filters.merged
        worker.stage.only = self
        try:
            result = function(*given, **kwargs)
            if shape == chunks.JOBLIB and type(result) is not list:
                self.report_returned_failure(result)
            return result
        except Exception as error:
            raise under_frame_named(self.report_failure(), error)  # noqa: B904  (it is the same exception)
        finally:
            worker.stage.only = None
            if filters is not None:
                warnings.filters = filters.own
            while worker.news:
                self.voice.say(*worker.news.pop())
            if self.voices:
                worker.series = None, None
                self.voice.close()

    def open_outbox(self) -> Outbox:
        return _File(self.orders.address)


class SeriesTask(Task):
    """What a `Series` unpickles to. Its number and its place come as its first two arguments."""

    __slots__ = ()
    is_of_series = True


def of_series(path: str, environment: bytes) -> Task:
    """A worker runs each task before it loads the next, so one object serves until it has spoken."""
    worker, heading = _Worker.here(), _heading_in(path, environment)
    latest, task = worker.series
    if task is None or latest is not heading:
        task = SeriesTask(0, None, chunks.SINGLE, *heading)
        worker.series = (None, None) if worker.stage.is_kernel else (heading, task)
    else:
        task.function = upcalls.load_task(heading[2])
    return task


def filed(number: int, first: int | None, shape: int, path: str, environment: bytes) -> Task:
    return Task(number, first, shape, *_heading_in(path, environment))


@functools.lru_cache(maxsize=8)
def _heading_in(path: str, environment: bytes) -> tuple[bytes, str, bytes]:
    with open(path, "rb") as file:
        fields, call, sealed = pickle.load(file)
    orders = Orders(*fields)
    if environment:
        orders.changes[Environment.name] = environment
    return orders.packed(), call, sealed


def release() -> None:
    if (worker := _Worker.here()).data:
        worker.release()


def second(first: object, task: T) -> T:
    return task


class _Names(ProcessState):
    """Of files in the mailbox. They sort by age, and keep one worker's order even if its clock is set back."""

    def __init__(self) -> None:
        self._serials, self._time = itertools.count(), 0

    def new(self) -> str:
        self._time = max(self._time, time.time_ns())
        return protocol.file_name(self._time, os.getpid(), next(self._serials))


class _File:
    """One task's file in the kernel's mailbox."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: list[Any] = []

    def send(self, message: bytes) -> bool:
        try:
            if not self._files and self._folder:
                self._open(protocol.BELL, "r+b")
                self._open(_Names.here().new(), "xb")
            bell, file = self._files
            data = protocol.LENGTH.pack(len(message)) + message
            if file.write(data) != len(data):
                raise OSError("the disk is full")
            bell.seek(0)
            bell.write(b"\1")
        except (OSError, ValueError):
            self._shut()
            return False
        return True

    def _open(self, name: str, mode: str) -> None:
        self._files.append(open(os.path.join(self._folder, name), mode, buffering=0))  # noqa: SIM115

    def close(self) -> None:
        if self._files:
            self.send(b"")
        self._shut()

    def _shut(self) -> None:
        self._folder = ""
        while self._files:
            self._files.pop().close()
