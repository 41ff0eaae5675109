"""The adapter for Dask's "processes" scheduler, in the kernel.

The scheduler pickles each task itself, with cloudpickle, and hands the bytes to an executor. So the values go in that
inner pickle, and the surroundings go with the executor's task.
"""

from __future__ import annotations

import functools
from typing import Any

from nbsafe.libraries import calls, trials
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.receiving import task_values
from nbsafe.snapshot.route import Route


def hook_scheduler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "get_async", risk=STALE_VALUES)
    def compute(proceed: Proceed, /, submit: Any, num_workers: int, dsk: Any, *rest: Any, **named: Any) -> Any:
        trial = trials.with_cloudpickle if named.get("dumps", module._dumps) is module._dumps else None
        method = start_method_named(module.get_context().get_start_method())
        call = calls.begin(
            hooks, Route("dask.compute", "cloudpickle", method, trial=trial, surrounds_tasks=True), {"graph": dsk}
        )
        of_executor = Call(call.route)
        of_executor.is_portable = call.take_values(dsk)

        def submit_portable(function: Any, *args: Any) -> Any:
            with setting(calls.outer_call, of_executor):
                return submit(function, *args)

        if call.is_portable and "dumps" in named:  # so that each task of a chunk starts from the kernel's values
            named["dumps"] = functools.partial(task_values.dumps_as_task, named["dumps"])
        with call:
            return proceed(submit_portable if call.is_portable else submit, num_workers, dsk, *rest, **named)
