"""The compile cache on disk, which all of a user's processes share: one file for each key, in the store.

A file starts with a checksum of its name and content, since loading damaged machine code would crash. While one process
compiles for a key, it holds a lock file beside it, and others that want the same key wait.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import xxhash

from nbsafe.compiled import settings
from nbsafe.definitions import store
from nbsafe.hooks.locks import FileLock
from nbsafe.hooks.state import ProcessState

_CODE = ".code"
_CHECKSUM_SIZE = 16
_PATIENCE = 120.0  # seconds to wait for a process that is alive, but may be stopped or stuck
_ABANDONED = 24 * 3600  # seconds after which any other file than a function's is deleted, such as a half-written one


class _CacheWriting(ProcessState):
    """Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.claimed: set[CacheFile] = set()
        self.unchecked_bytes = float("inf")  # written since this process last measured the cache


class CacheFile:
    def __init__(self, key: str, suffix: str = _CODE) -> None:
        self.key = key
        self.path = store.private_folder(store.COMPILED) / f"{key}{suffix}"
        self._lock = FileLock(self.path.with_suffix(".lock"))

    def read(self) -> memoryview | None:
        """None if the file is missing or damaged, or if another user could have written it."""
        try:
            store.require_private(self.path)
            data = memoryview(self.path.read_bytes())
        except OSError:
            return None
        checksum, content = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
        if self._checksum(content) != checksum:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # the files that have gone unused for longest are the first to be deleted
        return content

    def write(self, content: bytes) -> None:
        """Leaves the file empty if it alone would fill the cache."""
        writing, limit = _CacheWriting.here(), settings.limit_bytes()
        if len(content) >= limit:
            content = b""
        store.write_atomically(self.path, self._checksum(content) + content)
        writing.unchecked_bytes += len(content)
        if writing.unchecked_bytes > limit / 100:
            writing.unchecked_bytes = 0
            _prune(self.path.parent, limit)

    def _checksum(self, content: bytes | memoryview) -> bytes:
        hashed = xxhash.xxh3_128(self.path.name.encode())
        hashed.update(content)
        return hashed.digest()

    def claim(self) -> None:
        """Takes the right to compile for this key, or else waits until the process that has it is done.

        A process that holds one lock never waits for another, so two that need each other's functions cannot deadlock.
        Nor does one that has waited keep the lock: if the compilation failed, all the others would fail in single file.
        """
        claimed = _CacheWriting.here().claimed
        if self._lock.acquire():
            claimed.add(self)
        elif not claimed and self._lock.acquire(_PATIENCE):
            claimed.add(self)
            self.release()

    def release(self) -> None:
        """May be called at any time, and more than once."""
        self._lock.release()  # even if it is not among the claimed: an interrupt may have come just before that
        claimed = _CacheWriting.here().claimed
        if self in claimed:
            claimed.remove(self)
            with contextlib.suppress(OSError):
                os.unlink(self._lock.path)  # at worst, a race here has two processes compile the same thing


class _FileUse(NamedTuple):
    last_used: int
    size: int
    path: str


def _prune(folder: Path, limit: int) -> None:
    """Deletes the least recently used functions until the rest fit in `limit` bytes, and any abandoned file."""
    files = []
    for found in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be pruning too
            status = found.stat()
            if found.name.endswith(_CODE):
                files.append(_FileUse(status.st_mtime_ns, status.st_size, found.path))
            elif status.st_mtime < time.time() - _ABANDONED:
                os.unlink(found.path)
    excess = sum(each.size for each in files) - limit
    for each in sorted(files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(each.path)
        excess -= each.size
