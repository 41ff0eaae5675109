"""The user's items inside one task. Both processes use this: the kernel to count them, a worker to run them.

A pool's `map` does not send `f(x)`, but a chunk such as `mapstar((f, (x1, x2, x3)))`. To say which item failed, and to
keep the results before it, nbsafe must see into that. The shapes are private to each library. Work of any other shape
counts as one item.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Work

# The three numbers of `Chunk.position`
TASK, ITEM, STOPPED_TASK = range(3)

_POOLS = ("multiprocessing.pool", "multiprocess.pool")
_EXECUTORS = {
    "concurrent.futures.process": "ProcessPoolExecutor",
    "loky.process_executor": "loky",
    "joblib.externals.loky.process_executor": "loky",
}


class Stopped(Exception):
    """Takes the place of the results that a stopped call no longer needs."""

    def __str__(self) -> str:
        return "the call was stopped before this item began"


class Chunk:
    """A task's items. This class is for a task with only one. Calling it runs them, as the library would have."""

    call = ""  # the name of the user's call, where the shape tells it

    def __init__(self, work: Work) -> None:
        self._work = work
        self.function: Any = work[0]
        self.results: list[Any] = []  # of the items that have run here
        self.position: Any = [-1, 0, 0]  # a worker replaces it with memory that the kernel shares

    def __len__(self) -> int:
        return 1

    def item(self, index: int) -> Work:
        """Give one item as a call of the user's own function: the function, its arguments and its keywords."""
        return self._work

    def arguments(self) -> Sequence[object]:
        """Give the user's objects, but for `function`, to be searched."""
        return _arguments_of(self._work)

    def results_in(self, outcome: object) -> Sequence[object]:
        """Give the items' results, from what the task returned."""
        return [outcome]

    def __call__(self) -> Any:
        return self._run_item(*self._work)

    def _run_item(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run the next item and keep its result. Raise `Stopped` instead if the kernel has asked for that."""
        self.position[ITEM] = len(self.results)
        if self.position[STOPPED_TASK] == self.position[TASK]:
            raise Stopped
        self.results.append(function(*args, **kwargs))
        return self.results[-1]


def _arguments_of(work: Work) -> Sequence[object]:
    _, args, kwargs = work
    return (*args, *kwargs.values()) if type(args) is tuple and type(kwargs) is dict else (args, kwargs)


class _MapChunk(Chunk):
    """From `Pool` or an executor: one function, and for each item its argument, or a tuple of them if `star`."""

    def __init__(self, call: str, function: object, items: Sequence[Any], *, star: bool) -> None:
        super().__init__((function, (), {}))
        self.call, self._items, self._star = call, items, star

    def __len__(self) -> int:
        return len(self._items)

    def item(self, index: int) -> Work:
        return self.function, self._items[index] if self._star else (self._items[index],), {}

    def arguments(self) -> Sequence[object]:
        return self._items

    def results_in(self, outcome: Any) -> Sequence[object]:
        return list(outcome)

    def __call__(self) -> list[Any]:
        """The same as `_run_item` for each, written out because a chunk may hold a million tiny items."""
        function, position, results, task = self.function, self.position, self.results, self.position[TASK]
        for index, args in enumerate(self._items if self._star else zip(self._items)):
            position[ITEM] = index
            if position[STOPPED_TASK] == task:
                raise Stopped
            results.append(function(*args))
        return results


class _JoblibBatch(Chunk):
    """From joblib: each item has a function of its own. The batch itself must run, as it sets joblib's config."""

    call = "joblib.Parallel"

    def __init__(self, work: Work, holder: dict[str, Any], name: str) -> None:
        """The items are `holder[name]`."""
        super().__init__(work)
        self._holder, self._name, self._items = holder, name, holder[name]
        self.function = self._items[0][0]

    def __len__(self) -> int:
        return len(self._items)

    def item(self, index: int) -> Work:
        function, args, kwargs = self._items[index]
        return function, args, kwargs

    def arguments(self) -> Sequence[object]:
        found: list[object] = []
        for work in self._items:
            found += _arguments_of(work)
            if work[0] is not self.function:
                found.append(work[0])
        return found

    def results_in(self, outcome: object) -> Sequence[object]:
        return list(outcome) if type(outcome) is list else []  # through a `Pool`, joblib returns its exception

    def __call__(self) -> Any:
        """Run joblib's own batch, with each item replaced by a call of `_run_item` on it."""
        self._holder[self._name] = [(self._run_item, item, {}) for item in self._items]
        function, args, kwargs = self._work
        try:
            return function(*args, **kwargs)
        finally:
            # Or a cycle would keep the arguments, and joblib would wait a second to delete their memory maps.
            self._holder[self._name] = self._items


def chunk_in(work: Work) -> Chunk:
    """Recognise what a library has handed to its pool, and give it as a `Chunk`.

        mapstar((f, items))                     `Pool`'s maps; `starmapstar` for `starmap`
        partial(_process_chunk, f)(items)       an executor's `map`
        BatchedCalls(items)()                   joblib
        Batch(...)(tasks=items)                 joblib's "dask" backend

    They are known by name and module, so that none of those libraries need be imported.
    """
    function, args, kwargs = work
    if isinstance(function, Chunk):
        return function
    inner = function.func if type(function) is partial else function
    name = inner.__name__ if type(inner) is FunctionType else ""
    if name in ("mapstar", "starmapstar") and inner.__module__ in _POOLS:
        ((mapped, items),), star = args, name == "starmapstar"
        return _MapChunk("Pool.starmap" if star else "Pool.map", mapped, items, star=star)
    if name == "_process_chunk" and inner is not function and inner.__module__ in _EXECUTORS:
        return _MapChunk(f"{_EXECUTORS[inner.__module__]}.map", function.args[0], args[0], star=True)
    # For a `Pool` or Dask, joblib's batch is inside a wrapper, or (before joblib 1.4) is a wrapper's argument.
    wrapped = vars(function).get("func") if type(function).__module__ == "joblib._utils" else function
    for batch in (wrapped, *args[:1]) if type(args) is tuple else ():
        if type(batch).__module__ == "joblib.parallel" and type(batch).__name__ == "BatchedCalls":
            return _JoblibBatch(work, vars(batch), "items")
        if type(batch).__module__ == "joblib._dask" and type(batch).__name__ == "Batch":
            return _JoblibBatch(work, kwargs, "tasks")
    return Chunk(work)


# Positions. A worker that is killed says nothing, and a busy one reads nothing. So each maps a file in the mailbox's
# folder, with three numbers: its task, the item in that task, and a task that the kernel wants stopped. Setting one
# costs a worker no system call.


_NUMBERS = struct.Struct("3q")
_SUFFIX = ".position"


class Position(NamedTuple):
    """The three numbers in a worker's file, as the kernel reads them."""

    task: int  # -1 between tasks
    item: int
    stopped_task: int


class _Mapped(ProcessState):
    def __init__(self) -> None:
        self.folder = ""
        self.numbers: Any = None


def position_of_this_worker(folder: str) -> Any:
    """In a worker: give the three numbers, to be read and set like a list. None if there is no room for the file."""
    mapped = _Mapped.here()
    if mapped.folder != folder:
        mapped.folder, mapped.numbers = folder, None
        with contextlib.suppress(OSError), open(_path(folder, os.getpid()), "w+b", buffering=0) as file:
            file.write(_NUMBERS.pack(-1, 0, 0))
            mapped.numbers = memoryview(mmap.mmap(file.fileno(), _NUMBERS.size)).cast("q")
    return mapped.numbers


def read_position(folder: str, pid: int) -> Position | None:
    """In the kernel: give a worker's position. None if it has no file, or has not yet filled it in."""
    with contextlib.suppress(OSError, struct.error), open(_path(folder, pid), "rb") as file:
        return Position(*_NUMBERS.unpack(file.read()))
    return None


def read_positions(folder: str) -> dict[int, Position]:
    """Give every worker's position, by its process id."""
    with contextlib.suppress(OSError):
        pids = [int(name.removesuffix(_SUFFIX)) for name in os.listdir(folder) if name.endswith(_SUFFIX)]
        return {pid: position for pid in pids if (position := read_position(folder, pid))}
    return {}


def ask_to_stop(folder: str, pid: int, task: int) -> None:
    """Have a worker start no further item of this task."""
    with contextlib.suppress(OSError), open(_path(folder, pid), "r+b") as file:
        file.seek(STOPPED_TASK * struct.calcsize("q"))
        file.write(struct.pack("q", task))


def remove_position(folder: str, pid: int) -> None:
    with contextlib.suppress(OSError):  # Windows refuses for as long as the worker lives
        os.unlink(_path(folder, pid))


def _path(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{pid}{_SUFFIX}")
