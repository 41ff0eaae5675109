"""PyMC's samplers. This runs in the kernel.

PyMC pickles the step method itself, with cloudpickle, and samples on one core if that fails. So the guard looks at the
step method first, and its pickle is marked as one for workers.
"""

from __future__ import annotations

import inspect
import multiprocessing
from typing import Any

from nbsafe.libraries import trials
from nbsafe.libraries.hooks import Hooks, Proceed, unwatched
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.pickling.references import for_workers
from nbsafe.snapshot.route import Route

# By module: the user's call, the class whose constructor starts the workers, and its parameter for the step method.
_SAMPLERS = {
    "pymc.sampling.parallel": ("pm.sample", "ParallelSampler", "step_method"),
    "pymc.sampling.population": ("pm.sample", "PopulationStepper", "steppers"),
    "pymc.smc.parallel": ("pm.sample_smc", "ParallelSMCSampler", "kernel"),
}


def hook_sampler(hooks: Hooks, module: Any) -> None:
    call, class_name, step = _SAMPLERS[module.__name__]
    cls = getattr(module, class_name)

    @hooks.around(cls, "__init__")
    def start(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
        given = inspect.signature(cls.__init__).bind(*args, **named).arguments
        if not given.get("parallelize", True):
            return proceed(*args, **named)
        context, objects = given.get("mp_ctx"), {"step": given[step]}
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        method = start_method_named(context.get_start_method())
        is_inherited = method == "fork" and class_name == "ParallelSampler"  # the others pickle it even then
        route = Route(call, "cloudpickle", method, inherited=is_inherited, trial=trials.with_cloudpickle)
        hooks.departing(route, objects)
        try:
            with unwatched(), for_workers():  # the processes' own arguments are PyMC's, and are not checked
                return proceed(*args, **named)
        except Exception as error:
            hooks.cannot_pickle(route, objects, error)
            raise
