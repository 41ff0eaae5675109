"""The side of multiprocessing's adapters that runs in the workers. They all import it, so it imports little.

A worker that cannot load its task dies, and its parent never learns why. So each kind of worker is given a stand-in for
its queue, or a first step, that catches the error. The pools' stand-ins also let an idle worker outlive the stop
button.
"""

from __future__ import annotations

import contextlib
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from nbsafe.on_load import OnLoad

# In shared memory, for each worker of a `Pool`: the job and index of the last task that it took.
LATEST_TASK = struct.Struct("qq")
_PATIENCE = 30  # seconds


def load_process(kernel: Any, loads: Callable[[bytes], Any], data: bytes) -> object:
    """Load a spawned `Process`, and send the kernel None, or the name of the exception's class.

    After a failure it waits for the kernel to hang up, so that the explanation is shown before a `join` returns.
    """
    with kernel:
        try:
            _, process = loads(data)
        except Exception as error:
            with contextlib.suppress(OSError):  # the kernel has gone
                kernel.send(type(error).__name__)
                kernel.poll(_PATIENCE)
            raise
        with contextlib.suppress(OSError):
            kernel.send(None)
    return process


class QueueStandIn:
    """Passes for one of a worker's queues. A subclass changes one method."""

    def __init__(self, queue: Any, *extra: Any) -> None:
        self._queue, self._extra, self._has_waited = queue, extra, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._queue, *self._extra)

    def _idle(self, wait: Callable[[], Any]) -> Any:
        """Call `wait`, and ignore an interrupt that comes meanwhile. A handler that the user has set is left alone.

        Jupyter's stop button signals every worker, whichever cell it was pressed for. A busy one should stop. An idle
        one would die for nothing, and might leave the lock on its pool's queue held.
        """
        if not self._has_waited and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt_unless_idle)  # only now, as the initializer may set its own
        self._has_waited = True
        return wait()


def _interrupt_unless_idle(number: int, frame: FrameType | None) -> None:
    if not any(each.f_code is QueueStandIn._idle.__code__ for each, _ in traceback.walk_stack(frame)):
        signal.default_int_handler(number, frame)


class TaskQueue(QueueStandIn):
    """Stands in for a `Pool`'s queue of tasks. Give it the pool's shared memory too, and this worker's offset in that.

    A pool would wait for ever for a task whose worker has died. So a task that cannot be loaded becomes one that raises
    the error, under the same job and index. So does every task after the initializer has failed.
    """

    _start_error: Exception | None = None

    def get(self) -> Any:
        """Give the worker its next `(job, index, function, args, kwargs)`, or None when the pool is ending."""
        data = self._idle(self._receive)
        try:
            # As the connection would load it. Its pickler may be replaced at any time.
            task = sys.modules[type(self._queue._reader).__module__]._ForkingPickler.loads(data)
        except Exception as error:
            from nbsafe.libraries.pickles import leading_integers

            return *leading_integers(data, 2), could_not_load, (error,), {}
        if task is None:
            return None
        if self._start_error is not None:
            return *task[:2], could_not_start, (self._start_error,), {}
        shared, offset = self._extra
        LATEST_TASK.pack_into(shared.buffer, offset, task[0], task[1])  # in case the worker dies in it
        return task

    def _receive(self) -> Any:
        with self._queue._rlock:
            return self._queue._reader.recv_bytes()

    def initialize(self, initializer: Callable[..., object], arguments: Any) -> None:
        """Run the initializer, and keep its error for the tasks. Other workers have died of it already."""
        try:
            initializer(*arguments)
        except Exception as error:
            self._start_error = error


def could_not_load(error: Exception) -> NoReturn:
    raise error  # while a worker loaded this task


def could_not_start(error: Exception) -> NoReturn:
    raise RuntimeError(f"the pool's initializer fails in every worker: {type(error).__name__}: {error}") from error


class CouldNotLoad(Exception):
    """Holds the traceback of an executor's worker that could not load its task."""


class CallQueue(QueueStandIn):
    """Stands in for an executor's queue of calls. Give it the queue of results too.

    An executor says only that a process "terminated abruptly". So the worker first sends its traceback, as a result
    that raises when it is loaded. That breaks the pool, as the worker's death is about to.
    """

    def get(self, *args: Any, **named: Any) -> Any:
        try:
            return self._idle(lambda: self._queue.get(*args, **named))
        except Exception:
            (results,) = self._extra
            with contextlib.suppress(OSError):  # the kernel has gone
                results.put(OnLoad(could_not_load, CouldNotLoad(traceback.format_exc())))
            raise
