"""mpi4py's `MPIPoolExecutor`. It pickles each task later, on its own thread, with a bare `pickle.dumps`.

Its workers are a pool's: each runs one task at a time, and keeps what an initializer has set. But they may be on other
machines, so each task holds its values itself, and names no temporary file. This runs in the kernel.
"""

from __future__ import annotations

from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route


def hook_executor(hooks: Hooks, module: Any) -> None:
    core = module._core

    def route(name: str, executor: Any) -> Route:
        # Notebooks often give this object cloudpickle's `dumps`, so the guard must try the object itself.
        pickler = core.pkl5.pickle if executor._options.get("use_pkl5") else core.MPI.pickle
        return Route(f"MPIPoolExecutor.{name}", trial=pickler.dumps, is_on_network=True)

    def uses_threads(executor: Any) -> bool:
        """mpi4py's `ThreadPoolExecutor` is a subclass, and `MPICommExecutor` uses a thread if it has one process."""
        given = getattr(getattr(executor._pool, "thread", None), "_args", ())
        is_alone = any(isinstance(each, core.MPI.Intracomm) and each.Get_size() == 1 for each in given)
        return is_alone or executor._make_pool is core.ThreadPool

    @hooks.around(module.MPIPoolExecutor, "_bootstrap")
    def start_workers(proceed: Proceed, executor: Any) -> Any:
        """Wrap the initializer as a task, just before the workers start, so that it takes its values along."""
        options = executor._options
        if executor._pool is None and "initializer" in options:
            work = options["initializer"], options.get("initargs", ()), options.get("initkwargs", {})
            sent = calls.send(Call(route("bootup", executor)), work)
            options.update(zip(("initializer", "initargs", "initkwargs"), sent, strict=True))
        return proceed(executor)

    @hooks.around(module.MPIPoolExecutor, "submit")
    def submit(proceed: Proceed, executor: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`map` comes through here too, once for each item."""
        if not uses_threads(executor):
            work = fn, args, kwargs
            fn, args, kwargs = calls.send(calls.begin(hooks, route("submit", executor), calls.objects_of(work)), work)
        return proceed(executor, fn, *args, **kwargs)
