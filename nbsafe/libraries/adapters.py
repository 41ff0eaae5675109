"""Which adapter hooks which library. An adapter is not imported until the user has imported its library."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from functools import partial

from nbsafe.hooks.patches import Patches
from nbsafe.libraries.hooks import Hooks
from nbsafe.libraries.listener import GuardInterface

# A library's module, and the `file.function` in this folder that is then called with the hooks and that module.
ADAPTERS = {
    "multiprocessing.context": "multiprocessing.processes.hook_process",
    "multiprocessing.spawn": "multiprocessing.main_script.hook_spawn",
    "multiprocessing.pool": "multiprocessing.pools.hook_pool",
    "multiprocessing.queues": "multiprocessing.messages.hook_queue",
    "multiprocessing.connection": "multiprocessing.messages.hook_connections",
    "multiprocessing.managers": "multiprocessing.managers.hook_managers",
    "concurrent.futures.process": "multiprocessing.executors.hook_executor",
    "loky.process_executor": "multiprocessing.executors.hook_executor",
    "joblib.externals.loky.process_executor": "multiprocessing.executors.hook_executor",
    "concurrent.futures.interpreter": "interpreters.hook_executor",
    "mpire.pool": "mpire.hook_pool",
    "pebble.common": "pebble.hook_decorator",
    "pandarallel.core": "pandarallel.hook_function_pickling",
    "joblib.parallel": "joblib.hook_parallel",
    "joblib.pool": "joblib.hook_pool_pickler",
    "joblib._dask": "dask.joblib_backend.hook_backend",
    "distributed.actor": "dask.actors.hook_actor",
    "distributed.client": "dask.client.hook_client",
    "dask.multiprocessing": "dask.local_scheduler.hook_scheduler",
    "torch.utils.data.dataloader": "torch.hook_loader",
    "pymc.sampling.parallel": "pymc.hook_sampler",
    "pymc.sampling.population": "pymc.hook_sampler",
    "pymc.smc.parallel": "pymc.hook_sampler",
    "gluonts.core.serde._base": "gluonts.hook_names",
    "gluonts.model.predictor": "gluonts.hook_predictors",
    "anyio.to_process": "anyio.hook_run_sync",
    "mpi4py.futures.pool": "mpi4py.hook_executor",
    "pyspark.serializers": "spark.hook_serializers",
    "dask.tokenize": "dask.tokens.hook_tokens",
    "ipyparallel.serialize": "ipyparallel.hook_serializer",
    "inspect": "by_module.hook_inspect",
    "doctest": "by_module.hook_doctest",
    "pydoc": "by_module.hook_pydoc",
    "unittest": "by_module.hook_unittest",
}
# multiprocess is a copy of multiprocessing that pickles with dill.
ADAPTERS |= {re.sub(r"^multiprocessing", "multiprocess", name): adapter for name, adapter in ADAPTERS.items()}


def install(patches: Patches, listener: Callable[[], GuardInterface | None]) -> None:
    """Have each library hooked as soon as it is imported. `listener` gives the guard, or None while that is off."""
    hooks = Hooks(patches, listener)
    for library, adapter in ADAPTERS.items():
        hooks.when_imported(library, partial(_adapt, adapter))


def _adapt(adapter: str, hooks: Hooks, module: object) -> None:
    file, _, function = adapter.rpartition(".")
    getattr(importlib.import_module(f"{__package__}.{file}"), function)(hooks, module)
