"""Connections whose reader is on another machine, and pipes that nobody may be reading yet."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot import current

# A portable object's message is up to this many times as long as its name. Pipes get that much more room, so that a
# send which would not block unmarked does not block.
_WIDENING = 16


class _Connections(ProcessState):
    def __init__(self) -> None:
        self.on_network: weakref.WeakSet[Any] = weakref.WeakSet()  # their readers cannot open our temporary files
        self.widened: weakref.WeakSet[Any] = weakref.WeakSet()


def hook_connections(hooks: Hooks, module: Any) -> None:
    def noted(connection: Any, address: object) -> Any:
        if isinstance(address, tuple):  # a host and a port, where a local address is a path
            _Connections.here().on_network.add(connection)
        return connection

    @hooks.around(module, "SocketClient")
    def connect(proceed: Proceed, address: object) -> Any:
        return noted(proceed(address), address)

    @hooks.around(module.SocketListener, "accept")
    def accept(proceed: Proceed, listener: Any) -> Any:
        return noted(proceed(listener), listener._address)

    def is_ordinary(given: tuple[Any, ...]) -> bool:
        return not current.state.thread.is_filling_a_pipe and given[0] not in _Connections.here().on_network

    @hooks.around(module._ConnectionBase, "send", unless=is_ordinary)
    def send(proceed: Proceed, connection: Any, *args: Any, **named: Any) -> Any:
        thread = current.state.thread
        thread.is_on_network = connection in _Connections.here().on_network
        try:
            _widen(connection)
            return proceed(connection, *args, **named)
        finally:
            thread.is_on_network = False

    if sys.platform == "win32":  # there, a pipe's room is fixed when it is made, and costs nothing until it is used
        hooks.patches.set_attribute(module, "BUFSIZE", module.BUFSIZE * _WIDENING)


def hook_simple_queues(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.SimpleQueue, "put", unless=lambda given: not current.state.thread.is_filling_a_pipe)
    def put(proceed: Proceed, queue: Any, *args: Any, **named: Any) -> Any:
        _widen(queue._writer)
        return proceed(queue, *args, **named)


def _widen(connection: Any) -> None:
    """Only after a portable message, since Linux limits the room in all of a user's pipes together."""
    thread, state = current.state.thread, _Connections.here()
    is_needed, thread.is_filling_a_pipe = thread.is_filling_a_pipe, False
    if not is_needed or connection in state.widened or connection in state.on_network:
        return
    state.widened.add(connection)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # it is closed, as sending will say, or the system allows no more
            _widen_descriptor(connection.fileno())


if sys.platform != "win32":

    def _widen_descriptor(descriptor: int) -> None:
        import fcntl
        import os
        import socket
        import stat

        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            end = socket.socket(fileno=descriptor)
            try:
                room = end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room * _WIDENING)
            finally:
                end.setblocking(True)  # a default timeout would have changed that
                end.detach()
        elif sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) * _WIDENING)
