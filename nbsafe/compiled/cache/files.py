"""The compile cache on disk, which all of a user's processes share: one file for each key, in the store.

A *key* covers all that could make the machine code differ: the function's dependencies, the tokens of their classes,
and the *surroundings*, which are the versions of Python and the libraries, the processor, and numba's settings.

A file starts with a checksum of its name and content, since loading damaged machine code would crash. While one process
compiles for a key, it holds a lock file beside it, and others that want the same key wait.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
import xxhash
from numba.core import config

from nbsafe.compiled import settings
from nbsafe.compiled.cache import class_tokens
from nbsafe.compiled.cache.dependencies import Dependencies
from nbsafe.compiled.cache.descriptions import digest, file_stamp
from nbsafe.compiled.cache.extensions import is_compiler_changed
from nbsafe.definitions import store
from nbsafe.hooks.locks import FileLock
from nbsafe.hooks.state import InheritedState, ProcessState

# Settings with one of these in their name are read when the code runs, or concern other things. They must stay out of
# the key: joblib, for one, gives its workers fewer threads than the kernel has.
_IRRELEVANT = ("CACHE_", "COLOR_SCHEME", "CUDA", "DEBUG_CACHE", "NUM_THREADS", "THREADING_LAYER")
# Those that start with one of these make the compiler print or record something, which loading would not.
_REPORTING = ("ANNOTATE", "DEBUG_ARRAY_OPT", "DUMP_", "HTML", "JIT_COVERAGE", "LLVM_PASS_T", "PARALLEL_DIAGNOSTICS")


def key_of(dependencies: Dependencies, context: Any) -> str:
    """The key of the entry for a compilation. `context` is numba's target context, which knows the processor."""
    return digest(surroundings(context), dependencies.digest(), tokens_in(dependencies))


def tokens_in(dependencies: Dependencies) -> list[str]:
    """The tokens of the classes among the dependencies. An entry may hold these, and no others."""
    return [class_tokens.token_of(obj) for obj in dependencies.objects if class_tokens.needs_token(obj)]


def surroundings(context: Any) -> str:
    """A digest of what all machine code depends on. `note_settings` must have been called."""
    return digest(_versions(), context.codegen().magic_tuple(), list(_SettingsSeen.here().digests))


@functools.cache
def _versions() -> object:
    libraries = [(each.__version__, file_stamp(each.__file__)) for each in (numba, llvmlite, np)]  # and which build
    has_blas = importlib.util.find_spec("scipy") is not None  # numba calls it if it is there, and else does without
    # These decide an entry's format, so that no entry of another release of nbsafe is ever found.
    own_files = [file_stamp(str(path)) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return sys.version, libraries, has_blas, own_files


# numba's settings


class _SettingsSeen(InheritedState):
    """A digest of each set of numba's settings under which this process has compiled. A second stops all caching."""

    def __init__(self) -> None:
        self.digests: set[str] = set()
        self.has_changed_compiler = False


def note_settings() -> None:
    """Records numba's present settings, and whether its compiler is changed. Call it even for what is not cached."""
    config.reload_config()  # as compiling is about to
    _SettingsSeen.here().digests.add(digest(sorted(_settings().items())))
    _SettingsSeen.here().has_changed_compiler |= is_compiler_changed()


def doubt_about_settings(flags: Any) -> str | None:
    """Why nothing can be cached under the present settings, or None.

    After a change, numba goes on linking in those of its own functions that it compiled under the earlier ones.
    """
    if len(_SettingsSeen.here().digests) > 1:
        return "numba's settings have changed since it first compiled"
    if _SettingsSeen.here().has_changed_compiler:
        return "numba's rewrites or pipeline have been changed"
    if flags.debuginfo or any(value for name, value in _settings().items() if name.startswith(_REPORTING)):
        return "it is being debugged"
    return None


def _settings() -> dict[str, object]:
    return {name: value for name, value in vars(config).items() if _is_relevant(name)}


@functools.cache
def _is_relevant(name: str) -> bool:
    return name.isupper() and not name.startswith("_") and not any(part in name for part in _IRRELEVANT)


# The files

_CODE = ".code"
_CHECKSUM_SIZE = 16
_PATIENCE = 120.0  # seconds to wait for a process that is alive, but may be stopped or stuck
_ABANDONED = 24 * 3600  # seconds after which any other file than a function's is deleted, such as a half-written one


class _CacheWriting(ProcessState):
    """The locks that this process holds, and how much it has written. Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.claimed: set[CacheFile] = set()
        self.unchecked_bytes = float("inf")  # written since this process last measured the cache


class CacheFile:
    """The file for one key, which need not exist yet, and its lock.

    `read` gives one of three things:

        None       nothing usable is there: `claim` the key, read again, and else compile
        empty      the function could not be cached: compile it, without waiting for anyone
        any other  what was written
    """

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
        """Replaces the file's content, or leaves it empty if that alone would fill the cache.

        The cache is pruned at a process's first write, and again whenever it has written a hundredth of the limit.
        """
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
        """Gives up the claim, if there is one. It may be called at any time, and more than once."""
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
    found_files = []
    for found in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be pruning too
            status = found.stat()
            if found.name.endswith(_CODE):
                found_files.append(_FileUse(status.st_mtime_ns, status.st_size, found.path))
            elif status.st_mtime < time.time() - _ABANDONED:
                os.unlink(found.path)
    excess = sum(each.size for each in found_files) - limit
    for each in sorted(found_files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(each.path)
        excess -= each.size
