"""Lets a running task have the kernel call a function: `task.tell(function, *args)`. This is the worker's side.

A pool has no channel for that, so each task that has something to say appends to a file of its own in the kernel's
mailbox. It never waits for the kernel, and what it said before a crash still arrives. `mailbox.py` reads the files.
Dask's adapter has a subclass that uses the cluster's connections instead.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import struct
import time
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import BinaryIO

from nbsafe.snapshot.task import Surrounding, Task

SUBFOLDER = "messages"
LENGTH = struct.Struct("<Q")  # each message follows its length, and a length of 0 ends the file
_LARGEST_FILE = 1 << 20  # bytes, after which a task begins another, so that the kernel can delete this one
_serial_numbers = itertools.count()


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
        yield
        file.close()


class _MessageFile:
    """One task's file. It is made at the first message, which most tasks never send."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = RLock()  # a task may print from several threads
        self._file: BinaryIO | None = None

    def send(self, message: bytes) -> bool:
        """Append a message. False if that fails or the task has ended, and from then on."""
        with self._lock:
            if not self._folder:
                return False
            try:
                self._file = self._file or open(self._new_path(), "xb", buffering=0)  # noqa: SIM115
                data = LENGTH.pack(len(message)) + message
                if self._file.write(data) != len(data):
                    raise OSError("the disk is full")
                if self._file.tell() > _LARGEST_FILE:
                    self._end_file()
            except OSError:  # nbsafe has been unloaded, or the disk is full
                self.close()
                return False
            return True

    def close(self) -> None:
        with self._lock:
            self._folder = ""
            self._end_file()

    def _new_path(self) -> str:
        """Give a name that sorts by age. The serial number is for clocks that tick slowly, as Windows' does."""
        name = f"{time.monotonic_ns():016x}-{next(_serial_numbers):08x}-{os.getpid()}"
        return os.path.join(self._folder, SUBFOLDER, name)

    def _end_file(self) -> None:
        """Write the mark after which the kernel deletes the file, and close it. A later message begins another."""
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError), file:
                file.write(LENGTH.pack(0))


def writer_of(name: str) -> int:
    """Give the process id in a file's name."""
    return int(name.rpartition("-")[2])
