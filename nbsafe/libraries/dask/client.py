"""The adapter for Dask's `Client`, in the kernel.

submit, map, compute     `send` makes the Call, and is current while Dask pickles the graph on this thread
  _send_to_scheduler     `watch_graph` reads that pickle, and adds the tickets if it holds portable code
scatter, run, plugins    are pickled on the client's event loop while the caller waits, as messages
gather, result           `fetch` has the guard explain a task or a result that did not get through
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries import calls, pickles, trials
from nbsafe.libraries.dask import large_values, tickets, worker
from nbsafe.libraries.dask.cluster import ClusterWatch
from nbsafe.libraries.dask.running import task_runner_name
from nbsafe.libraries.dask.tickets import SubmittedTask
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.processes import runs_this_python, start_method_of
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending.residents import keep_current
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.task import Surrounding, Work
from nbsafe.tasks.surroundings import STALE_SETTINGS


class JoblibBatch(NamedTuple):
    """What joblib's backend is about to submit."""

    call: Call
    items: list[Work]
    first: int | None
    fail: Callable[[BaseException], object]  # nobody would see an exception on the client's event loop


class _Sending:
    """The call whose graph this thread is pickling. A long `map` sends several."""

    def __init__(self, call: Call, tasks: list[SubmittedTask]) -> None:
        self.call, self.unsent = call, iter(tasks)
        for task in tasks:
            task.surroundings = _look_at(call, task.work)
        self.keys: Iterable[object] = ()  # of the graph at hand
        self.by_key: dict[Any, SubmittedTask] = {}
        self.is_confined: Callable[[], bool] = bool
        self.look = [] if tasks else _look_at(call, (None, (), {}))  # for the tasks inside a graph

    def name_tasks(self) -> None:
        for key, task in zip(self.keys, self.unsent, strict=False):
            self.by_key.setdefault(key, task)


joblib_batch: ContextVar[JoblibBatch | None] = ContextVar("nbsafe_joblib_batch", default=None)
_sending: ContextVar[_Sending | None] = ContextVar("nbsafe_dask_sending", default=None)


class _Clusters(ProcessState):
    def __init__(self) -> None:
        self.watches: weakref.WeakKeyDictionary[Any, ClusterWatch] = weakref.WeakKeyDictionary()  # by client
        self.met: weakref.WeakSet[Any] = weakref.WeakSet()


def route_to(client: Any, call: str, *, hangs: bool = True) -> Route:
    can_surround = task_runner_name(sys.modules.get("distributed.worker")) is not None
    return Route(call, "dask", "cluster", client, hangs=hangs, trial=trials.with_dask, surrounds_tasks=can_surround)


def _is_local(client: Any) -> bool:
    return isinstance(client.cluster, getattr(sys.modules["distributed"], "LocalCluster", ()))


def is_on_this_machine(client: Any) -> bool:
    """Only a `LocalCluster` on the loopback address counts: any other may have workers elsewhere, or be a tunnel."""
    host = str(client.scheduler.address).partition("://")[2].rpartition(":")[0]
    return _is_local(client) and host in ("127.0.0.1", "[::1]", "localhost")


def has_remote_workers(client: Any) -> bool:
    """False when the workers are threads of the kernel, which find whatever the notebook has defined."""
    if client.scheduler is None or (_is_local(client) and not client.cluster.processes):
        return False
    return not str(client.scheduler.address).startswith("inproc://")


def _meet(hooks: Hooks, client: Any) -> None:
    """Tell the guard if local workers were forked (`distributed.worker.multiprocessing-method`)."""
    _Clusters.here().met.add(client)
    for nanny in list(client.cluster.workers.values()) if _is_local(client) else ():
        process = getattr(getattr(getattr(nanny, "process", None), "process", None), "_process", None)
        if process is not None and start_method_of(process) == "fork":
            hooks.workers_started(client, "fork")
            return


def _is_confined(graph: Any, named: dict[str, Any]) -> bool:
    """Whether some of its tasks may go only to certain workers, by an argument or by `dask.annotate`."""
    layers = getattr(graph, "layers", {}).values()
    of_graph = graph.__dask_annotations__() if hasattr(graph, "__dask_annotations__") else {}
    tables = [named, sys.modules["dask"].get_annotations(), of_graph, *(layer.annotations or {} for layer in layers)]
    return any(table.get("workers") or table.get("resources") for table in tables)


def _watch(hooks: Hooks, client: Any) -> ClusterWatch | None:
    """Give the watch on a cluster's versions. None for a `LocalCluster`, whose workers run the kernel's own Python."""
    watches = _Clusters.here().watches
    if client not in watches and not _is_local(client):
        watches[client] = ClusterWatch(hooks, client)
        hooks.patches.on_undo(watches.clear)
    return watches.get(client)


def prepare(
    hooks: Hooks, client: Any, call: Call, first: Objects, rest: object = (), *, is_checked: bool = True
) -> None:
    """Show the guard the `first` task, read the settings, and take the values that it and the `rest` read."""
    if has_remote_workers(client):
        if client not in _Clusters.here().met:
            _meet(hooks, client)
        if not call.has_begun:
            if is_checked:
                calls.begin(hooks, call.route, first, call)
            if call.route.surrounds_tasks and any_portable():
                with surviving("reading the kernel's settings", STALE_SETTINGS):
                    tickets.surround(call, client, is_on_this_machine=is_on_this_machine(client))
        if call.take_values(*first.values(), rest):
            large_values.meet(client)
            if watch := _watch(hooks, client):
                watch.start(wait=True)
            large_values.share(client, call.large_values())


def _prepare_direct(hooks: Hooks, client: Any, name: str, objects: Objects, hangs: bool = False) -> None:
    """Prepare for what is not a graph. It is pickled on the client's event loop while the caller waits."""
    prepare(hooks, client, Call(route_to(client, name, hangs=hangs)._replace(surrounds_tasks=False)), objects)
    if (watch := _Clusters.here().watches.get(client)) and search(objects.values()).definitions:
        watch.check(may_go_to_any_worker=False)


def _note_resident(client: Any, obj: object) -> None:
    """Note an object that stays in the workers, where later tasks use it without naming its class."""
    if any_portable():
        keep_current(client, obj, local=False)


def _own_keywords(method: Callable[..., object], named: dict[str, Any]) -> dict[str, Any]:
    """Give the keywords that are for the user's function, and not for this method of the client's."""
    if not named:
        return named
    parameters = inspect.signature(method).parameters.values()
    options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    return {name: value for name, value in named.items() if name not in options}


def _tasks_of_map(function: object, iterables: Iterable[Any], kwargs: Any) -> Iterator[SubmittedTask]:
    for index, args in enumerate(zip(*iterables, strict=False)):
        yield SubmittedTask((function, args, kwargs), index)


def _look_at(call: Call, work: Work) -> list[Surrounding]:
    """Show the guard a task, and give what it wants done around it. Only a portable task has a ticket for that."""
    look = call.guard_surroundings(call, work) if call.guard_surroundings else []
    return look if call.is_portable else []


def _with_shared_owner(call: Call, function: Any) -> Any:
    """The object of a method is an argument too."""
    shared: Any = call.with_shared(function) if type(function) is MethodType else function
    if shared is not function:
        shared.__name__ = getattr(function, "__name__", "method")  # Dask names the task after it
    return shared


def hook_client(hooks: Hooks, module: Any) -> None:
    tickets.hook_future_state(hooks, module.FutureState)
    # Dask's dashboard shows the code that made each call; it should pass over the hooks to find it.
    skipped = sys.modules["dask"].config.get("distributed.diagnostics.computations.ignore-modules", None)
    if isinstance(skipped, list):
        hooks.patches.add(skipped, "nbsafe.libraries")

    def send(
        call: Call, client: Any, first: Objects, rest: object, go: Any, tasks: Iterable[SubmittedTask] = ()
    ) -> Any:
        """Prepare a call, and run `go`, which pickles the graph on this thread.

        `tasks` are those whose arguments the kernel has. `submit` and `map` go on to call `_graph_to_futures`, so a
        `send` inside another only runs `go`.
        """
        if _sending.get() is not None or not has_remote_workers(client):
            return go()
        prepare(hooks, client, call, first, rest)
        sending = _Sending(call, list(tasks))
        try:
            with setting(_sending, sending), call:
                futures = go()
            large_values.keep_for(client, call, futures)
            return futures
        except (TypeError, RuntimeError) as error:
            # Dask pickles a task twice: to make its key, and to send it.
            if type(error).__name__ == "TokenizationError" or "Could not serialize" in str(error):
                objects = {**first, "args": rest} if rest else first
                hooks.cannot_pickle(call.route._replace(hangs=False), objects, error.__cause__ or error)
            raise

    @hooks.around(module.Client, "submit", risk=STALE_VALUES)
    def submit(proceed: Proceed, client: Any, /, func: Any, *args: Any, **named: Any) -> Any:
        batch, kwargs = joblib_batch.get(), _own_keywords(module.Client.submit, named)
        call = batch.call if batch else Call(route_to(client, "Client.submit"))

        def go() -> Any:
            keywords = {name: call.with_shared(each) if name in kwargs else each for name, each in named.items()}
            return proceed(client, _with_shared_owner(call, func), *map(call.with_shared, args), **keywords)

        if named.get("actor") or named.get("actors"):
            _note_resident(client, func)
        task = SubmittedTask((func, args, kwargs), batch.first if batch else None)
        if batch is None:
            return send(call, client, calls.objects_of(task.work), (), go, [task])
        try:
            return send(call, client, {"tasks": batch.items}, (), go, [task])
        except Exception as error:
            batch.fail(error.error if isinstance(error, Stop) else error)
            raise

    @hooks.around(module.Client, "map", risk=STALE_VALUES)
    def map_(proceed: Proceed, client: Any, /, func: Any, *iterables: Any, **named: Any) -> Any:
        args = tuple(items[0] if type(items) in (list, tuple, range) and items else None for items in iterables)
        call, kwargs = Call(route_to(client, "Client.map")), _own_keywords(module.Client.map, named)

        def go() -> Any:
            given = [list(map(call.with_shared, each)) if type(each) in (list, tuple) else each for each in iterables]
            return proceed(client, _with_shared_owner(call, func), *given, **named)

        sized = iterables if all(hasattr(each, "__len__") for each in iterables) else ()  # Dask refuses an iterator
        first = calls.objects_of((func, args, kwargs))
        return send(call, client, first, iterables, go, _tasks_of_map(func, sized, kwargs))

    @hooks.around(module.Client, "_graph_to_futures", risk=STALE_VALUES)
    def send_graph(proceed: Proceed, client: Any, /, *args: Any, **named: Any) -> Any:
        """Every graph passes here. Note its keys for `watch_graph`, and keep each task's arguments with its future."""
        graph = args[0] if args else named.get("expr", named.get("dsk"))
        keys = args[1] if len(args) > 1 else named["keys"]
        new_keys = [key for key in keys if key not in client.futures]

        def go() -> Any:
            if (sending := _sending.get()) is None:
                return proceed(client, *args, **named)
            sending.keys, sending.by_key, sending.is_confined = keys, {}, lambda: _is_confined(graph, named)
            futures = proceed(client, *args, **named)
            tickets.keep(sending.by_key, futures.values())
            sending.by_key, sending.is_confined = {}, bool  # the client's event loop may keep this context
            return futures

        try:
            return send(Call(route_to(client, "Client.compute")), client, {"graph": graph}, (), go)
        except Exception:
            # The traceback keeps their futures alive, and a second try would wait for those instead of sending.
            for key in new_keys:
                client.futures.pop(key, None)
            raise

    @hooks.around(module.Client, "_send_to_scheduler")
    def watch_graph(proceed: Proceed, client: Any, msg: Any) -> Any:
        """The guard has seen the first task. The pickle shows what all the others need from the notebook."""
        sending = _sending.get()
        if sending is not None and msg.get("op") == "update-graph":
            data = (msg["expr_ser"].frames if "expr_ser" in msg else msg["graph_frames"])[0]
            hooks.sending_names(sending.call.route, pickles.notebook_objects(data))
            is_portable = pickles.needs_nbsafe(data)
            if is_portable and (watch := _watch(hooks, client)):
                watch.check(may_go_to_any_worker=not sending.is_confined())
            if is_portable and sending.call.route.surrounds_tasks:
                with surviving("sending the kernel's settings", STALE_SETTINGS):
                    sending.name_tasks()
                    tickets.annotate(msg, sending.call, sending.by_key, sending.look)
        return proceed(client, msg)

    @hooks.around(module.Client, "scatter", risk=STALE_VALUES)
    def scatter(proceed: Proceed, client: Any, /, data: Any, *rest: Any, **named: Any) -> Any:
        if joblib_batch.get() is None:
            _prepare_direct(hooks, client, "Client.scatter", {"data": data}, hangs=True)
            _note_resident(client, data)
        return proceed(client, data, *rest, **named)

    def hook_run(name: str) -> None:
        @hooks.around(module.Client, name)
        def run(proceed: Proceed, client: Any, /, function: Any, *args: Any, **named: Any) -> Any:
            work = function, args, _own_keywords(getattr(module.Client, name), named)
            _prepare_direct(hooks, client, f"Client.{name}", calls.objects_of(work))
            return proceed(client, function, *args, **named)

    hook_run("run")
    hook_run("run_on_scheduler")

    @hooks.around(module.Client, "register_plugin", risk=STALE_VALUES)
    def register(proceed: Proceed, client: Any, /, plugin: Any, *rest: Any, **named: Any) -> Any:
        _prepare_direct(hooks, client, "Client.register_plugin", {"plugin": plugin})
        _note_resident(client, plugin)
        return proceed(client, plugin, *rest, **named)

    def fetch(proceed: Proceed, owner: Any, /, *args: Any, **named: Any) -> Any:
        """Tell the guard if the error means that a task or a result did not get through. Only its text says so."""
        try:
            return proceed(owner, *args, **named)
        except (TypeError, RuntimeError) as error:
            route = route_to(owner if isinstance(owner, module.Client) else owner.client, "Client.gather", hangs=False)
            text = error.args[0] if error.args and type(error.args[0]) is str else ""
            if text.startswith("Could not serialize object"):
                hooks.cannot_return(route, error, "result")
            elif text.startswith("Error during deserialization of the task graph"):
                hooks.cannot_load(route, {}, type(error.__cause__ or error).__name__)
            elif text.startswith(worker.COULD_NOT_LOAD):
                hooks.cannot_load(route, {}, text.removeprefix(worker.COULD_NOT_LOAD))
            raise

    hooks.around(module.Client, "gather")(fetch)
    hooks.around(module.Future, "result")(fetch)

    def hook_local_workers(hooks: Hooks, processes: Any) -> None:
        """Have each local worker start through `worker.run`, so that a task that it cannot load fails."""

        @hooks.around(processes.AsyncProcess, "__init__")
        def make_process(proceed: Proceed, made: Any, /, *args: Any, **named: Any) -> None:
            proceed(made, *args, **named)
            if runs_this_python(sys.modules["multiprocessing.process"], start_method_of(made._process)):
                made._process._target = partial(worker.run, made._process._target)

    hooks.when_imported("distributed.process", hook_local_workers)

    @hooks.around(module.Client, "restart")
    def restart(proceed: Proceed, client: Any, /, *args: Any, **named: Any) -> Any:
        result = proceed(client, *args, **named)
        hooks.workers_started(client, "cluster")
        _meet(hooks, client)
        return result

    @hooks.around(module.Client, "start")
    def start(proceed: Proceed, client: Any, /, *args: Any, **named: Any) -> Any:
        result = proceed(client, *args, **named)
        if client.status == "running":
            _meet(hooks, client)
        return result
