"""The temporary files that carry large pickles to local workers, in the process that sends them.

Each process has one private folder, named `nbsafe-values-MACHINE-PID-RANDOM`. A file lives as long as its `LargeBytes`,
and the folder as long as the process. Kernels live for weeks and are often killed, so two things need care:

- The system deletes old temporary files: macOS after three days, systemd after ten. `is_lost` tells the sender, which
  writes the file again.
- A killed kernel leaves its folder behind. The next kernel to start removes it, once it is sure that the owner is dead.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from nbsafe.definitions.store import is_running, machine_id, require_private
from nbsafe.hooks.locks import FileLock
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.files.large import LargeBytes

_PREFIX = "nbsafe-values-"
_TIME_TO_LOCK = 60  # seconds that the owner of a new folder is given to take its lock


class _Spool(ProcessState):
    """This process's folder and the files in it. The folder is made at the first use, and again if it has been deleted.

    When a `LargeBytes` is freed, its weak reference only joins `unused`. The file goes at the next `sweep`.
    """

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.folder = ""
        self.lock: FileLock | None = None
        self.names = itertools.count()
        self.paths: dict[weakref.ref[LargeBytes], str] = {}
        self.unused: list[weakref.ref[LargeBytes]] = []  # filled by the references themselves, with no Python code
        self.in_flight: list[tuple[Callable[[], bool], object]] = []  # see `keep_until`
        self.next_sweep = 16

    def new_path(self) -> str:
        with self.mutex:
            if not os.path.isdir(self.folder):
                close()
                self.folder = os.path.abspath(tempfile.mkdtemp(prefix=f"{_PREFIX}{machine_id()}-{os.getpid()}-"))
                self.lock = _lock_of(self.folder)
                with contextlib.suppress(OSError):  # this file system has no locks, and the process id must do
                    self.lock.acquire()
                atexit.register(close)  # not undone with the hooks, as tasks may be waiting
            return os.path.join(self.folder, f"{next(self.names):x}")


def write(content: bytes) -> LargeBytes | None:
    """Write a file that lives as long as the result. Return None if it cannot be written, as on a full disk."""
    return fill(lambda file: file.write(content))


def fill(writer: Callable[[BinaryIO], object], size: int = 0) -> LargeBytes | None:
    """The same, with a function that writes `size` bytes. Reserving room for them first saves a quarter of the time."""
    spool = _Spool.here()
    sweep()
    try:
        large = LargeBytes(path=(path := spool.new_path()))
        spool.paths[weakref.ref(large, spool.unused.append)] = path
        with _create(path) as file:
            if size and hasattr(os, "posix_fallocate"):
                with contextlib.suppress(OSError):  # the file system cannot; if it is full, writing will tell
                    os.posix_fallocate(file.fileno(), 0, size)
            writer(file)
    except OSError:
        return None
    return large


def _create(path: str) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def is_lost(data: object) -> bool:
    """Whether these bytes were in a file that something has deleted. If not, the file is marked as recently used."""
    if isinstance(data, LargeBytes) and data.path is not None:
        try:
            os.utime(data.path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
    return False


def new_folder() -> str:
    """Make an empty folder that only the user can open, and that goes when this process does."""
    path = _Spool.here().new_path()
    os.mkdir(path, 0o700)
    return path


def for_one_message(large: LargeBytes) -> LargeBytes:
    """Give the file another name, which the message's reader removes. Nothing else tells when it has been read.

        queue.put(model)    # its snapshot names a file
        TABLE = None        # the kernel deletes that file, and the message may still be in the queue

    The name is a hard link, so no bytes are copied. Where there can be none, the file stays until the process ends.
    """
    if large.path is None:
        return large
    link = f".{os.urandom(6).hex()}"
    try:
        os.link(large.path, large.path + link)
    except FileNotFoundError:  # this process is passing on a message that it has read, and whose file has gone
        if large.content is None:
            return large
        try:
            with _create(large.path + link) as file:
                file.write(large.content)
        except OSError:
            return LargeBytes(large.content)
    except OSError:  # the file system has no links, or no more
        keep_until(lambda: False, large)
        return large
    return LargeBytes(None, large.path, link)


def keep_until(done: Callable[[], bool], keepsake: object) -> None:
    """Keep an object, and so the files that it refers to, until `done()` is true.

    A worker opens a file some time after the library has pickled the task and dropped it.
    """
    spool = _Spool.here()
    with spool.mutex:
        spool.in_flight.append((done, keepsake))
        if len(spool.in_flight) >= spool.next_sweep:
            sweep()


def sweep() -> None:
    """Delete the files that only finished tasks needed."""
    spool = _Spool.here()
    with spool.mutex:
        spool.in_flight = [(done, keepsake) for done, keepsake in spool.in_flight if not done()]
        spool.next_sweep = 16 + 2 * len(spool.in_flight)
        for reference in list(spool.unused):
            with contextlib.suppress(OSError):  # Windows, while a worker has it mapped: the next sweep tries again
                Path(spool.paths[reference]).unlink(missing_ok=True)
                spool.unused.remove(reference)
                del spool.paths[reference]


def close() -> None:
    """Delete this process's folder."""
    spool = _Spool.here()
    if spool.lock is not None:
        spool.lock.release()
        shutil.rmtree(spool.folder, ignore_errors=True)


def remove_abandoned() -> None:
    """Delete the folders of this user's dead processes on this machine."""
    prefix = f"{_PREFIX}{machine_id()}-"  # a shared disk may not show another machine's locks
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(prefix + "*"):
            with contextlib.suppress(OSError, ValueError):
                require_private(folder)
                pid = int(folder.name.removeprefix(prefix).partition("-")[0])
                if _is_abandoned(str(folder), may_be_running=is_running(pid)):
                    shutil.rmtree(folder)


def _is_abandoned(folder: str, *, may_be_running: bool) -> bool:
    """Whether a folder's owner is dead, which shows in that its lock is free.

    The system releases a dead process's lock. A process id proves less: it may be reused, or be a container's. So it
    decides only where the file system has no locks, and spares a new folder whose owner may be about to lock it.
    """
    lock = _lock_of(folder)
    # On Windows, where no process id can be tested, the lock's file shows that the owner has got that far.
    has_locked = lock.path != folder and os.path.exists(lock.path)
    if may_be_running and not has_locked and time.time() - os.stat(folder).st_mtime < _TIME_TO_LOCK:
        return False
    try:
        is_free = lock.acquire()
    except OSError:
        return not may_be_running
    lock.release()
    return is_free


def _lock_of(folder: str) -> FileLock:
    """Return the lock that a folder's owner holds for as long as it lives.

    It is on the folder itself, since a lock's file could be deleted. Windows cannot do that, but deletes no open file.
    """
    return FileLock(os.path.join(folder, "owner.lock") if sys.platform == "win32" else folder)
