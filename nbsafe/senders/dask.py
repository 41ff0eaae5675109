"""Dask: a `Client`, and the local "processes" scheduler."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from nbsafe.senders import pickles
from nbsafe.senders.calls import Call, Route, Task, current_batch, refuse_if_unloadable
from nbsafe.senders.hooks import Hooks, Proceed, setting
from nbsafe.senders.processes import start_method_named

_CONTAINERS = (list, tuple, range)
# The call under way, and its objects, once a public method has named them.
_sending: ContextVar[tuple[Call, dict[str, object]] | None] = ContextVar("nbsafe_dask_call", default=None)
_OWN_KEYWORDS = frozenset(
    ["key", "workers", "resources", "retries", "priority", "fifo_timeout", "allow_other_workers", "actor", "actors", "pure", "batch_size"]
)


def route_to(client: Any) -> Route:
    return Route("dask", "cluster", client, hangs=True)


def _in_this_process(client: Any) -> bool:
    """Whether the workers are threads of the kernel, which find whatever the notebook has defined."""
    return str(getattr(client.scheduler, "address", "")).startswith("inproc://")


def hook_client(hooks: Hooks, module: Any) -> None:
    def send(call: Call, client: Any, objects: dict[str, object], proceed: Proceed, /, *args: Any, **named: Any) -> Any:
        if _in_this_process(client) or _sending.get() is not None:
            return proceed(client, *args, **named)
        call.announce(hooks, route_to(client), objects)
        call.submission.capture(*objects.values())
        try:
            with setting(_sending, (call, objects)), call.submission:
                return proceed(client, *args, **named)
        except TypeError as error:
            if "Could not serialize" in str(error):
                hooks.failed(route_to(client).departure(call.name, objects), error.__cause__ or error)
            raise

    @hooks.around(module.Client, "submit")
    def submit(proceed: Proceed, client: Any, /, func: Any, *args: Any, **named: Any) -> Any:
        batch = current_batch.get()
        if batch is None:
            task = Task(func, args, {name: value for name, value in named.items() if name not in _OWN_KEYWORDS})
            return send(Call("Client.submit", local=False), client, task.objects(), proceed, func, *args, **named)
        try:
            objects: dict[str, object] = {"tasks": batch.tasks}
            return send(batch.call, client, objects, proceed, func, *args, **named)
        except Exception as error:
            if batch.fail is not None:
                batch.fail(error)
            raise

    @hooks.around(module.Client, "map")
    def map_(proceed: Proceed, client: Any, /, func: Any, *iterables: Any, **named: Any) -> Any:
        first = tuple(items[0] if type(items) in _CONTAINERS and items else None for items in iterables)
        task = Task(func, first, {name: value for name, value in named.items() if name not in _OWN_KEYWORDS})
        call = Call("Client.map", local=False)
        if not _in_this_process(client) and _sending.get() is None:
            call.announce(hooks, route_to(client), task.objects())
        objects = {**task.objects(), "args": iterables}
        return send(call, client, objects, proceed, func, *iterables, **named)

    @hooks.around(module.Client, "_graph_to_futures")
    def send_graph(proceed: Proceed, client: Any, /, *args: Any, **named: Any) -> Any:
        graph = args[0] if args else named.get("expr", named.get("dsk"))
        return send(Call("Client.compute", local=False), client, {"graph": graph}, proceed, *args, **named)

    @hooks.around(module.Client, "_send_to_scheduler")
    def watch_graph(proceed: Proceed, client: Any, message: Any) -> Any:
        """The guard has seen the first task. The pickle shows what all the others need from the notebook."""
        sending = _sending.get()
        if sending is not None and message.get("op") == "update-graph":
            frames = message["expr_ser"].frames if "expr_ser" in message else message["graph_frames"]
            if named := pickles.notebook_objects(frames[0]):
                refuse_if_unloadable(hooks, route_to(client), sending[0].name, named, [])
        return proceed(client, message)

    # These two pickle on the client's event loop while the caller waits, so the values cannot change meanwhile.
    @hooks.around(module.Client, "scatter")
    def scatter(proceed: Proceed, client: Any, /, data: Any, *rest: Any, **named: Any) -> Any:
        if not _in_this_process(client) and current_batch.get() is None:
            hooks.departing(route_to(client).departure("Client.scatter", {"data": data}))
        return proceed(client, data, *rest, **named)

    @hooks.around(module.Client, "run")
    def run(proceed: Proceed, client: Any, /, function: Any, *args: Any, **named: Any) -> Any:
        if not _in_this_process(client):
            route = Route("dask", "cluster", client)
            hooks.departing(route.departure("Client.run", Task(function, args, named).objects()))
        return proceed(client, function, *args, **named)


def hook_local_scheduler(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "get_async")
    def compute(proceed: Proceed, submit: Any, workers: int, graph: Any, *rest: Any, **named: Any) -> Any:
        call = Call("dask.compute")
        route = Route("cloudpickle", start_method_named(module.get_context().get_start_method()))
        call.announce(hooks, route, {"graph": graph})
        call.submission.capture(graph)
        with call.submission:
            return proceed(submit, workers, graph, *rest, **named)
