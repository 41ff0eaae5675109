"""The compile cache on disk: one checked file for each key, and a lock while one process compiles it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import xxhash

from nbsafe.compiled import settings
from nbsafe.storage import store

PATIENCE = 120.0  # seconds to wait for a process that is alive, but may be stopped or stuck
_ABANDONED = 24 * 3600  # seconds after which a lock or a half-written file is litter

_held: list[Entry] = []  # guarded by numba's compiler lock
_unchecked_bytes = float("inf")  # written since this process last measured the cache


class Entry:
    def __init__(self, key: str) -> None:
        self.path = store.private_folder(store.COMPILED) / f"{key}.code"
        self._lock: Any = None

    def read(self) -> bytes | None:
        """None if there is no sound entry. Empty if the function turned out to be one that cannot be cached."""
        try:
            store.require_private(self.path)
            data = self.path.read_bytes()
        except OSError:
            return None
        if self._checksum(data[16:]) != data[:16]:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # the entries that have gone unused for longest are the first to go
        return data[16:]

    def write(self, content: bytes) -> None:
        global _unchecked_bytes
        limit = settings.limit_bytes()
        content = content if len(content) < limit else b""
        store.write_atomically(self.path, self._checksum(content) + content)
        _unchecked_bytes += len(content)
        if _unchecked_bytes > limit / 100:
            _unchecked_bytes = 0
            prune(self.path.parent, limit)

    def _checksum(self, content: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self.path.name.encode() + content)

    def claim(self) -> None:
        """Takes the right to compile this entry, or else waits until the process that has it is done.

        A process that holds one lock never waits for another, so two that need each other's functions cannot deadlock.
        Nor does one that has waited keep the lock: if the compilation failed, all the others would fail in single file.
        """
        from filelock import FileLock, Timeout

        lock = FileLock(self.path.with_suffix(".lock"), mode=0o600)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if not _held:
                with contextlib.suppress(Timeout):
                    lock.acquire(timeout=PATIENCE, poll_interval=0.02)
                    self._unlock(lock)
        else:
            self._lock = lock
            _held.append(self)

    def release(self) -> None:
        if self._lock is not None:
            lock, self._lock = self._lock, None
            _held.remove(self)
            self._unlock(lock)

    def _unlock(self, lock: Any) -> None:
        with contextlib.suppress(OSError):
            lock.release()
            os.unlink(lock.lock_file)  # at worst, a race here has two processes compile the same thing


def prune(folder: Path, limit: int) -> None:
    entries = []
    for found in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be pruning too
            status = found.stat()
            if found.name.endswith(".code"):
                entries.append((status.st_mtime_ns, status.st_size, found.path))
            elif status.st_mtime < time.time() - _ABANDONED:
                os.unlink(found.path)
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
