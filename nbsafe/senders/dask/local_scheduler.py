"""Dask's "processes" scheduler, which pickles each task with cloudpickle and hands the bytes to an executor."""

from __future__ import annotations

from typing import Any

from nbsafe.senders import trials
from nbsafe.senders.calls import Call
from nbsafe.senders.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.senders.multiprocessing.processes import start_method_named
from nbsafe.wire.route import Route


def hook_scheduler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "get_async", risk=STALE_VALUES)
    def compute(proceed: Proceed, submit: Any, workers: int, graph: Any, *rest: Any, **named: Any) -> Any:
        trial = trials.with_cloudpickle if named.get("dumps", module._dumps) is module._dumps else None
        method = start_method_named(module.get_context().get_start_method())
        call = Call(Route("dask.compute", "cloudpickle", method, trial=trial))
        call.announce(hooks, {"graph": graph})
        call.take_values(graph)
        with call.submission:
            return proceed(submit, workers, graph, *rest, **named)
