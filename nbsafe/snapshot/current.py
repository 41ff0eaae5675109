"""Says what the pickle that is being written is for. Any process that pickles portable code uses it.

pickle tells a reducer nothing about the pickle that it is part of. Yet a tag must choose what to bring along:

    for a call's task          the snapshot that the call took
    for a message              a snapshot of the present values
    inside one of our values   only a link to the definition
    for anything else          only names, since the pickle may be a file

So whoever starts a pickle says so here, in the one context variable that tags read.
"""

from __future__ import annotations

import sys
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafe.hooks.state import ProcessState


class Purpose(NamedTuple):
    """What is known about the pickle that is being written. With every field at its default, it may be a file."""

    call: Any = None  # the `Call` whose task is being pickled
    message: tuple[object, ...] | None = None  # a library is pickling for a related process: its function's arguments
    notes: Any = None  # nbsafe is pickling a value of the notebook's: what that turns out to depend on
    is_for_cluster: bool = False  # the message is Dask's, and its reader may be on another machine
    is_on_network: bool = False  # the same, for a connection that the user made
    never_blocks: bool = False  # the message waits on a thread for room in its pipe, so it need not be small


_UNKNOWN = Purpose()


class _Variable(ProcessState):
    """Holds the context variable. A forked child has a new one: it may have been forked in the middle of a call."""

    def __init__(self) -> None:
        self.purpose: ContextVar[Purpose] = ContextVar("nbsafe_purpose", default=_UNKNOWN)


_variable = _Variable.here()


def purpose() -> Purpose:
    """Give the purpose of the pickle that this thread, or this asyncio task, is writing."""
    return _variable.purpose.get()


class pickling:
    """Within this block, pickles have this purpose too, as in `with current.pickling(call=call):`."""

    purpose: Purpose | None = None  # once the block has been entered

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self.purpose = purpose()._replace(**self._fields)
        self._token = _variable.purpose.set(self.purpose)

    def __exit__(self, *error: object) -> None:
        self._token.var.reset(self._token)


def is_announced() -> bool:
    """Whether the pickle is known to be for workers, and so may hold values."""
    now = purpose()
    return now.message is not None or now.notes is not None or now.call is not None


def is_starting_a_process() -> bool:
    """Whether multiprocessing is pickling for a new process, which is the only time that it sends locks and queues."""
    contexts = (sys.modules.get(f"{package}.context") for package in ("multiprocessing", "multiprocess"))
    return any(context is not None and context.get_spawning_popen() is not None for context in contexts)


def is_for_own_workers(message: tuple[object, ...]) -> bool:
    """In a worker: whether a message is a task for a pool that it has started, rather than a result.

    Workers have no adapters to say so. The signs are a `_CallItem`, in which an executor sends a task; the thread that
    runs `Pool._handle_tasks`; and a process that is being started.
    """
    feeder = getattr(threading.current_thread(), "_target", None)
    is_task = any(type(each).__name__ == "_CallItem" for each in message)
    return is_task or getattr(feeder, "__qualname__", "") == "Pool._handle_tasks" or is_starting_a_process()
