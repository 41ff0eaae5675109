"""joblib. It hands batches to loky, a `Pool` or Dask, whose adapters do the rest; this one says what is in them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.calls import Batch, OuterCall, Place, current_batch
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.tasks import Task
from nbsafe.snapshot.pickling import by_value
from nbsafe.tasks import chunks

NAME = "joblib.Parallel"


class _OpenCalls(ProcessState):
    """By `Parallel` object, each with joblib's id for it. They outlive `%reload_ext`, as a generator of results may."""

    def __init__(self) -> None:
        self.calls: weakref.WeakKeyDictionary[Any, tuple[str, OuterCall]] = weakref.WeakKeyDictionary()


def hook_parallel(hooks: Hooks, module: Any) -> None:
    calls = _OpenCalls.here().calls

    # Not `__call__`: by now the backend is chosen, and joblib has drawn the tasks itself. `n_jobs=1` never gets here.
    @hooks.around(module.Parallel, "_dispatch", risk=STALE_VALUES)
    def dispatch(proceed: Proceed, parallel: Any, batch: Any) -> Any:
        backend = parallel._backend
        if getattr(backend, "uses_threads", False):
            return proceed(parallel, batch)
        call_id, call = calls.get(parallel, (None, None))
        if call is None or call_id != parallel._call_id:
            # If it gives a generator, the notebook goes on running while later tasks wait.
            call = OuterCall(NAME, parallel._original_iterator if parallel.return_generator else None)
            calls[parallel] = parallel._call_id, call
        with setting(current_batch, Batch(call, batch.items, Place(chunks.JOBLIB, parallel.n_dispatched_tasks))):
            return proceed(parallel, batch)

    @hooks.around(module.Parallel, "_terminate_and_reset")
    def finish(proceed: Proceed, parallel: Any) -> Any:
        calls.pop(parallel, None)
        return proceed(parallel)

    def unpack_batch(sent: Task) -> tuple[str, Iterable[Task]] | None:
        # On its way to a `Pool`, a batch is inside a wrapper, or (before joblib 1.4) is a wrapper's argument.
        wrapped: Any = sent.function.func if type(sent.function).__module__ == "joblib._utils" else None
        for batch in (sent.function, wrapped, *sent.args[:1]):
            if type(batch) is module.BatchedCalls:
                return NAME, [Task(*item) for item in batch.items]
        return None

    hooks.unpackers.append(unpack_batch)


def hook_pool_pickler(hooks: Hooks, module: Any) -> None:
    by_value.extend(hooks.patches, module.CustomizablePickler)


def hook_dask_backend(hooks: Hooks, module: Any) -> None:
    from nbsafe.libraries.dask.client import prepare, route_to

    backend_class = module.DaskDistributedBackend

    @hooks.around(backend_class, "submit" if "submit" in vars(backend_class) else "apply_async")
    def submit(proceed: Proceed, backend: Any, func: Any, callback: Any = None) -> Any:
        """The backend calls the client later, on its event loop, where an exception would leave joblib waiting."""
        batch = current_batch.get()
        if batch is None:
            return proceed(backend, func, callback)
        call = batch.call.through(route_to(backend.client, NAME))
        prepare(hooks, backend.client, call, Task(*batch.tasks[0]).objects(), batch.tasks)
        call.show(batch.tasks[0][0], batch.tasks)
        with setting(current_batch, batch._replace(fail=callback)):  # asyncio passes the context on
            return proceed(backend, func, callback)

    @hooks.around(backend_class, "_to_func_args")
    async def scatter_arguments(proceed: Proceed, *args: Any) -> Any:
        try:
            return await proceed(*args)
        except Exception as error:
            if (batch := current_batch.get()) is not None and batch.fail is not None:
                hooks.cannot_pickle(route_to(args[0].client, NAME), {"tasks": batch.tasks}, error)
                batch.fail(error)
            raise
