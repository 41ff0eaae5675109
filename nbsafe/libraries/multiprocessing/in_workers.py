"""The side of multiprocessing's adapters that runs in the workers. They all import it, so it imports little.

A worker that cannot load its task dies, and its parent never learns why. So each kind of worker is given a stand-in for
its queue, or a first step, that catches the error. The pools' stand-ins also let an idle worker outlive the stop
button.
"""

from __future__ import annotations

import contextlib
import os
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn


def _spare_while_in(wait: Callable[..., Any]) -> None:
    """Ignore an interrupt that comes while the function `wait` runs. A handler that the user has set is left alone.

    Jupyter's stop button signals every worker, whichever cell it was pressed for. A busy one should stop. An idle one
    would die for nothing, and might leave the lock on its pool's queue held.
    """

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not any(each.f_code is wait.__code__ for each, _ in traceback.walk_stack(frame)):
            signal.default_int_handler(number, frame)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


# Pool. It would wait for ever for a task whose worker has died, so a task that cannot be loaded is turned into one
# that raises the error.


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
            _spare_while_in(TaskQueue._wait)
        with self._lock:
            return self._reader.recv_bytes()

    def get(self) -> Any:
        """Give the worker its next `(job, index, function, args, kwargs)`, or None when the pool is ending.

        A task that cannot be loaded becomes one that raises the error, under the same job and index. So does every task
        after the initializer has failed. The task is noted in shared memory, in case the worker dies in it.
        """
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


# ProcessPoolExecutor. It says only that a process "terminated abruptly", so the kernel is first sent the traceback.


class CouldNotLoad(Exception):
    """Holds a worker's traceback. Loading it raises it, which breaks the pool as the worker's death is about to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, self.args


def _raise(traceback: str) -> NoReturn:
    raise CouldNotLoad(traceback)


class CallQueue:
    """Stands in for the executor's queue of calls."""

    def __init__(self, calls: Any, results: Any) -> None:
        self._calls, self._results = calls, results
        self._has_waited = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._calls, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CallQueue, (self._calls, self._results)

    def get(self, *args: Any, **named: Any) -> Any:
        """Give the next call. If that cannot be loaded, send the kernel the traceback before the worker dies of it."""
        if not self._has_waited:
            self._has_waited = True
            _spare_while_in(CallQueue.get)
        try:
            return self._calls.get(*args, **named)
        except Exception:
            with contextlib.suppress(OSError):  # the kernel has gone
                self._results.put(CouldNotLoad(traceback.format_exc()))
            raise


# Process. `start` has returned by the time that the target is loaded, so the kernel is told how that went.


_PATIENCE = 30  # seconds of silence from the kernel


class Loading:
    """Made just before the target is loaded. It sends the kernel None, or the name of the exception's class.

    multiprocessing catches all that the target raises, so only a failure to load it reaches `sys.excepthook`.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._excepthook = kernel, sys.excepthook
        sys.excepthook = self._fail

    def finish(self, process: object) -> object:
        """The last step of the pickle: tell the kernel that all has loaded, and give the process back."""
        if sys.excepthook == self._fail:
            sys.excepthook = self._excepthook
        with contextlib.suppress(OSError), self._kernel:
            self._kernel.send(None)
        return process

    def _fail(self, cls: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        with contextlib.suppress(OSError), self._kernel:
            if isinstance(error, Exception):
                self._kernel.send(cls.__name__)
                self._wait_for_kernel(_input_of(frames))
        self._excepthook(cls, error, frames)

    def _wait_for_kernel(self, unread: list[int]) -> None:
        """It hangs up once it has explained. Until the rest of the pickle is read, it is stuck in `start`."""
        from multiprocessing.connection import wait

        while (ready := wait([self._kernel, *unread], _PATIENCE)) and self._kernel not in ready:
            if not os.read(unread[0], 1 << 16):
                return


def _input_of(frames: TracebackType | None) -> list[int]:
    """The pipe that brings the pickle. It has been closed by now, but `spawn_main` keeps a copy, except on Windows."""
    for frame, _ in traceback.walk_tb(frames):
        if frame.f_code.co_name == "spawn_main" and sys.platform != "win32":
            return [each for each in [frame.f_locals.get("parent_sentinel")] if type(each) is int]
    return []
