"""The part of `Pool`'s adapter that runs in its workers.

A worker that cannot load its task dies, and the pool would wait for that task for ever. So it is given a `TaskQueue`,
which turns such a task into one that raises the error.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafe.libraries import stop_button

# In shared memory, for each worker: the job and index of the last task that it took.
LATEST_TASK = struct.Struct("qq")


class Initializer:
    """The pool's initializer and its arguments. It unpickles to their pickle, so that the worker lives to load that."""

    def __init__(self, package: str, initializer: Callable[..., object], arguments: Any) -> None:
        self._package, self.call = package, (initializer, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(sys.modules[f"{self._package}.reduction"].ForkingPickler.dumps(self.call)),)


class TaskQueue:
    """Stands in for the pool's queue of tasks."""

    def __init__(self, queue: Any, shared: Any, offset: int) -> None:
        self._reader, self._writer, self._lock = queue._reader, queue._writer, queue._rlock
        self._shared, self._offset = shared, offset
        self._connection = type(self._reader).__module__  # its pickler may be replaced at any time
        self._start_error: Exception | None = None
        self._has_waited = False

    def _wait(self) -> Any:
        if not self._has_waited:  # after the initializer, which may set a handler of its own
            self._has_waited = True
            stop_button.spare_while_in(TaskQueue._wait)
        with self._lock:
            return self._reader.recv_bytes()

    def get(self) -> Any:
        data = self._wait()
        try:
            task = sys.modules[self._connection]._ForkingPickler.loads(data)
        except Exception as error:
            from nbsafe.libraries.pickles import leading_integers

            return *leading_integers(data, 2), could_not_load, (error,), {}
        if task is None:
            return None
        LATEST_TASK.pack_into(self._shared.buffer, self._offset, task[0], task[1])
        if self._start_error is None:
            return task
        return *task[:2], could_not_start, (self._start_error,), {}

    def initialize(self, start: Initializer | bytes) -> None:
        """Run the initializer, and keep its error for the tasks. Other workers have died of it already."""
        try:
            pickler = sys.modules[self._connection]._ForkingPickler
            initializer, arguments = start.call if isinstance(start, Initializer) else pickler.loads(start)
            initializer(*arguments)
        except Exception as error:
            self._start_error = error


def could_not_load(error: Exception) -> NoReturn:
    raise error  # while a worker loaded this task


def could_not_start(error: Exception) -> NoReturn:
    raise RuntimeError(f"the pool's initializer fails in every worker: {type(error).__name__}: {error}") from error
