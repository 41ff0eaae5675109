"""A lock between processes, which the system releases when its holder dies.

It guards a kernel's temporary folder, and lets one process compile a numba function while the others wait.

The `filelock` package cannot serve: importing it installs fork and audit hooks, which refuse a fork from a second
thread, deadlock with a fork during compilation, and slow `copy.deepcopy` in the whole process.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time

from nbsafe.hooks.state import ProcessState

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_POLL = 0.02  # seconds


class _Held(ProcessState):
    """The open descriptor of each lock that this process holds. A forked child closes its copies, and holds none."""

    def __init__(self) -> None:
        self.descriptors: dict[FileLock, int] = {}

    def after_fork(self) -> None:
        for descriptor in self.descriptors.values():
            os.close(descriptor)  # or the lock would outlive a parent that is killed
        self.descriptors = {}


class FileLock:
    """Locks a file, which it creates if need be. Except on Windows it can lock a folder too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def acquire(self, timeout: float = 0) -> bool:
        """Take the lock. Return False if someone else still holds it after `timeout` seconds.

        Raises OSError if the file cannot be opened, or its file system has no locks.
        """
        deadline = time.monotonic() + timeout
        mode = os.O_RDONLY if os.path.isdir(self.path) else os.O_RDWR | os.O_CREAT
        descriptor = os.open(self.path, mode | getattr(os, "O_NOFOLLOW", 0), 0o600)
        try:
            while not _set_lock(descriptor, is_held=True):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL)
            _Held.here().descriptors[self] = descriptor
            return True
        finally:
            if self not in _Held.here().descriptors:
                os.close(descriptor)

    def release(self) -> None:
        """Do nothing unless this process holds it."""
        if (descriptor := _Held.here().descriptors.pop(self, None)) is not None:
            with contextlib.suppress(OSError):
                _set_lock(descriptor, is_held=False)
            os.close(descriptor)


def _set_lock(descriptor: int, *, is_held: bool) -> bool:
    """Take or release the lock, without waiting. False if someone else holds it."""
    with contextlib.suppress(PermissionError if sys.platform == "win32" else BlockingIOError):
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_held else msvcrt.LK_UNLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_held else fcntl.LOCK_UN)
        return True
    return False
