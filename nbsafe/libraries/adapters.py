"""Which adapter hooks which library. An adapter is not imported until the user has imported its library."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from nbsafe.hooks.patches import Patches
from nbsafe.libraries.hooks import Hooks

if TYPE_CHECKING:
    from nbsafe.libraries.listener import GuardInterface

# A library's module, and the `file.function` in this folder that is then called with the hooks and that module.
ADAPTERS = {
    **{
        f"{package}.{module}": f"multiprocessing.{adapter}"
        for package in ("multiprocessing", "multiprocess")
        for module, adapter in {
            "process": "processes.hook_process",
            "reduction": "processes.hook_reduction",
            "spawn": "main_script.hook_spawn",
            "pool": "pools.hook_pool",
            "queues": "messages.hook_queue",
            "connection": "messages.hook_connections",
            "managers": "managers.hook_managers",
        }.items()
    },
    "concurrent.futures.process": "multiprocessing.executors.hook_executor",
    "loky.process_executor": "multiprocessing.executors.hook_executor",
    "joblib.externals.loky.process_executor": "multiprocessing.executors.hook_executor",
    "loky.backend.reduction": "multiprocessing.executors.hook_loky_methods",
    "joblib.externals.loky.backend.reduction": "multiprocessing.executors.hook_loky_methods",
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
    "torch.utils.data._utils.worker": "torch.hook_loader_workers",
    "torch.utils.data.dataloader": "torch.hook_persistent_workers",
    "torch._utils": "torch.hook_worker_errors",
    "torch.multiprocessing.spawn": "torch.hook_spawn",
    "pymc.sampling.parallel": "pymc.hook_sampler",
    "pymc.sampling.population": "pymc.hook_population_sampler",
    "pymc.smc.parallel": "pymc.hook_smc_sampler",
    "gluonts.core.serde._base": "gluonts.hook_names",
    "gluonts.model.predictor": "gluonts.hook_predictors",
    "anyio.to_process": "anyio.hook_run_sync",
    "mpi4py.futures.pool": "mpi4py.hook_executor",
    "pyspark.serializers": "unannounced.hook_spark",
    "dask.tokenize": "unannounced.hook_dask_tokens",
    "ipyparallel.serialize": "ipyparallel.hook_serializer",
    "inspect": "by_module.hook_inspect",
    "doctest": "by_module.hook_doctest",
    "pydoc": "by_module.hook_pydoc",
    "unittest": "by_module.hook_unittest",
}


def install(patches: Patches, listener: Callable[[], GuardInterface | None]) -> None:
    """Have each library hooked as soon as it is imported. `listener` gives the guard, or None while that is off."""
    hooks = Hooks(patches, listener)
    for library, adapter in ADAPTERS.items():
        hooks.when_imported(library, partial(_adapt, adapter))


def _adapt(adapter: str, hooks: Hooks, module: ModuleType) -> None:
    file, _, function = adapter.rpartition(".")
    getattr(importlib.import_module(f"{__package__}.{file}"), function)(hooks, module)
