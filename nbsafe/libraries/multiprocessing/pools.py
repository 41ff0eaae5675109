"""The adapter for `Pool`, in multiprocessing and multiprocess. This part runs in the kernel, on the user's thread.

    pool.map(f, items)              `map_`: makes the Call
      the pool cuts it into chunks  `generate`: wraps each in a Task, as the pool's thread draws it
    pool.apply_async(f, args)       a call of one task; joblib's "multiprocessing" backend comes this way too

pool_pipes.py watches what the pool's threads send and receive, and in_workers.py runs in its workers.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed, Stop, setting
from nbsafe.libraries.multiprocessing import picklers, processes
from nbsafe.libraries.multiprocessing.pool_pipes import PoolPipes, hook_ending
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import residents
from nbsafe.tasks.progress import Sweep, stop_if_interrupted, stop_maps_of

# Anything else may be lazy, or count its iterations as a progress bar does, so only the pool may iterate over it.
_CONTAINERS = (list, tuple, range, set, frozenset, dict)
_NO_KEYWORDS: dict[str, object] = {}


def hook_pool(hooks: Hooks, module: Any) -> None:
    # By the pool's queue of tasks, which stands for the pool. Weak at both ends, since the pipes refer to that queue.
    pipes_of: weakref.WeakKeyDictionary[Any, weakref.ref[PoolPipes]] = weakref.WeakKeyDictionary()
    connection = sys.modules[f"{module.__package__}.connection"]
    hook_ending(hooks, module)

    def launch(tasks: Any, results: Any, initializer: Any, initargs: Any, limit: Any, *rest: Any) -> processes.Launch:
        objects, pipes = processes.initializer_objects(initializer, initargs), tasks in pipes_of and pipes_of[tasks]()
        equip = pipes.equip if pipes else None
        return processes.Launch("Pool", objects, tasks, is_new=False, replaces_workers=bool(limit), equip=equip)

    hooks.launchers[module.worker] = launch

    def route_of(pool: Any, call: str) -> Route | None:
        """Describe a call on this pool. None for a pool of threads, and for one that takes no more tasks."""
        if isinstance(pool, module.ThreadPool) or pool._state not in (module.INIT, module.RUN):
            return None
        method, queue = processes.start_method_named(pool._ctx.get_start_method()), pool._inqueue
        is_stock = type(queue).__name__ == "SimpleQueue"  # joblib's has a pickler of its own
        pickler, trial = picklers.of_messages(connection) if is_stock else picklers.Pickling("pickle", None)
        reports = (pool._state == module.INIT or queue in pipes_of) and processes.runs_this_python(module, method)
        route = Route(call, pickler, method, queue, hangs=True, reports=reports, trial=trial, surrounds_tasks=True)
        return route._replace(workers=pool._processes)

    # The constructor calls this after the queues exist, and before it hands their ends to the pool's threads.
    @hooks.around(module.Pool, "_repopulate_pool")
    def populate(proceed: Proceed, pool: Any) -> Any:
        if pool._state == module.INIT and (route := route_of(pool, "Pool")):
            processes.announce_pool(hooks, route, pool._ctx, pool._initializer, pool._initargs)
            pipes_of[route.pool] = weakref.ref(PoolPipes(hooks, module, route, pool))
        return proceed(pool)

    def hook_map(name: str) -> None:
        is_lazy, is_async = name.startswith("imap"), name.endswith("_async")
        waits = not (is_lazy or is_async)  # the notebook cannot run until the map ends, so no value can change

        @hooks.around(module.Pool, name)
        def map_(proceed: Proceed, pool: Any, /, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
            route = route_of(pool, f"Pool.{name.removesuffix('_async')}")
            if route is None or (type(iterable) in _CONTAINERS and not iterable):
                return proceed(pool, func, iterable, *rest, **named)
            if not is_lazy and not hasattr(iterable, "__len__"):
                # Draw the items, as the pool is about to, and begin again. After a fault the pool then gets the list,
                # and not a spent generator.
                try:
                    return map_(pool, func, list(iterable), *rest, **named)
                except Exception as error:
                    raise Stop(error) from None
            sweep, objects = Sweep(is_lazy=is_lazy, is_awaited=not is_async), {"task": func}
            with contextlib.suppress(Exception):  # it has no length
                total = len(iterable)
                sweep.total = lambda: total
            if type(iterable) in _CONTAINERS:
                first = next(iter(iterable))
                objects["args"] = first if name.startswith("star") else (first,)
            call = calls.begin(hooks, route, objects, Call(route, sweep))
            call.must_search_arguments = False
            call.take_values(func, () if waits else iterable, residents.of(route.pool))
            with setting(calls.outer_call, call), sweep if waits else contextlib.nullcontext():
                return proceed(pool, func, iterable, *rest, **named)

    for name in ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        hook_map(name)

    @hooks.around(module.Pool, "_guarded_task_generation")
    def generate(proceed: Proceed, pool: Any, result_job: int, *rest: Any) -> Any:
        """Wrap the tasks of the map whose call `map_` has left in `outer_call`."""
        call, messages = calls.take_outer_call(), proceed(pool, result_job, *rest)
        if call is None or not (any_portable() or call.guard_surroundings):
            return messages
        _keep_until_done(call, pool, result_job)
        return _with_tasks(call, messages)

    @hooks.around(module.Pool, "apply_async")
    def apply_async(
        proceed: Proceed, pool: Any, /, func: Any, args: Any = (), kwds: Any = _NO_KEYWORDS, *rest: Any, **named: Any
    ) -> Any:
        outer_call, route, work = calls.take_outer_call(), route_of(pool, "Pool.apply_async"), (func, args, kwds)
        if route is None:
            return proceed(pool, *work, *rest, **named)
        call = calls.begin(hooks, route, calls.objects_of(work), outer_call)
        result = proceed(pool, *calls.send(call, work), *rest, **named)
        if call.is_portable and outer_call is None:
            _keep_until_done(call, pool, result._job)
        return result

    @hooks.around(module.Pool, "terminate", risk="")
    def terminate(proceed: Proceed, pool: Any) -> Any:
        if sys.exc_info()[1] is not None:  # in `finally`, or at the end of `with`
            stop_maps_of(pool._result_handler)
        return proceed(pool)

    @hooks.around(module.Pool, "join", risk="")
    def join(proceed: Proceed, pool: Any) -> Any:
        stop_if_interrupted(sys.exc_info()[1], pool._result_handler)
        return proceed(pool)


def _with_tasks(call: Call, messages: Iterable[Any]) -> Iterator[Any]:
    """Wrap each message's work. The pool's own thread runs this."""
    for job, index, *work in messages:
        is_last = call.sweep.is_stopped and call.sweep.is_lazy  # its items may never end; this one says why they did
        yield job, index, *calls.send(call, tuple(work))
        if is_last:
            break
    call.sweep.all_sent(call.items_sent)


def _keep_until_done(call: Call, pool: Any, job: int) -> None:
    """Keep the call's files until the pool has finished the job, or has ended. Its sweep ends with the pool."""
    jobs, handler = pool._cache, pool._result_handler
    call.keep_files_until(lambda: job not in jobs or not handler.is_alive())
    if call.sweep is not None:
        call.sweep.pool = handler
        call.sweep.is_abandoned = lambda: not handler.is_alive()
