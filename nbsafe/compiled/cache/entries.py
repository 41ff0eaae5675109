"""The compile cache on disk: one checked file for each key, and a lock while one process compiles it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import xxhash

from nbsafe.compiled import settings
from nbsafe.definitions import store
from nbsafe.hooks.locks import FileLock
from nbsafe.hooks.state import ProcessState

PATIENCE = 120.0  # seconds to wait for a process that is alive, but may be stopped or stuck
_FORMAT = b"2:"  # in the checksum, so that an entry of another format counts as damaged
_ABANDONED = 24 * 3600  # seconds after which any file but a function's is litter, such as a lock or a half-written one


class _Writing(ProcessState):
    """Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.claims: set[Entry] = set()
        self.unchecked_bytes = float("inf")  # written since this process last measured the cache


class Entry:
    def __init__(self, key: str, suffix: str = ".code") -> None:
        self.key = key
        self.path = store.private_folder(store.COMPILED) / f"{key}{suffix}"
        self._lock = FileLock(self.path.with_suffix(".lock"))

    def read(self) -> memoryview | None:
        """None if there is no sound entry. Empty if the function turned out to be one that cannot be cached."""
        try:
            store.require_private(self.path)
            data = memoryview(self.path.read_bytes())
        except OSError:
            return None
        if self._checksum(data[16:]) != data[:16]:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # the entries that have gone unused for longest are the first to go
        return data[16:]

    def write(self, content: bytes) -> None:
        writing, limit = _Writing.here(), settings.limit_bytes()
        content = content if len(content) < limit else b""
        store.write_atomically(self.path, self._checksum(content) + content)
        writing.unchecked_bytes += len(content)
        if writing.unchecked_bytes > limit / 100:
            writing.unchecked_bytes = 0
            prune(self.path.parent, limit)

    def _checksum(self, content: bytes | memoryview) -> bytes:
        hashed = xxhash.xxh3_128(_FORMAT + self.path.name.encode())
        hashed.update(content)
        return hashed.digest()

    def claim(self) -> None:
        """Takes the right to compile this entry, or else waits until the process that has it is done.

        A process that holds one lock never waits for another, so two that need each other's functions cannot deadlock.
        Nor does one that has waited keep the lock: if the compilation failed, all the others would fail in single file.
        """
        claims = _Writing.here().claims
        if self._lock.acquire():
            claims.add(self)
        elif not claims and self._lock.acquire(PATIENCE):
            self._unlock()

    def release(self) -> None:
        if self in (claims := _Writing.here().claims):
            claims.remove(self)
            self._unlock()

    def _unlock(self) -> None:
        self._lock.release()
        with contextlib.suppress(OSError):
            os.unlink(self._lock.path)  # at worst, a race here has two processes compile the same thing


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
