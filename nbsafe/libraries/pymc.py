"""PyMC's samplers. This runs in the kernel.

PyMC pickles the step method itself, with cloudpickle, and samples on one core if that fails. So the guard looks at the
step method first, and its pickle is marked as one for workers.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

from nbsafe.libraries import trials
from nbsafe.libraries.hooks import Hooks, Proceed, unwatched
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.pickling.references import for_workers
from nbsafe.snapshot.route import Route


def _start_workers(
    hooks: Hooks, name: str, context: Any, step: object, start: Callable[[], Any], *, inherits: bool = False
) -> Any:
    """Call `start`, which pickles `step`. `inherits` says that forked workers get it without a pickle."""
    if context is None or isinstance(context, str):
        context = multiprocessing.get_context(context)
    method = start_method_named(context.get_start_method())
    route = Route(name, "cloudpickle", method, inherited=inherits and method == "fork", trial=trials.with_cloudpickle)
    hooks.departing(route, {"step": step})
    try:
        with unwatched(), for_workers():  # the processes' own arguments are PyMC's, and are not checked
            return start()
    except Exception as error:
        hooks.cannot_pickle(route, {"step": step}, error)
        raise


def hook_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ParallelSampler, "__init__")
    def start(proceed: Proceed, sampler: Any, **named: Any) -> Any:
        context, step = named.get("mp_ctx"), named["step_method"]
        return _start_workers(hooks, "pm.sample", context, step, lambda: proceed(sampler, **named), inherits=True)


def hook_smc_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ParallelSMCSampler, "__init__")
    def start(proceed: Proceed, sampler: Any, **named: Any) -> Any:
        return _start_workers(
            hooks, "pm.sample_smc", named["mp_ctx"], named["kernel"], lambda: proceed(sampler, **named)
        )


def hook_population_sampler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.PopulationStepper, "__init__")
    def start(proceed: Proceed, sampler: Any, steppers: Any, parallelize: bool) -> Any:
        if not parallelize:
            return proceed(sampler, steppers, parallelize)
        return _start_workers(hooks, "pm.sample", None, steppers[0], lambda: proceed(sampler, steppers, parallelize))
