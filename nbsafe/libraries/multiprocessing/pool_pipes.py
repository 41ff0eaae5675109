"""Keeps a `Pool` from waiting for ever. This runs in the kernel, on the pool's own threads.

A pool waits for an answer to each task, and none comes if:

    the worker cannot load the task         in_workers.py answers with the error
    the kernel cannot load the result       `PoolPipes` answers in its place
    the worker dies in the task             `PoolWorkers` answers in its place
    the initializer fails in every worker   `PoolWorkers` has the next worker stay alive, and fail each task
    it is ended with results on their way   `hook_ending` keeps the pipe moving
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
import threading
import time
from collections.abc import Callable, Container
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries import explaining, pickles
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.listener import Returned
from nbsafe.libraries.multiprocessing.in_workers import LATEST_TASK, Initializer, TaskQueue, could_not_load
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.task import Task, Work
from nbsafe.tasks import failures, mailbox

_NO_JOB = -1  # the pool passes over an answer for a job that it does not have


class PoolPipes:
    """Stands between the pool's threads and its two pipes.

    Only the pool refers to it, and it does not refer to the pool. A cycle would keep the pipes open until a collection.
    """

    def __init__(self, hooks: Hooks, module: Any, route: Route, pool: Any) -> None:
        self._hooks, self._module, self._route, self._jobs = hooks, module, route, pool._cache
        reader = pool._outqueue._reader
        self._send, self._receive_bytes = pool._quick_put, reader.recv_bytes
        self._connection = sys.modules[type(reader).__module__]
        self._unanswered: dict[tuple[int, int], Work] = {}  # by job, and index in the job
        self._explained: tuple[object, BaseException | None] = (None, None)  # the latest failure to load a task
        self.workers = PoolWorkers(module.__package__, pool._processes, self._unanswered)
        pool._quick_put, pool._quick_get = self._put, self._get

    def _put(self, message: Any) -> None:
        """Send one task, and remember it until it is answered. The pool's thread of tasks calls this."""
        if message is None:  # the pool is ending
            self.workers.close()
            self._send(None)
            return
        job, index, function, args, kwargs = message
        work = self._unanswered[job, index] = function, args, kwargs
        try:
            self._send(message)
        except Exception as error:
            del self._unanswered[job, index]
            self._hooks.attempt(explaining.unpicklable_task, self._hooks, self._route_of(job), work, error)
            if type(function) is Task:
                self._hooks.attempt(function.answered, False, error, 0)
            raise

    def _get(self) -> Any:
        """Receive one answer, `(job, index, (succeeded, outcome))`, or None as the pool ends.

        The pool's thread of results calls this. The task's output is delivered first, and a failure may be given a
        better exception.
        """
        data = self._receive_bytes()
        mailbox.catch_up()
        try:
            message = self._connection._ForkingPickler.loads(data)
        except Exception as error:
            if (message := self._hooks.attempt(self._as_failure, data, error)) is None:
                raise
        if message is None:
            return None
        job, index, (succeeded, outcome) = message
        work = self._unanswered.pop((job, index), None)
        if work is None:
            return _NO_JOB, index, None  # the worker died just after it had answered
        if type(work[0]) is Task:
            self._hooks.attempt(work[0].answered, succeeded, outcome, len(data))
        if not succeeded and (explained := self._hooks.attempt(self._explain, job, work, outcome)):
            return job, index, (False, explained)
        return message

    def _route_of(self, job: int) -> Route:
        is_lazy = isinstance(self._jobs.get(job), self._module.IMapIterator)
        return self._route._replace(call="Pool.imap" if is_lazy else "Pool.apply_async")

    def _as_failure(self, data: pickles.Data, error: Exception) -> Any:
        """Give the message that fails a task whose result cannot be loaded."""
        job, index = pickles.leading_integers(data, 2)
        return job, index, (False, explaining.unloadable_result(self._hooks, self._route, data, error) or error)

    def _explain(self, job: int, work: Work, error: Any) -> BaseException | None:
        """Tell the guard if the task or its result did not get through. It may give a better exception to raise."""
        if type(error) is self._module.MaybeEncodingError:
            kind: Returned = "exception" if "ExceptionWithTraceback" in error.value else "result"
            explaining.unpicklable_result(self._hooks, self._route, error, kind)
        elif f", in {could_not_load.__name__}\n" in (traceback := explaining.remote_traceback(error)):
            likeness = job, type(error), str(error)
            if self._explained[0] != likeness:  # every task of a long `imap` may fail in the same way
                better = explaining.unloadable_task(self._hooks, self._route_of(job), [work], traceback)
                self._explained = likeness, better
            return copy.copy(self._explained[1])  # the one that is raised will refer to the pool, through its traceback
        return None


class PoolWorkers:
    """Knows which task each worker took last. The pool replaces one that dies, but forgets its task."""

    def __init__(self, package: str, size: int, unanswered: Container[tuple[int, int]]) -> None:
        self._shared: Any = importlib.import_module(f"{package}.heap").Arena(size * LATEST_TASK.size)
        self._package, self._size, self._unanswered = package, size, unanswered
        self._workers: dict[int, Any] = {}  # by offset in the shared memory
        self._early_deaths: dict[int, int] | None = {}  # by offset; None once some worker has taken a task

    def equip(self, worker: Any) -> None:
        """Give a worker its `TaskQueue`. The pool calls this just after it has found any dead ones."""
        if (shared := self._shared) is None:
            return
        tasks, results, initializer, initargs, task_limit, *rest = worker._args
        # Free the slots of dead workers, and fail the task that each died in. A worker that has merely reached
        # `maxtasksperchild` exits with 0, and its last answer may still be in the pipe.
        for offset, earlier in list(self._workers.items()):
            job, index = LATEST_TASK.unpack_from(shared.buffer, offset)
            if job >= 0:
                self._early_deaths = None
            if (code := earlier.exitcode) is None:
                continue
            del self._workers[offset]
            if self._early_deaths is not None:
                self._early_deaths[offset] = self._early_deaths.get(offset, 0) + 1
            if (job, index) in self._unanswered and (code != 0 or task_limit is None):
                why = failures.explain_death(earlier.pid, code) or f"The task's worker {failures.describe_exit(code)}"
                results.put((job, index, (False, RuntimeError(why))))  # after the real answer, if there is one

        # The new worker takes the first free slot.
        offset = min(set(range(0, self._size * LATEST_TASK.size, LATEST_TASK.size)) - self._workers.keys())
        LATEST_TASK.pack_into(shared.buffer, offset, -1, -1)
        self._workers[offset] = worker
        queue = TaskQueue(tasks, shared, offset)
        if initializer is not None and self._none_can_start():
            initializer, initargs = queue.initialize, (Initializer(self._package, initializer, initargs),)
        worker._args = (queue, results, initializer, initargs, task_limit, *rest)

    def close(self) -> None:
        """Free the shared memory's descriptors, even if the user keeps the closed pool."""
        self._shared = None

    def _none_can_start(self) -> bool:
        """Whether every worker has died twice before its first task. Until then, another try might have helped."""
        deaths = self._early_deaths or {}
        return len(deaths) == self._size and min(deaths.values()) >= 2


def hook_ending(hooks: Hooks, module: Any) -> None:
    """Make `Pool.terminate` safe while tasks and results are on their way, as here:

        with Pool() as pool:
            next(pool.imap(make_large_array, items))

    `terminate` writes a `None` to the pipe of results, under the lock that workers write under, and then kills them. It
    hangs if the pipe is full and no longer read. The pool's threads hang if they use it after a writer has been killed.
    So the pipe is read exactly as far as that `None`, and no thread writes another while results are due.
    """

    def is_terminated() -> bool:
        return bool(vars(threading.current_thread())["_state"] == module.TERMINATE)

    def applies(results: Any) -> bool:
        return hasattr(results, "_reader") and "_state" in vars(threading.current_thread())  # not to a `ThreadPool`

    @hooks.around(module.Pool, "_help_stuff_finish")
    def discard_tasks(proceed: Proceed, inqueue: Any, *rest: Any) -> Any:
        """`terminate` empties the pipe of tasks by loading them, and the kernel must not act on them as a worker."""
        reader = SimpleNamespace(poll=inqueue._reader.poll, recv=inqueue._reader.recv_bytes)
        return proceed(SimpleNamespace(_rlock=inqueue._rlock, _reader=reader), *rest)

    @hooks.around(module.Pool, "_handle_tasks")
    def send_tasks(proceed: Proceed, tasks: Any, put: Any, results: Any, workers: Any, jobs: Any) -> Any:
        def announce_end(sentinel: None) -> None:
            """Write the thread's own `None` only once no job is left, and never if the pool is terminated first."""
            while jobs and not is_terminated():  # `terminate` wakes this thread just before it marks it
                time.sleep(0.001)
            if not jobs:
                results.put(sentinel)

        return proceed(tasks, put, SimpleNamespace(put=announce_end) if applies(results) else results, workers, jobs)

    @hooks.around(module.Pool, "_handle_results")
    def receive_results(proceed: Proceed, results: Any, get: Callable[[], object], jobs: Any) -> Any:
        """Run the pool's loop. After `terminate`, go on reading until its `None` has come, and no further."""
        if not applies(results):
            return proceed(results, get, jobs)
        has_ended = False

        def get_until_end() -> object:
            nonlocal has_ended
            if has_ended and is_terminated():
                raise EOFError
            message = get()
            has_ended |= message is None
            return message

        proceed(results, get_until_end, jobs)
        with contextlib.suppress(EOFError, OSError):
            while is_terminated():
                get_until_end()
        return None
