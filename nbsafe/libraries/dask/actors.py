"""Dask's actors. A call of a method goes straight to the worker, and not in a graph, so it takes its orders itself."""

from __future__ import annotations

import functools
import operator
import pickle
import sys
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.calls import Call
from nbsafe.libraries.dask.client import has_remote_workers, is_on_this_machine, prepare, route_to
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.tasks.kernel import dask as dask_tasks
from nbsafe.tasks.worker.dask import ACTOR, KEYWORD


def hook_actor(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.Actor, "__getattr__")
    def get_attribute(proceed: Proceed, actor: Any, name: str) -> Any:
        found = proceed(actor, name)
        client, cls = actor._client, actor._cls
        is_method = type(found) is FunctionType and callable(getattr(cls, name, None))
        if not (is_method and registry.is_portable(cls) and client is not None and has_remote_workers(client)):
            return found

        @functools.wraps(found)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            call = None
            if hooks.active and dask_tasks.actors_can_follow():
                with surviving("sending the kernel's values to an actor", STALE_VALUES):
                    call = Call(route_to(client, ACTOR))
                    kwargs[KEYWORD] = _orders(hooks, client, call, cls)
            future = found(*args, **kwargs)
            if call is not None and call.submission.large_values():
                with surviving("keeping an actor's values on its cluster"):
                    call.submission.keep_until(future.done)
            return future

        return call_method


def _orders(hooks: Hooks, client: Any, call: Call, cls: type) -> object:
    """Unpickles to the call's ticket, once the class has brought the globals that it reads."""
    call.announced = True  # the guard saw the class when the actor was made
    prepare(hooks, client, call, {"task": cls})
    with call.submission:
        data = sys.modules["distributed.protocol.pickle"].dumps(cls)
    ticket = call.moment and dask_tasks.ticket_for_actor(call.moment, client, is_local=is_on_this_machine(client))
    return OnLoad(operator.getitem, (OnLoad(pickle.loads, data), ticket), 1)
