"""Dask's actors. A call of a method goes straight to the worker, and not in a graph, so it takes its orders itself."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.runtime.faults import surviving
from nbsafe.senders.calls import STALE_SETTINGS
from nbsafe.senders.dask.client import has_remote_workers, is_on_this_machine
from nbsafe.senders.hooks import Hooks, Proceed
from nbsafe.tasks.kernel import dask as dask_tasks
from nbsafe.tasks.kernel.dispatch import Dispatcher


def hook_actor(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.Actor, "__getattr__")
    def get_attribute(proceed: Proceed, actor: Any, name: str) -> Any:
        found = proceed(actor, name)
        client, cls = actor._client, actor._cls
        is_method = type(found) is FunctionType and callable(getattr(cls, name, None))
        if not (is_method and registry.is_portable(cls) and client is not None and has_remote_workers(client)):
            return found

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            with surviving("sending the kernel's settings", STALE_SETTINGS):
                if hooks.active and (moment := Dispatcher.here().now()) is not None:
                    kwargs.update(dask_tasks.keywords_for_actor(moment, client, is_local=is_on_this_machine(client)))
            return found(*args, **kwargs)

        return call
