"""The adapter for a manager that serves a portable class. It runs in the kernel.

The manager's server process gets the class once, as it starts, and proxies then send only arguments. So before each use
of a proxy, the server is sent the class again if anything that it reads has changed.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from nbsafe.definitions.registry import Definition, any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.snapshot.records import MESSAGE
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import origin_for
from nbsafe.snapshot.sending.search import search

_UPDATING = surviving("bringing a manager's server up to date", STALE_VALUES)


class _Server:
    """One manager's server process, and the snapshots that it was last sent."""

    def __init__(self, module: Any, manager: Any, served: list[Definition]) -> None:
        self._module, self._served = module, served
        self._connect, self._address, self._key = manager._Client, manager._address, manager._authkey
        self._state = manager._state  # a proxy keeps its manager alive, so this must not
        self._sent: list[object] = []

    @property
    def is_running(self) -> bool:
        return bool(self._state.value == self._module.State.STARTED)

    def update(self) -> None:
        """Send the served classes if need be. A snapshot stays the same object until something in it changes."""
        present: list[object] = [snapshots.take(origin_for(each.owner), MESSAGE, (each,)) for each in self._served]
        if present != self._sent:
            # The request does nothing, and the server ignores its first field. But loading that brings its values.
            with contextlib.suppress(OSError, EOFError), self._connect(self._address, authkey=self._key) as connection:
                self._module.dispatch(connection, [each.obj for each in self._served], "dummy")
            self._sent = present


class _Servers(ProcessState):
    def __init__(self) -> None:
        self.by_address: weakref.WeakValueDictionary[Any, _Server] = weakref.WeakValueDictionary()
        self.by_manager: weakref.WeakKeyDictionary[Any, _Server] = weakref.WeakKeyDictionary()


def update_servers() -> None:
    """Bring every server up to date. Call this before a parallel call, since its tasks may use any proxy."""
    if servers := _Servers.here().by_address:
        with _UPDATING:
            for server in list(servers.values()):
                if server.is_running:
                    server.update()


def hook_managers(hooks: Hooks, module: Any) -> None:
    def update(address: object) -> None:
        if (server := _Servers.here().by_address.get(address)) and server.is_running:
            server.update()

    @hooks.around(module.BaseManager, "start", risk=STALE_VALUES)
    def start(proceed: Proceed, manager: Any, /, *args: Any, **named: Any) -> Any:
        result = proceed(manager, *args, **named)
        makers = [entry[0] for entry in manager._registry.values()]
        if any_portable() and (served := search(makers).definitions):
            servers = _Servers.here()
            servers.by_address[manager._address] = servers.by_manager[manager] = _Server(module, manager, served)
        return result

    @hooks.around(module.BaseManager, "_create", risk=STALE_VALUES)
    def create(proceed: Proceed, manager: Any, /, *args: Any, **named: Any) -> Any:
        update(manager._address)
        return proceed(manager, *args, **named)

    @hooks.around(module.BaseProxy, "_callmethod", risk=STALE_VALUES)
    def call_method(proceed: Proceed, proxy: Any, /, *args: Any, **named: Any) -> Any:
        update(proxy._token.address)
        return proceed(proxy, *args, **named)
