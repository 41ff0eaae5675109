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
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries import calls, pickles, trials
from nbsafe.libraries.dask import large_values, tickets, worker
from nbsafe.libraries.dask.cluster import Cluster, is_local
from nbsafe.libraries.dask.running import task_runner_name
from nbsafe.libraries.dask.tickets import SubmittedTask
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.processes import runs_this_python, start_method_of
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending.residents import keep_current
from nbsafe.snapshot.task import Surrounding, Work
from nbsafe.tasks import failures, tracebacks
from nbsafe.tasks.surroundings import STALE_SETTINGS


class JoblibBatch(NamedTuple):
    """What joblib's backend is about to submit."""

    call: Call
    items: list[Work]
    first: int | None
    fail: Callable[[BaseException], object]  # nobody would see an exception on the client's event loop


class _Sending:
    """The call whose graph this thread is pickling. A long `map` sends several, each with the next of its tasks."""

    def __init__(self, call: Call, tasks: Iterable[SubmittedTask]) -> None:
        self.call, self.unsent = call, deque(tasks)
        for task in self.unsent:
            task.surroundings = self._look_at(task.work)
        self.look = [] if self.unsent else self._look_at((None, (), {}))  # for the tasks inside a graph
        self.keys: list[object] = []  # of the graph at hand, in the order of its tasks
        self.graph: Any = None

    def _look_at(self, work: Work) -> list[Surrounding]:
        """Show the guard a task, and give what it wants done around it. Only a portable task has a ticket for that."""
        look = self.call.guard_surroundings(self.call, work) if self.call.guard_surroundings else []
        return look if self.call.is_portable else []

    def take_tasks(self) -> dict[Any, SubmittedTask]:
        """Give the tasks of the graph at hand, by key. Of several with one key, Dask runs only the first."""
        pairs = [(key, self.unsent.popleft()) for key in self.keys[: len(self.unsent)]]
        return dict(reversed(pairs))

    def is_confined(self, annotations: dict[str, Any]) -> bool:
        """Whether some of the graph's tasks may go only to certain workers, by an argument or by `dask.annotate`."""
        layers = [layer.annotations or {} for layer in getattr(self.graph, "layers", {}).values()]
        tables = [annotations, getattr(self.graph, "__dask_annotations__", dict)(), *layers]
        return any(table.get("workers") or table.get("resources") for table in tables)


joblib_batch: ContextVar[JoblibBatch | None] = ContextVar("nbsafe_joblib_batch", default=None)
_sending: ContextVar[_Sending | None] = ContextVar("nbsafe_dask_sending", default=None)


class _Clients(ProcessState):
    def __init__(self) -> None:
        self.clusters: weakref.WeakKeyDictionary[Any, Cluster] = weakref.WeakKeyDictionary()
        self.met: weakref.WeakSet[Any] = weakref.WeakSet()  # the guard knows how their workers were started


def route_to(client: Any, call: str, *, hangs: bool = True) -> Route:
    can_surround = task_runner_name(sys.modules.get("distributed.worker")) is not None
    return Route(call, "dask", "cluster", client, hangs=hangs, trial=trials.with_dask, surrounds_tasks=can_surround)


def is_on_this_machine(client: Any) -> bool:
    """Only a `LocalCluster` on the loopback address counts: any other may have workers elsewhere, or be a tunnel."""
    host = str(client.scheduler.address).partition("://")[2].rpartition(":")[0]
    return is_local(client) and host in ("127.0.0.1", "[::1]", "localhost")


def has_remote_workers(client: Any) -> bool:
    """False when the workers are threads of the kernel, which find whatever the notebook has defined."""
    if client.scheduler is None or (is_local(client) and not client.cluster.processes):
        return False
    return not str(client.scheduler.address).startswith("inproc://")


def _cluster_of(hooks: Hooks, client: Any, *, may_wait: bool = False) -> Cluster:
    """Give the client's `Cluster`. Do not wait for it while Dask sends a graph, with a lock that its loop needs."""
    clusters = _Clients.here().clusters
    return clusters.get(client) or clusters.setdefault(client, Cluster(hooks, client, may_wait=may_wait))


def _was_forked(nanny: Any) -> bool:
    """Whether a local worker has the notebook's names, by `distributed.worker.multiprocessing-method`."""
    process = getattr(getattr(getattr(nanny, "process", None), "process", None), "_process", None)
    return process is not None and start_method_of(process) == "fork"


def prepare(
    hooks: Hooks, client: Any, call: Call, first: Objects, rest: object = (), *, is_checked: bool = True
) -> None:
    """Show the guard the `first` task, read the settings, and take the values that it and the `rest` read."""
    if not has_remote_workers(client):
        return
    if client not in _Clients.here().met:
        _Clients.here().met.add(client)
        if is_local(client) and any(map(_was_forked, list(client.cluster.workers.values()))):
            hooks.workers_started(client, "fork")
    if not call.has_begun:
        if is_checked:
            calls.begin(hooks, call.route, first, call)
        if call.route.surrounds_tasks and any_portable():
            with surviving("reading the kernel's settings", STALE_SETTINGS):
                is_here = is_on_this_machine(client)
                tickets.surround(call, lambda: _cluster_of(hooks, client).topic, is_on_this_machine=is_here)
    if call.take_values(*first.values(), rest):
        _cluster_of(hooks, client, may_wait=True)
        large_values.share(client, call.large_values())


def _prepare_direct(hooks: Hooks, client: Any, name: str, objects: Objects, *, hangs: bool = False) -> None:
    """Prepare for what is not a graph. It is pickled on the client's event loop while the caller waits."""
    call = Call(route_to(client, name, hangs=hangs)._replace(surrounds_tasks=False))
    prepare(hooks, client, call, objects)
    if call.is_portable:
        _cluster_of(hooks, client).check(may_go_to_any_worker=False)


def _note_resident(client: Any, obj: object) -> None:
    """Note an object that stays in the workers, where later tasks use it without naming its class."""
    if any_portable():
        keep_current(client, obj, local=False)


def _own_keywords(method: Callable[..., object], named: dict[str, Any]) -> dict[str, Any]:
    """Give the keywords that are for the user's function, and not for this method of the client's."""
    options = inspect.unwrap(method).__kwdefaults__ or {}
    return {name: value for name, value in named.items() if name not in options}


def _with_shared_owner(call: Call, function: Any) -> Any:
    """Give what to send for a task's function. A method's object is an argument too, and a global may hold it."""
    shared: Any = call.with_shared(function) if type(function) is MethodType else function
    if shared is not function:
        shared.__name__ = getattr(function, "__name__", "method")  # Dask names the task after it
    return shared


def hook_client(hooks: Hooks, module: Any) -> None:
    hooks.patches.on_undo(_Clients.here().clusters.clear)
    unfinished: dict[object, SubmittedTask] = {}  # by key; nothing else keeps a task's arguments for `%portable debug`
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
        try:
            with setting(_sending, _Sending(call, tasks)), call:
                return go()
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
        tasks = (SubmittedTask((func, each, kwargs), index) for index, each in enumerate(zip(*sized, strict=False)))
        return send(call, client, calls.objects_of((func, args, kwargs)), iterables, go, tasks)

    @hooks.around(module.Client, "_graph_to_futures", risk=STALE_VALUES)
    def send_graph(proceed: Proceed, client: Any, /, *args: Any, **named: Any) -> Any:
        """Every graph passes here. Note it for `watch_graph`, and keep its large values while it needs them."""
        graph = args[0] if args else named.get("expr", named.get("dsk"))
        keys = args[1] if len(args) > 1 else named["keys"]
        new_keys = [key for key in keys if key not in client.futures]

        def go() -> Any:
            if (sending := _sending.get()) is None:
                return proceed(client, *args, **named)
            sending.keys, sending.graph = list(keys), graph
            futures = proceed(client, *args, **named)
            sending.keys, sending.graph = [], None  # the client's event loop may keep this context
            if futures and (values := sending.call.large_values()):
                large_values.keep_for(futures, values)
                first = weakref.ref(next(iter(futures.values())))  # once it has ended, the scheduler knows the keys
                sending.call.keep_files_until(lambda: getattr(first(), "status", None) != "pending")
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
        if sending is None or msg.get("op") != "update-graph":
            return proceed(client, msg)
        data, tasks = (msg["expr_ser"].frames if "expr_ser" in msg else msg["graph_frames"])[0], sending.take_tasks()
        hooks.sending_names(sending.call.route, pickles.notebook_objects(data))
        if pickles.needs_nbsafe(data):
            if not is_local(client):
                _cluster_of(hooks, client).check(may_go_to_any_worker=not sending.is_confined(msg["annotations"].data))
            if sending.call.route.surrounds_tasks:
                with surviving("sending the kernel's settings", STALE_SETTINGS):
                    tickets.annotate(msg, sending.call, tasks, sending.look)
                    unfinished.update(tasks)
                    for key in [key for key in tasks if client.futures[key].status != "pending"]:
                        unfinished.pop(key, None)
        return proceed(client, msg)

    def end_task(proceed: Proceed, state: Any, /, *args: Any, **named: Any) -> None:
        """Let go of a task's arguments as it ends or is dropped: a future among them keeps its data on the cluster."""
        proceed(state, *args, **named)
        unfinished.pop(getattr(state, "key", None), None)
        if state.status == "error":
            is_portable = bool(failures.numbers_in(state.exception))
            failures.FailedItems.here().note_latest(is_portable=is_portable)
            if is_portable:
                state.traceback = tracebacks.with_first_lines(state.traceback)

    for name in ("finish", "set_error", "cancel"):
        hooks.around(module.FutureState, name)(end_task)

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
        """Have the guard forget the old workers. `prepare` tells it if the new ones are forked."""
        hooks.workers_started(client, "cluster")
        _Clients.here().met.discard(client)
        return proceed(client, *args, **named)
