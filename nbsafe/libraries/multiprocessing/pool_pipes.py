"""Keeps a `Pool` from waiting for ever. This runs in the kernel, on the pool's own threads.

A pool waits for an answer to each task, and none comes if:

    the worker cannot load the task         in_workers.py answers with the error
    the kernel cannot load the result       `_receive` answers in its place
    the worker dies in the task             `equip` answers in its place
    the initializer fails in every worker   `equip` has the next worker stay alive, and fail each task

`terminate` can hang too, while results are on their way:

    with Pool() as pool:
        next(pool.imap(make_large_array, items))

It writes a None to the pipe of results, under the lock that workers write under, and then kills them. It hangs if the
pipe is full and no longer read. The pool's threads hang if they use the pipe after a writer has been killed. So `_get`
reads exactly as far as that None, and `hook_ending` lets no thread write another while results are due.
"""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries import calls, explaining, pickles
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.listener import Returned
from nbsafe.libraries.multiprocessing.in_workers import LATEST_TASK, TaskQueue, could_not_load
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.task import Work
from nbsafe.tasks import failures, mailbox

_NO_JOB = -1  # the pool passes over an answer for a job that it does not have


class PoolPipes:
    """Stands between the pool's threads and its two pipes, and knows which task each worker took last.

    Only the pool refers to it, and it does not refer to the pool. A cycle would keep the pipes open until a collection.
    """

    def __init__(self, hooks: Hooks, module: Any, route: Route, pool: Any) -> None:
        self._hooks, self._module, self._route, self._jobs = hooks, module, route, pool._cache
        self._send, self._reader = pool._quick_put, pool._outqueue._reader
        self._connection = sys.modules[type(self._reader).__module__]
        self._unanswered: dict[tuple[int, int], Work] = {}  # by job, and index in the job
        self._explained: tuple[object, BaseException | None] = (None, None)  # the latest failure to load a task
        # Each worker has a slot in some shared memory. The next two are by the slot's offset.
        size = pool._processes * LATEST_TASK.size
        self._shared: Any = importlib.import_module(f"{module.__package__}.heap").Arena(size)
        self._workers: dict[int, Any] = {}
        self._deaths = dict.fromkeys(range(0, size, LATEST_TASK.size), 0)
        self._has_worked = False  # some worker has taken a task
        # The thread that replaces workers also wakes while any result waits in the pipe, and spins. Each system call
        # in `_receive` would give it a turn, at 0.2 ms a task. Like a `ThreadPool`'s, it needs only the notifier.
        pool._get_sentinels = functools.partial(list, [pool._change_notifier._reader])
        pool._quick_put, pool._quick_get = self._put, self._get

    def _put(self, message: Any) -> None:
        """Send one task, and remember it until it is answered. The pool's thread of tasks calls this."""
        if message is None:  # the pool is ending
            self._shared = None  # which frees its descriptors, even if the user keeps the closed pool
            self._send(None)
            return
        job, index, function, args, kwargs = message
        work = self._unanswered[job, index] = function, args, kwargs
        try:
            self._send(message)
        except Exception as error:
            del self._unanswered[job, index]
            self._hooks.attempt(explaining.unpicklable_task, self._hooks, self._route_of(job), work, error)
            calls.answered(self._hooks, function, False, error)
            raise

    def _get(self) -> Any:
        """Give the pool's thread of results its next answer. After `terminate`, read on to the None, and end it."""
        answer = self._receive()
        while _is_terminated():
            if answer is None:
                raise EOFError
            answer = self._receive()
        return answer

    def _receive(self) -> Any:
        """Receive `(job, index, (succeeded, outcome))`, or None as the pool ends.

        The task's output is delivered first, and a failure may be given a better exception.
        """
        hooks, data = self._hooks, self._reader.recv_bytes()
        mailbox.catch_up()
        try:
            answer = self._connection._ForkingPickler.loads(data)
        except Exception as error:
            explained = hooks.attempt(explaining.unloadable_result, hooks, self._route, data, error)
            answer = *pickles.leading_integers(data, 2), (False, explained or error)
        if answer is None:
            return None
        job, index, (succeeded, outcome) = answer
        if (work := self._unanswered.pop((job, index), None)) is None:
            return _NO_JOB, index, None  # the worker died just after it had answered
        calls.answered(hooks, work[0], succeeded, outcome, len(data))
        if not succeeded and (explained := hooks.attempt(self._explain, job, work, outcome)):
            return job, index, (False, explained)
        return answer

    def _route_of(self, job: int) -> Route:
        is_lazy = isinstance(self._jobs.get(job), self._module.IMapIterator)
        return self._route._replace(call="Pool.imap" if is_lazy else "Pool.apply_async")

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

    def equip(self, worker: Any) -> None:
        """Give a new worker its `TaskQueue`, and fail the tasks of dead ones. The pool would forget those."""
        if (shared := self._shared) is None:
            return
        tasks, results, initializer, initargs, task_limit, *rest = worker._args
        for offset, earlier in list(self._workers.items()):
            job, index = LATEST_TASK.unpack_from(shared.buffer, offset)
            self._has_worked |= job >= 0
            if (code := earlier.exitcode) is not None:
                del self._workers[offset]
                self._deaths[offset] += 1
                # One that has merely reached `maxtasksperchild` exits with 0, and its answer may still be in the pipe.
                if (job, index) in self._unanswered and (code != 0 or task_limit is None):
                    why = failures.explain_death(earlier.pid, code)
                    error = RuntimeError(why or f"The task's worker {failures.describe_exit(code)}")
                    results.put((job, index, (False, error)))  # after the real answer, if there is one

        offset = min(self._deaths.keys() - self._workers.keys())  # the first free slot
        LATEST_TASK.pack_into(shared.buffer, offset, -1, -1)
        self._workers[offset], queue = worker, TaskQueue(tasks, shared, offset)
        # Until every worker has died twice before its first task, another try at the initializer might help.
        deaths = 0 if self._has_worked or initializer is None else min(self._deaths.values())
        if deaths == 2:
            initializer, initargs = queue.initialize, (initializer, initargs)
        elif deaths > 2:  # even that worker died, so it may be that the initializer cannot be loaded
            initializer, initargs = queue.initialize, (could_not_load, [RuntimeError("no worker has got through it")])
        worker._args = (queue, results, initializer, initargs, task_limit, *rest)


def _is_terminated() -> bool:
    """Whether `terminate` has marked the running thread, which is one of a pool's."""
    return vars(threading.current_thread()).get("_state") == "TERMINATE"


def hook_ending(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.Pool, "_help_stuff_finish")
    def discard_tasks(proceed: Proceed, inqueue: Any, *rest: Any) -> Any:
        """`terminate` empties the pipe of tasks by loading them, and the kernel must not act on them as a worker."""
        reader = SimpleNamespace(poll=inqueue._reader.poll, recv=inqueue._reader.recv_bytes)
        return proceed(SimpleNamespace(_rlock=inqueue._rlock, _reader=reader), *rest)

    @hooks.around(module.Pool, "_handle_tasks")
    def send_tasks(proceed: Proceed, tasks: Any, put: Any, results: Any, workers: Any, jobs: Any) -> Any:
        def announce_end(sentinel: None) -> None:
            """Write the thread's own None only once no job is left, and never if the pool is terminated first."""
            while jobs and not _is_terminated():  # `terminate` wakes this thread just before it marks it
                time.sleep(0.001)
            if not jobs:
                results.put(sentinel)

        is_watched = isinstance(getattr(put, "__self__", None), PoolPipes)
        return proceed(tasks, put, SimpleNamespace(put=announce_end) if is_watched else results, workers, jobs)
