"""The adapter for mpire, in the kernel.

mpire starts plain processes, which the adapter for `Process` sees. It hands them the function once, and from then on
sends only arguments. Two things are left to mend here.
"""

from __future__ import annotations

import copy
from typing import Any

from nbsafe.libraries.calls import holds_portable_code
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.libraries.multiprocessing.unloadable import when_unloadable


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

    @hooks.around(module.WorkerMapParams, "__eq__")
    def is_same_map(proceed: Proceed, ours: Any, theirs: Any) -> Any:
        """With `keep_alive`, mpire sends the function again only if it is another. Its values go along with it."""
        return not holds_portable_code([ours.func, ours.worker_init, ours.worker_exit]) and proceed(ours, theirs)
