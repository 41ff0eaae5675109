"""The adapters for what the user sends down a `Queue` or a connection. They run in the kernel.

The pickler alone is enough for most such messages; see snapshot/pickling/messages.py. These are the two exceptions.
"""

from __future__ import annotations

import weakref
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.sending.search import search


def hook_queue(hooks: Hooks, module: Any) -> None:
    """A queue pickles later, on its own thread. So a message with portable code is pickled now, with present values."""
    kinds = (module.Queue, module.JoinableQueue)  # not their subclasses, which belong to executors

    def put(proceed: Proceed, queue: Any, /, obj: object, *rest: Any, **named: Any) -> Any:
        if registry.any_portable() and type(obj) not in ATOMS and type(queue) in kinds and _holds_portable_code(obj):
            obj = _pickled_now(module._ForkingPickler, obj)
        return proceed(queue, obj, *rest, **named)

    for kind in kinds:
        hooks.around(kind, "put", risk=STALE_VALUES)(put)


def _holds_portable_code(obj: object) -> bool:
    return registry.is_portable(type(obj)) or search([obj]).is_portable


def _pickled_now(pickler: Any, obj: object) -> object:
    try:
        with current.pickling(never_blocks=True):
            return OnLoad(pickler.loads, bytes(pickler.dumps(obj)))
    except Exception:  # the queue will fail too, and report that in its own way
        return obj


class _Connections(ProcessState):
    def __init__(self) -> None:
        self.on_network: weakref.WeakSet[Any] = weakref.WeakSet()


def hook_connections(hooks: Hooks, module: Any) -> None:
    """A reader on another machine cannot open the kernel's temporary files, so its messages must hold everything."""
    on_network = _Connections.here().on_network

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
