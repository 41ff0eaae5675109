"""Dask's "processes" scheduler, which pickles each task with cloudpickle and hands the bytes to an executor."""

from __future__ import annotations

from typing import Any

from nbsafe.libraries import trials
from nbsafe.libraries.calls import Batch, Call, OuterCall, Place, current_batch
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.route import Route


def hook_scheduler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "get_async", risk=STALE_VALUES)
    def compute(proceed: Proceed, submit: Any, workers: int, graph: Any, *rest: Any, **named: Any) -> Any:
        trial = trials.with_cloudpickle if named.get("dumps", module._dumps) is module._dumps else None
        method = start_method_named(module.get_context().get_start_method())
        call = Call(Route("dask.compute", "cloudpickle", method, trial=trial, takes_settings=True))
        call.announce(hooks, {"graph": graph})
        is_portable = call.take_values(graph)
        outer = OuterCall(call.route.call)

        def submit_portable(function: Any, *args: Any) -> Any:
            with setting(current_batch, Batch(outer, [(function, (), {})], Place(is_portable=True))):
                return submit(function, *args)

        with call.submission:
            return proceed(submit_portable if is_portable else submit, workers, graph, *rest, **named)
