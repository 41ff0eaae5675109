"""The private folder through which workers on this machine talk back.

A task that has something to say appends to a file of its own, and sets the bell. So it never waits for the kernel, and
what it said before a crash still arrives. The kernel reads on a thread, and also before it hands over any result.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any

from nbsafe.definitions import store
from nbsafe.hooks.faults import surviving
from nbsafe.snapshot.files import spool
from nbsafe.tasks.protocol import BELL, LENGTH, writer_of

_INTERVAL = 0.1  # seconds


class Mailbox:
    def __init__(self, deliver: Callable[[bytes, object], None], lock: Any) -> None:
        self.folder = spool.new_folder()
        self._deliver, self._lock = deliver, lock
        with open(os.path.join(self.folder, BELL), "w+b", buffering=0) as file:
            file.write(b"\0")
            self._bell: Any = mmap.mmap(file.fileno(), 1)
        self._bell_status = os.stat(file.name)
        self._is_reading = False
        self._offsets: dict[str, int] = {}  # by file
        self._closed = threading.Event()
        threading.Thread(target=self._listen, name="nbsafe-mailbox", daemon=True).start()

    def is_intact(self) -> bool:
        """Systems clear out old temporary files, and a kernel may run for weeks."""
        try:
            return os.path.samestat(self._bell_status, os.stat(os.path.join(self.folder, BELL)))
        except OSError:
            return False

    def catch_up(self) -> None:
        """Returns once all that workers had written by now has been delivered."""
        if self._bell[0] or self._is_reading:
            with self._lock, surviving("reading what workers have said"):
                if self._bell[0] and not self._is_reading:
                    self._read_all()

    def close(self) -> None:
        self.catch_up()
        self._closed.set()
        self._bell = bytearray(1)  # Windows cannot delete a file that is mapped
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, BELL))  # workers then print as they do without nbsafe

    def _listen(self) -> None:
        while not self._closed.wait(_INTERVAL):
            self.catch_up()

    def _read_all(self) -> None:
        self._is_reading = True
        try:
            self._bell[0] = 0
            with contextlib.suppress(FileNotFoundError):  # the kernel is ending
                for name in sorted(os.listdir(self.folder)):
                    if name != BELL:
                        self._read(name)
        finally:
            self._is_reading = False

    def _read(self, name: str) -> None:
        path, at, has_ended = os.path.join(self.folder, name), self._offsets.get(name, 0), False
        is_abandoned = name in self._offsets and not store.is_running(writer_of(name))  # its worker was killed
        self._offsets[name] = at
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # no further, or a busy task would keep the others waiting
            file.seek(at)
            while at + LENGTH.size <= size and not has_ended:
                (length,) = LENGTH.unpack(file.read(LENGTH.size))
                at, has_ended = at + LENGTH.size + length, length == 0
                if length and at <= size:  # else the rest is being written
                    self._offsets[name] = at
                    self._deliver(file.read(length), name)
        if has_ended or is_abandoned:
            with contextlib.suppress(OSError):  # Windows, until the worker has closed it
                os.unlink(path)
                self._offsets.pop(name, None)
