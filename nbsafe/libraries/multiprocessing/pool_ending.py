"""Makes `Pool.terminate` safe while tasks and results are on their way. This runs in the kernel.

    with Pool() as pool:
        next(pool.imap(make_large_array, items))

`terminate` writes a `None` to the pipe of results, under the lock that workers write under, and then kills them. It
hangs if the pipe is full and no longer read. The pool's threads hang if they use it after a writer has been killed.
So the pipe is read exactly as far as that `None`, and no thread writes another while results are due.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries.hooks import Hooks, Proceed


def hook_ending(hooks: Hooks, module: Any) -> None:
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
            while jobs and not is_terminated():  # `terminate` wakes this thread just before it marks it
                time.sleep(0.001)
            if not jobs:
                results.put(sentinel)

        return proceed(tasks, put, SimpleNamespace(put=announce_end) if applies(results) else results, workers, jobs)

    @hooks.around(module.Pool, "_handle_results")
    def receive_results(proceed: Proceed, results: Any, get: Callable[[], object], jobs: Any) -> Any:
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
