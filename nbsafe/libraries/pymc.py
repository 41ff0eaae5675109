"""PyMC pickles a model itself, with cloudpickle, and samples on one core if that fails."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

from nbsafe.libraries import trials
from nbsafe.libraries.hooks import Hooks, Proceed, unwatched
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.route import Route


def _start(
    hooks: Hooks, name: str, context: Any, step: object, go: Callable[[], Any], *, inherits: bool = False
) -> Any:
    """`inherits`: whether forked workers get the step method without a pickle."""
    if context is None or isinstance(context, str):
        context = multiprocessing.get_context(context)
    method = start_method_named(context.get_start_method())
    route = Route(name, "cloudpickle", method, inherited=inherits and method == "fork", trial=trials.with_cloudpickle)
    hooks.departing(route, {"step": step})
    try:
        with unwatched():  # the processes' own arguments are PyMC's
            return go()
    except Exception as error:
        hooks.cannot_pickle(route, {"step": step}, error)
        raise


def hook_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ParallelSampler, "__init__")
    def start(proceed: Proceed, sampler: Any, **named: Any) -> Any:
        context, step = named.get("mp_ctx"), named["step_method"]
        return _start(hooks, "pm.sample", context, step, lambda: proceed(sampler, **named), inherits=True)


def hook_smc_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ParallelSMCSampler, "__init__")
    def start(proceed: Proceed, sampler: Any, **named: Any) -> Any:
        return _start(hooks, "pm.sample_smc", named["mp_ctx"], named["kernel"], lambda: proceed(sampler, **named))


def hook_population_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.PopulationStepper, "__init__")
    def start(proceed: Proceed, sampler: Any, steppers: Any, parallelize: bool) -> Any:
        if not parallelize:
            return proceed(sampler, steppers, parallelize)
        return _start(hooks, "pm.sample", None, steppers[0], lambda: proceed(sampler, steppers, parallelize))
