"""The adapter for mpire, in the kernel.

mpire starts plain processes, which the adapter for `Process` sees. It hands them the function once, and from then on
sends only arguments. Two things are left to mend here.
"""

from __future__ import annotations

import copy
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.multiprocessing.unloadable import when_unloadable
from nbsafe.snapshot.sending.search import search


def hook_pool(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.WorkerPool, "_start_worker")
    def start_worker(proceed: Proceed, pool: Any, *args: Any, **named: Any) -> Any:
        """mpire notices the death only of a worker that has begun to run."""

        def fail(error: BaseException) -> None:
            pool._worker_comms.signal_exception_thrown(module.MAIN_PROCESS)
            for job in list(pool._cache.values()):
                job._set(success=False, result=copy.copy(error))

        with setting(when_unloadable, fail):
            return proceed(pool, *args, **named)

    @hooks.around(module.WorkerMapParams, "__eq__", risk=STALE_VALUES)
    def is_same_map(proceed: Proceed, ours: Any, theirs: Any) -> Any:
        """With `keep_alive`, mpire sends the function again only if it is another. Its values go along with it."""
        found = search([ours.func, ours.worker_init, ours.worker_exit]) if any_portable() else None
        return False if found and found.is_portable else proceed(ours, theirs)
