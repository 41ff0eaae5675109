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
from nbsafe.hooks.faults import surviving
from nbsafe.libraries import calls
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.launch import Launch
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.libraries.multiprocessing.pool_pipes import PoolPipes, PoolWorkers, hook_ending
from nbsafe.libraries.multiprocessing.processes import pool_launcher, runs_this_python, start_method_named
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import residents
from nbsafe.tasks.progress import Sweep

# Anything else may be lazy, or count its iterations as a progress bar does, so only the pool may iterate over it.
_CONTAINERS = (list, tuple, range, set, frozenset, dict)
_NO_KEYWORDS: dict[str, object] = {}


def hook_pool(hooks: Hooks, module: Any) -> None:
    # By the pool's queue of tasks. Weak at both ends, since the workers refer to that queue.
    workers_of: weakref.WeakKeyDictionary[Any, weakref.ref[PoolWorkers]] = weakref.WeakKeyDictionary()
    connection = sys.modules[f"{module.__package__}.connection"]
    read_arguments = pool_launcher(hooks, "Pool", hangs=True)

    def launch(tasks: Any, results: Any, initializer: Any, initargs: Any, task_limit: Any, *rest: Any) -> Launch:
        workers = workers_of[tasks]() if tasks in workers_of else None
        return read_arguments(tasks, results, initializer, initargs)._replace(
            equip=workers.equip if workers else None, replaces_workers=bool(task_limit)
        )

    hooks.launchers[module.worker] = launch
    hook_ending(hooks, module)

    def route_of(pool: Any, call: str) -> Route | None:
        """Describe a call on this pool. None for a pool of threads, and for one that takes no more tasks."""
        if isinstance(pool, module.ThreadPool) or pool._state not in (module.INIT, module.RUN):
            return None
        method = start_method_named(pool._ctx.get_start_method())
        is_stock = type(pool._inqueue).__name__ == "SimpleQueue"  # joblib's has a pickler of its own
        pickler, trial = picklers.of_messages(connection) if is_stock else picklers.Pickling("pickle", None)
        reports = (pool._state == module.INIT or pool._inqueue in workers_of) and runs_this_python(module, method)
        return Route(
            call,
            pickler,
            method,
            pool._inqueue,
            hangs=True,
            reports=reports,
            trial=trial,
            surrounds_tasks=True,
            workers=pool._processes,
        )

    def hook_map(name: str) -> None:
        is_lazy, is_async = name.startswith("imap"), name.endswith("_async")

        @hooks.around(module.Pool, name, risk=STALE_VALUES)
        def map_(proceed: Proceed, pool: Any, /, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
            route = route_of(pool, f"Pool.{name.removesuffix('_async')}")
            if route is None or (type(iterable) in _CONTAINERS and not iterable):
                return proceed(pool, func, iterable, *rest, **named)
            sweep, call = Sweep(is_lazy=is_lazy, is_awaited=not is_async), None
            if not is_lazy and not hasattr(iterable, "__len__"):
                iterable = _drawn(iterable)
            try:
                call = _begin_map(hooks, route, sweep, func, iterable, waits=not (is_lazy or is_async))
            except Stop:
                raise
            except Exception:  # handled here, since the pool must get the list and not a spent generator
                with surviving("taking a map's values", STALE_VALUES if any_portable() else ""):
                    raise
            with setting(calls.outer_call, call):
                if is_lazy or is_async:
                    return proceed(pool, func, iterable, *rest, **named)
                with sweep:
                    return proceed(pool, func, iterable, *rest, **named)

    for name in ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        hook_map(name)

    @hooks.around(module.Pool, "_guarded_task_generation", risk=STALE_VALUES)
    def generate(proceed: Proceed, pool: Any, result_job: int, *rest: Any) -> Any:
        """Wrap the tasks of the map whose call `map_` has left in `outer_call`."""
        call, messages = calls.take_outer_call(), proceed(pool, result_job, *rest)
        if call is None or not (any_portable() or call.guard_surroundings):
            return messages
        _keep_until_done(call, pool, result_job)
        return _with_tasks(call, messages)

    @hooks.around(module.Pool, "apply_async", risk=STALE_VALUES)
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

    # The constructor calls this after the queues exist, and before it hands their ends to the pool's threads.
    @hooks.around(module.Pool, "_repopulate_pool")
    def populate(proceed: Proceed, pool: Any) -> Any:
        route = route_of(pool, "Pool")
        if route is not None and pool._state == module.INIT:
            workers_of[route.pool] = weakref.ref(PoolPipes(hooks, module, route, pool).workers)
        return proceed(pool)


def _drawn(iterable: Iterable[object]) -> list[object]:
    """Draw the items, as the pool is about to, so that the guard can see the first."""
    try:
        return list(iterable)
    except Exception as error:
        raise Stop(error) from None


def _begin_map(hooks: Hooks, route: Route, sweep: Sweep, function: object, items: Any, *, waits: bool) -> Call:
    """Make a map's call, show the guard its first item, and take its values.

    `waits` means that the notebook cannot run until the map ends, so that no value can change under it. The items then
    need not be searched in advance.
    """
    objects = {"task": function}
    if type(items) in _CONTAINERS:
        first = next(iter(items))
        objects["args"] = first if route.call == "Pool.starmap" else (first,)
    with contextlib.suppress(Exception):  # it has no length
        total = len(items)
        sweep.total = lambda: total
    call = calls.begin(hooks, route, objects, Call(route, sweep))
    call.must_search_arguments = False
    call.take_values(function, () if waits else items, residents.of(route.pool))
    return call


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
        call.sweep.is_abandoned = lambda: not handler.is_alive()
