"""One small adapter per library: it takes values at submit, and tells the guard what is about to go where."""

from __future__ import annotations

import importlib
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from nbsafe.senders.hooks import Hooks, unwatched

if TYPE_CHECKING:
    from nbsafe.runtime.patches import Patches
    from nbsafe.senders.departure import Listener

__all__ = ["install", "unwatched"]

# A library's module, and the `file.function` here that hooks it once the user has imported it.
ADAPTERS = {
    "multiprocessing.process": "processes.hook_process",
    "multiprocessing.reduction": "processes.hook_reduction",
    "multiprocessing.pool": "pools.hook_pool",
    "multiprocessing.queues": "queues.hook_queue",
    "multiprocess.process": "processes.hook_process",
    "multiprocess.reduction": "processes.hook_reduction",
    "multiprocess.pool": "pools.hook_pool",
    "multiprocess.queues": "queues.hook_queue",
    "concurrent.futures.process": "executors.hook_executor",
    "loky.process_executor": "executors.hook_executor",
    "joblib.externals.loky.process_executor": "executors.hook_executor",
    "loky.backend.reduction": "executors.hook_loky_methods",
    "joblib.externals.loky.backend.reduction": "executors.hook_loky_methods",
    "joblib.parallel": "joblib.hook_parallel",
    "joblib.pool": "joblib.hook_pool_pickler",
    "joblib._dask": "joblib.hook_dask_backend",
    "distributed.client": "dask.hook_client",
    "dask.multiprocessing": "dask.hook_local_scheduler",
    "torch.utils.data._utils.worker": "torch.hook_loader_workers",
    "torch.utils.data.dataloader": "torch.hook_persistent_workers",
    "torch._utils": "torch.hook_worker_errors",
    "torch.multiprocessing.spawn": "torch.hook_spawn",
    "pymc.sampling.parallel": "pymc.hook_sampler",
    "pymc.sampling.population": "pymc.hook_population_sampler",
    "pymc.smc.parallel": "pymc.hook_smc_sampler",
    "gluonts.core.serde._base": "gluonts.hook_names",
    "gluonts.model.predictor": "gluonts.hook_predictors",
    "torch.serialization": "by_name.hook_torch_save",
    "subprocess": "by_name.hook_subprocess",
    "pexpect.pty_spawn": "by_name.hook_shell_escape",
    "yaml": "by_name.hook_yaml",
}


def install(patches: Patches, listener: Listener) -> None:
    hooks = Hooks(patches, listener)
    for library, adapter in ADAPTERS.items():
        patches.when_imported(library, partial(_adapt, hooks, adapter))


def _adapt(hooks: Hooks, adapter: str, module: ModuleType) -> None:
    file, function = adapter.split(".")
    getattr(importlib.import_module(f"{__name__}.{file}"), function)(hooks, module)
