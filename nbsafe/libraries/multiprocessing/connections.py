"""Notes which of multiprocessing's connections lead over the network. This runs in the kernel.

A message with portable code may name a temporary file. A reader on another machine cannot open that, so on such a
connection the message must hold everything.
"""

from __future__ import annotations

import weakref
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot import current


class _Connections(ProcessState):
    def __init__(self) -> None:
        self.on_network: weakref.WeakSet[Any] = weakref.WeakSet()


def hook_connections(hooks: Hooks, module: Any) -> None:
    on_network: weakref.WeakSet[Any] = _Connections.here().on_network

    def noted(connection: Any, address: object) -> Any:
        if isinstance(address, tuple):  # a host and a port, where a local address is a path
            on_network.add(connection)
        return connection

    @hooks.around(module, "SocketClient")
    def connect(proceed: Proceed, address: object) -> Any:
        return noted(proceed(address), address)

    @hooks.around(module.SocketListener, "accept")
    def accept(proceed: Proceed, listener: Any) -> Any:
        return noted(proceed(listener), listener._address)

    @hooks.around(module._ConnectionBase, "send")
    def send(proceed: Proceed, connection: Any, /, obj: object) -> Any:
        if connection not in on_network:
            return proceed(connection, obj)
        with current.pickling(is_on_network=True):
            return proceed(connection, obj)
