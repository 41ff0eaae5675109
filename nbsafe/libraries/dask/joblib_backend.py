"""The adapter for joblib's "dask" backend, in the kernel.

The backend calls the client later, on its event loop, where an exception would leave joblib waiting. So the guard looks
and the values are taken as joblib hands over each batch. The batch then goes to client.py as a `JoblibBatch`, with
joblib's callback, through which a later error can fail it.
"""

from __future__ import annotations

from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.dask.client import JoblibBatch, joblib_batch, prepare, route_to
from nbsafe.libraries.hooks import Hooks, Proceed, setting


def hook_backend(hooks: Hooks, module: Any) -> None:
    backend_class = module.DaskDistributedBackend

    @hooks.around(backend_class, "submit" if "submit" in vars(backend_class) else "apply_async")
    def submit(proceed: Proceed, backend: Any, /, func: Any, callback: Any = None) -> Any:
        if (call := calls.take_outer_call()) is None:
            return proceed(backend, func, callback)
        call.route = route_to(backend.client, call.route.call)
        prepare(hooks, backend.client, call, calls.objects_of((func, (), {})), func.items)
        batch = JoblibBatch(call, func.items, call.count_items(len(func.items)), callback)
        with setting(joblib_batch, batch):  # asyncio passes the context on
            future = proceed(backend, func, callback)
        # The backend never calls back for a batch that Dask itself has failed, as when its workers keep dying.
        future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
        return future

    @hooks.around(backend_class, "_to_func_args")
    async def scatter_arguments(proceed: Proceed, backend: Any, /, *args: Any) -> Any:
        try:
            return await proceed(backend, *args)
        except Exception as error:
            if (batch := joblib_batch.get()) is not None:
                hooks.cannot_pickle(batch.call.route, {"tasks": batch.items}, error)
                batch.fail(error)
            raise
