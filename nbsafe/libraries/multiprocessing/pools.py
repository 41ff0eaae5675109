"""`Pool`, in multiprocessing and multiprocess."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries import pool_sizes
from nbsafe.libraries.calls import ALONE, ITEM, Call, Place, TightLoop, take_batch
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.libraries.multiprocessing.pool_crew import Crew
from nbsafe.libraries.multiprocessing.pool_ending import hook_ending
from nbsafe.libraries.multiprocessing.pool_traffic import Traffic
from nbsafe.libraries.multiprocessing.processes import pool_launcher, runs_this_python, start_method_named
from nbsafe.libraries.tasks import Launch, Task
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import residents
from nbsafe.tasks import chunks

_mapping: ContextVar[Call | None] = ContextVar("nbsafe_mapping", default=None)
# Anything else may be lazy, or count its iterations as a progress bar does, so only the pool may iterate over it.
_CONTAINERS = (list, tuple, range, set, frozenset, dict)
_NO_KEYWORDS: dict[str, object] = {}


def hook_pool(hooks: Hooks, module: Any) -> None:
    # By the pool's queue of tasks. Weak at both ends: a crew's workers may refer to that queue.
    crews: weakref.WeakKeyDictionary[Any, weakref.ref[Crew]] = weakref.WeakKeyDictionary()
    connection = sys.modules[f"{module.__package__}.connection"]
    shapes = {module.mapstar: chunks.MAP, module.starmapstar: chunks.STARMAP}
    places = {id(function): Place(shape, is_counted=True) for function, shape in shapes.items()}
    read_arguments = pool_launcher(hooks, "Pool", hangs=True)

    def launch(tasks: Any, *rest: Any) -> Launch:
        crew = crews[tasks]() if tasks in crews else None
        return read_arguments(tasks, *rest)._replace(
            equip=crew.equip if crew else None, replaces_workers=any(rest[3:4])
        )

    hooks.launchers[module.worker] = launch
    hook_ending(hooks, module)

    def route_of(pool: Any, call: str) -> Route | None:
        if isinstance(pool, module.ThreadPool) or pool._state not in (module.INIT, module.RUN):
            return None
        method = start_method_named(pool._ctx.get_start_method())
        is_stock = type(pool._inqueue).__name__ == "SimpleQueue"  # joblib's has a pickler of its own
        pickler, trial = picklers.of_messages(connection) if is_stock else picklers.Pickling("pickle", None)
        reports = (pool._state == module.INIT or pool._inqueue in crews) and runs_this_python(module, method)
        return Route(
            call, pickler, method, pool._inqueue, hangs=True, reports=reports, trial=trial, takes_settings=True
        )

    def begin(route: Route | None, function: Any, iterable: Any, *, star: bool = False) -> Call | None:
        if route is None or (type(iterable) in _CONTAINERS and not iterable):
            return None
        call = Call(route)
        items = iterable if type(iterable) in _CONTAINERS else ()
        objects: dict[str, object] = {"task": function}
        for first in items:
            objects["args"] = first if star else (first,)
            break
        call.announce(hooks, objects)
        call.take_values(function, iterable, residents.of(route.pool))
        return call

    @hooks.around(module.Pool, "_map_async", risk=STALE_VALUES)
    def map_async(proceed: Proceed, pool: Any, func: Any, iterable: Any, mapper: Any, *rest: Any, **named: Any) -> Any:
        star = mapper is module.starmapstar
        with setting(
            _mapping, begin(route_of(pool, "Pool.starmap" if star else "Pool.map"), func, iterable, star=star)
        ):
            return proceed(pool, func, iterable, mapper, *rest, **named)

    # A hook of its own, around that one: after a fault there, the pool gets the list and not a spent generator.
    @hooks.around(module.Pool, "_map_async")
    def draw_items(proceed: Proceed, pool: Any, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
        if pool._state == module.RUN and not hasattr(iterable, "__len__"):
            try:
                iterable = list(iterable)  # as the pool is about to
            except Exception as error:
                raise Stop(error) from None
        return proceed(pool, func, iterable, *rest, **named)

    def hook_lazy_map(name: str) -> None:
        @hooks.around(module.Pool, name, risk=STALE_VALUES)
        def lazy_map(proceed: Proceed, pool: Any, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
            with setting(_mapping, begin(route_of(pool, f"Pool.{name}"), func, iterable)):
                return proceed(pool, func, iterable, *rest, **named)

    hook_lazy_map("imap")
    hook_lazy_map("imap_unordered")

    @hooks.around(module.Pool, "_guarded_task_generation", risk=STALE_VALUES)
    def generate(proceed: Proceed, pool: Any, job: int, *rest: Any) -> Any:
        tasks = proceed(pool, job, *rest)
        call = _mapping.get()
        if call is None:
            return tasks
        if not any_portable():
            return chain(_carried(call, islice(tasks, call.follower.size), places), tasks) if call.follower else tasks
        _keep_until_done(call, pool, job)
        return _carried(call, tasks, places)

    loop = TightLoop()

    def is_routine(given: tuple[Any, ...]) -> bool:
        has_args = len(given) > 2 and type(given[2]) in (tuple, list)
        return has_args and not any_portable() and loop.goes_on(given[0], given[1], given[2])

    @hooks.around(module.Pool, "apply_async", unless=is_routine, risk=STALE_VALUES)
    def apply_async(
        proceed: Proceed, pool: Any, func: Any, args: Any = (), kwds: Any = _NO_KEYWORDS, *rest: Any, **named: Any
    ) -> Any:
        batch, route = take_batch(), route_of(pool, "Pool.apply_async")
        if route is None:
            return proceed(pool, func, args, kwds, *rest, **named)
        call, tasks = (batch.call.through(route), batch.tasks) if batch else (Call(route), [(func, args, kwds)])
        call.announce(hooks, Task(*tasks[0]).objects())
        given = batch.objects() if batch else [tasks] if kwds or type(args) not in (tuple, list) else args
        work = call.carry((func, args, kwds), tasks[0][0], given, batch.place if batch else ALONE)
        result = proceed(pool, *work, *rest, **named)
        if work[0] is not func:
            _keep_until_done(call, pool, result._job)
        return result

    # The constructor calls this after the queues exist, and before it hands their ends to the pool's threads.
    @hooks.around(module.Pool, "_repopulate_pool")
    def populate(proceed: Proceed, pool: Any) -> Any:
        route = route_of(pool, "Pool")
        if route is not None and pool._state == module.INIT:
            pool_sizes.note(route.pool, pool._processes)
            crews[route.pool] = weakref.ref(Traffic(hooks, module, route, pool).crew)
        return proceed(pool)

    def unpack_chunk(sent: Task) -> tuple[str, Iterable[Task]] | None:
        if sent.function is not module.mapstar and sent.function is not module.starmapstar:
            return None
        ((function, items),) = sent.args
        if sent.function is module.starmapstar:
            return "Pool.starmap", [Task(function, item, {}) for item in items]
        return "Pool.map", [Task(function, (item,), {}) for item in items]

    hooks.unpackers.append(unpack_chunk)


def _carried(call: Call, tasks: Iterable[Any], places: dict[int, Place]) -> Iterator[Any]:
    for job, index, function, args, kwargs in tasks:
        yield job, index, *call.carry((function, args, kwargs), function, args, places.get(id(function), ITEM))


def _keep_until_done(call: Call, pool: Any, job: int) -> None:
    cache, handler = pool._cache, pool._result_handler
    call.submission.keep_until(lambda: job not in cache or not handler.is_alive())
