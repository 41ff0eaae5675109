"""Lets a running task have the kernel call a function: `task.tell(function, *args)`. This is the worker's side.

A pool has no channel for that, so each task that has something to say appends to a file of its own in the kernel's
mailbox folder, and then sets the bell. It never waits for the kernel, and what it said before a crash still arrives.
`mailbox.py` reads the files. Dask's adapter has a subclass that uses the cluster's connections instead.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
import time
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task

BELL = "bell"  # a file of one byte, so that the kernel need not list the folder to know that there is nothing new
SUFFIX = ".messages"
LENGTH = struct.Struct("<Q")  # each message follows its length, and a length of 0 ends the file
_LARGEST_FILE = 1 << 20  # bytes, after which a task begins another, so that the kernel can delete this one


class Messages(Surrounding):
    """Gives each task its `tell`."""

    def __init__(self, address: str, calling_cell: int) -> None:
        self.address = address  # the mailbox's folder; empty if there was no room for one
        self._calling_cell = calling_cell

    def pack(self, function: Callable[..., object], *args: object) -> bytes:
        """Make the message that `mailbox.deliver` reads. The function goes by name, so it must be importable."""
        return pickle.dumps((self._calling_cell, function, args))

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        file = _MessageFile(self.address)
        task.tell = lambda *message: file.send(self.pack(*message))  # type: ignore[method-assign]
        try:
            yield
        finally:
            file.close()


class _FileNames(ProcessState):
    """Names a worker's message files. They sort by age, and keep one worker's order even if its clock is set back."""

    def __init__(self) -> None:
        self._time = 0

    def new(self) -> str:
        self._time = max(self._time + 1, time.time_ns())
        return f"{self._time:016x}-{os.getpid()}{SUFFIX}"


def writer_of(name: str) -> int:
    """Give the process id in a file's name."""
    return int(name.removesuffix(SUFFIX).partition("-")[2])


class _MessageFile:
    """One task's file. It is made at the first message, which most tasks never send."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = RLock()  # a task may print from several threads
        self._files: list[Any] = []  # the bell, and the task's own

    def send(self, message: bytes) -> bool:
        """Append a message, and ring the bell. False if that fails or the task has ended, and from then on."""
        with self._lock:
            if not self._folder:
                return False
            try:
                if not self._files:
                    self._open(BELL, "r+b")
                    self._open(_FileNames.here().new(), "xb")
                self._append(message)
                if self._files[1].tell() > _LARGEST_FILE:
                    self._end_file()
            except OSError:  # nbsafe has been unloaded, or the disk is full
                self.close()
                return False
            return True

    def close(self) -> None:
        with self._lock:
            self._folder = ""
            if self._files:
                self._end_file()

    def _open(self, name: str, mode: str) -> None:
        self._files.append(open(os.path.join(self._folder, name), mode, buffering=0))  # noqa: SIM115

    def _append(self, message: bytes) -> None:
        bell, file = self._files
        data = LENGTH.pack(len(message)) + message
        if file.write(data) != len(data):
            raise OSError("the disk is full")
        bell.seek(0)
        bell.write(b"\1")

    def _end_file(self) -> None:
        """Write the mark after which the kernel deletes the file, and close it. A later message begins another."""
        with contextlib.suppress(OSError, ValueError):
            self._append(b"")
        while self._files:
            self._files.pop().close()
