"""The adapters for what the user sends down a `Queue` or a connection. They run in the kernel.

The pickler alone is enough for most such messages; see snapshot/pickling/messages.py. These are the two exceptions.
"""

from __future__ import annotations

import contextlib
from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.multiprocessing.unloadable import hook_pipe
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current


def hook_queue(hooks: Hooks, module: Any) -> None:
    """A queue pickles later, on its own thread. So a message with portable code is pickled now, with present values."""
    kinds = (module.Queue, module.JoinableQueue)  # not their subclasses, which belong to executors

    def put(proceed: Proceed, queue: Any, /, obj: object, *rest: Any, **named: Any) -> Any:
        if type(queue) in kinds and calls.holds_portable_code(obj):
            # If this fails, the queue will too, and report that in its own way.
            with contextlib.suppress(Exception), current.pickling(never_blocks=True):
                obj = OnLoad(module._ForkingPickler.loads, bytes(module._ForkingPickler.dumps(obj)))
        return proceed(queue, obj, *rest, **named)

    for kind in kinds:
        hooks.around(kind, "put")(put)


def hook_connections(hooks: Hooks, module: Any) -> None:
    """A reader on another machine cannot open the kernel's temporary files, so its messages must hold everything."""
    hook_pipe(hooks, module)

    def send(proceed: Proceed, connection: Any, /, obj: object) -> Any:
        with current.pickling(is_on_network=hasattr(connection, "nbsafe_is_on_network")):
            return proceed(connection, obj)

    def noted(connection: Any, address: object) -> Any:
        if isinstance(address, tuple):  # a host and a port, where a local address is a path
            connection.nbsafe_is_on_network = True
            hooks.need(type(connection), "send", send)
        return connection

    hooks.around(module, "SocketClient")(lambda proceed, address: noted(proceed(address), address))
    hooks.around(module.SocketListener, "accept")(lambda proceed, self: noted(proceed(self), self._address))
