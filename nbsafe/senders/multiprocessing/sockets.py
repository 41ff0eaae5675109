"""Connections over the network, as to a remote `Manager`, whose readers cannot open our temporary files."""

from __future__ import annotations

import weakref
from typing import Any

from nbsafe.runtime.state import ProcessState
from nbsafe.senders.hooks import Hooks, Proceed
from nbsafe.wire import current


class _Sockets(ProcessState):
    def __init__(self) -> None:
        self.connections: weakref.WeakSet[Any] = weakref.WeakSet()


def hook_sockets(hooks: Hooks, module: Any) -> None:
    def noted(connection: Any, address: object) -> Any:
        if isinstance(address, tuple):  # a host and a port, where a local address is a path
            _Sockets.here().connections.add(connection)
        return connection

    @hooks.around(module, "SocketClient")
    def connect(proceed: Proceed, address: object) -> Any:
        return noted(proceed(address), address)

    @hooks.around(module.SocketListener, "accept")
    def accept(proceed: Proceed, listener: Any) -> Any:
        return noted(proceed(listener), listener._address)

    @hooks.around(module._ConnectionBase, "send", unless=lambda given: given[0] not in _Sockets.here().connections)
    def send(proceed: Proceed, *args: Any, **named: Any) -> Any:
        thread = current.state.thread
        thread.is_on_network = True
        try:
            return proceed(*args, **named)
        finally:
            thread.is_on_network = False
