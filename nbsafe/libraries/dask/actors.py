"""The adapter for Dask's actors, in the kernel.

A call of an actor's method goes straight to its worker, and not in a graph. So it takes its values and its ticket
itself, as one more keyword, which running.py takes out again.
"""

from __future__ import annotations

import functools
import operator
import pickle
import sys
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics import notices
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.dask.client import has_remote_workers, prepare, route_to
from nbsafe.libraries.dask.running import KEYWORD, Ticket, method_runner_name
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.task import Surrounding
from nbsafe.tasks.failures import Failures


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
            call = Call(route_to(client, "Actor"))
            if hooks.active and method_runner_name(sys.modules["distributed.worker"]):
                with surviving("sending the kernel's values to an actor", STALE_VALUES):
                    kwargs[KEYWORD] = _ticket(hooks, client, call, cls)
            future = found(*args, **kwargs)
            call.keep_files_until(future.done)
            return future

        return call_method


def _ticket(hooks: Hooks, client: Any, call: Call, cls: type) -> object:
    """Give what unpickles to the call's ticket, once the class has brought the globals that it reads."""
    prepare(hooks, client, call, {"task": cls}, is_checked=False)  # the guard saw the class when the actor was made
    with call:
        data = sys.modules["distributed.protocol.pickle"].dumps(cls)
    if names := _globals_changed_by(cls, call):
        notices.actor_changes_globals(cls.__name__, names)
    # An actor's state is meant to last, so the surrounding that undoes a task's writes is replaced by an empty one.
    surroundings = [each for each in call.surround(Surrounding()) if not isinstance(each, Failures)]
    return OnLoad(operator.getitem, (OnLoad(pickle.loads, data), Ticket(pickle.dumps(surroundings))), 1)


def _globals_changed_by(cls: type, call: Call) -> list[str]:
    """Name the globals that an actor's methods write to.

    Unmarked, its class has a copy of them to itself. A portable class exists once in a worker, so other tasks see those
    writes, and undo them with their own.
    """
    sent = {key for origin in call.snapshots for key in call.nodes_of(origin)}  # what a set-up cell made is not
    methods = [each for base in cls.__mro__ for each in vars(base).values() if is_notebook_function(each)]
    return sorted({name for each in methods for name in changes(each.__code__).changed if GLOBAL + name in sent})
