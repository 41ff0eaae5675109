"""Receives what workers tell the kernel (see messages.py), and calls each function for the cell that made the call.

The mailbox is a temporary folder that only the user can open. The kernel reads it on a thread, and also before a pool
hands over any result, so that a task's output comes first. The same thread keeps status lines moving.

    messages/               a file for each task that has said something (messages.py)
    PID.position            the task and item that a worker is running (chunks.py)
    KEY.stop                exists once a map has been stopped (progress.py)
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import shutil
import threading
from collections.abc import Callable
from typing import Any

from nbsafe.definitions import store
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.files import spool
from nbsafe.tasks import calling_cell
from nbsafe.tasks.messages import LENGTH, SUBFOLDER, writer_of

_INTERVAL = 0.1  # seconds

# Held by any thread of nbsafe's that writes to the notebook. A fork waits for it: in the middle of a write, the child
# would inherit the lock of ipykernel's stream, and hang at its first print. The three hooks are written in C, so the
# stop button cannot land inside one and leave the lock held.
OUTPUT_LOCK: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=functools.partial(OUTPUT_LOCK.acquire, timeout=10),
        after_in_parent=OUTPUT_LOCK.release,
        after_in_child=OUTPUT_LOCK._at_fork_reinit,
    )


class Mailbox:
    """One folder, and the thread that reads it."""

    def __init__(self) -> None:
        self.folder = spool.new_folder()
        self.messages = os.path.join(self.folder, SUBFOLDER)
        os.mkdir(self.messages)
        self._is_reading = False
        self._offsets: dict[str, int] = {}  # by file: how far it has been read
        self._closed = threading.Event()
        threading.Thread(target=self._listen, name="nbsafe-mailbox", daemon=True).start()

    def catch_up(self) -> None:
        """Deliver the messages that are waiting. Any thread may call this. With no file to read it takes no lock."""
        if self._files():
            with OUTPUT_LOCK, surviving("reading what workers have said"):
                if self._is_reading:  # a log handler, say, has made a parallel call
                    return
                try:
                    self._is_reading = True
                    for name in self._files():
                        self._read(name)
                except FileNotFoundError:  # the kernel is ending
                    pass
                finally:
                    self._is_reading = False

    def close(self) -> None:
        """Deliver what is left, and end the thread. Workers then print as they do without nbsafe."""
        self.catch_up()
        self._closed.set()
        shutil.rmtree(self.messages, ignore_errors=True)

    def _listen(self) -> None:
        while not self._closed.wait(_INTERVAL):
            self.catch_up()
            with OUTPUT_LOCK, surviving("showing progress"):
                for action in (*_State.here().on_tick, calling_cell.redraw_all):
                    action()

    def _files(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(os.listdir(self.messages))
        return []

    def _read(self, name: str) -> None:
        """Deliver the new messages in one file, and delete it if there will be no more."""
        path, offset, has_ended = os.path.join(self.messages, name), self._offsets.get(name, 0), False
        is_abandoned = name in self._offsets and not store.is_running(writer_of(name))  # its worker was killed
        self._offsets[name] = offset
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # no further, or a busy task would keep the others waiting
            file.seek(offset)
            while offset + LENGTH.size <= size and not has_ended:
                (length,) = LENGTH.unpack(file.read(LENGTH.size))
                offset, has_ended = offset + LENGTH.size + length, length == 0
                if length and offset <= size:  # else the rest is being written
                    self._offsets[name] = offset
                    deliver(file.read(length))
        if has_ended or is_abandoned:
            with contextlib.suppress(OSError):  # Windows, until the worker has closed it
                os.unlink(path)
                self._offsets.pop(name, None)


class _State(ProcessState):
    def __init__(self) -> None:
        self.mailbox: Mailbox | None = None
        self.on_tick: list[Callable[[], object]] = []


def folder() -> str:
    """Give the mailbox's folder, opening one if need be. Empty if there is no room for it.

    Systems clear out old temporary files, and a kernel may run for weeks. So a mailbox that has gone is replaced.
    """
    state = _State.here()
    old = state.mailbox
    if old is None or not os.path.isdir(old.messages):
        with OUTPUT_LOCK, contextlib.suppress(OSError):
            if state.mailbox is old:  # else another thread has just done it
                close()
                state.mailbox = Mailbox()
    return open_folder()


def open_folder() -> str:
    """The same, but empty if no task has needed a mailbox yet."""
    mailbox = _State.here().mailbox
    return mailbox.folder if mailbox else ""


def on_tick() -> list[Callable[[], object]]:
    """Give the list of functions that the mailbox's thread calls ten times a second."""
    return _State.here().on_tick


def catch_up() -> None:
    """Return once all that workers had written by now has been delivered."""
    if (mailbox := _State.here().mailbox) is not None:
        mailbox.catch_up()


def close() -> None:
    """Close the mailbox, if there is one. The next call of `folder` opens another."""
    state = _State.here()
    if state.mailbox is not None:
        state.mailbox.close()
        state.mailbox = None


def deliver(message: bytes) -> None:
    """Call the function that one message names, under the cell that made the call. Dask's messages come here too."""
    with OUTPUT_LOCK, surviving("showing what a worker said"):
        number, function, args = pickle.loads(message)
        calling_cell.numbered(number).run(function, *args)
