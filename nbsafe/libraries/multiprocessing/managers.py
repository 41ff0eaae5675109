"""The adapter for a manager that serves a portable class. It runs in the kernel.

The manager's server process gets the class once, as it starts, and proxies then send only arguments. So before each use
of a proxy, the server is sent the class again if anything that it reads has changed.
"""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any

from nbsafe.definitions.registry import Definition, any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.snapshot.records import MESSAGE
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import origin_for
from nbsafe.snapshot.sending.search import search


class _Servers(ProcessState):
    def __init__(self) -> None:
        # By manager: the portable definitions that it serves, and the snapshots of them that it was last sent.
        self.served: weakref.WeakKeyDictionary[Any, tuple[list[Definition], list[object]]] = weakref.WeakKeyDictionary()


def update_servers(address: object = None) -> None:
    """Bring one server up to date, or else all. Call this before a parallel call, since its tasks may use any proxy."""
    for manager, (served, sent) in list(_Servers.here().served.items()):
        if served and address in (None, manager._address):
            with surviving("bringing a manager's server up to date", STALE_VALUES):
                _update(manager, served, sent)


def _update(manager: Any, served: list[Definition], sent: list[object]) -> None:
    """Send the served classes if need be. A snapshot stays the same object until something in it changes."""
    module = sys.modules[type(manager._state).__module__]
    if manager._state.value == module.State.STARTED:
        present = [snapshots.take(origin_for(each.owner), MESSAGE, (each,)) for each in served]
        if present != sent:
            # The request does nothing, and the server ignores its first field. But loading that brings its values.
            with suppress(OSError, EOFError), manager._Client(manager._address, authkey=manager._authkey) as server:
                module.dispatch(server, [each.obj for each in served], "dummy")
            sent[:] = present


def hook_managers(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.BaseManager, "_create")
    def create(proceed: Proceed, manager: Any, /, *args: Any, **named: Any) -> Any:
        """Note what a manager serves as it makes its first object. One that has only connected has no `_process`."""
        served = _Servers.here().served
        if manager not in served and hasattr(manager, "_process") and any_portable():
            served[manager] = search([maker for maker, *_ in manager._registry.values()]).definitions, []
        update_servers(manager._address)
        return proceed(manager, *args, **named)

    @hooks.around(module.BaseProxy, "_callmethod")
    def call_method(proceed: Proceed, proxy: Any, /, *args: Any, **named: Any) -> Any:
        update_servers(proxy._token.address)
        return proceed(proxy, *args, **named)
