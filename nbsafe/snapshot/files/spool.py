"""Temporary files that carry large pickles to local workers."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import BinaryIO

from nbsafe.hooks.locks import FileLock
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.files.large import LargeBytes

_PREFIX = "nbsafe-values-"
_LOCK_NAME = "owner.lock"
_MACHINE_NAME = "machine.lock"


class _Spool(ProcessState):
    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.folder = ""
        self.owner_lock: FileLock | None = None
        self.names = itertools.count()
        self.link_prefix = f".{os.urandom(3).hex()}"
        self.paths: dict[weakref.ref[LargeBytes], str] = {}
        self.unused: list[weakref.ref[LargeBytes]] = []  # filled by the references themselves, with no Python code
        self.in_flight: list[tuple[Callable[[], bool], object]] = []
        self.next_sweep = 16

    def new_path(self) -> str:
        if not self.folder or not os.path.isdir(self.folder):
            import tempfile

            from nbsafe.definitions.store import machine_id

            self.folder = os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX))
            self.owner_lock = FileLock(os.path.join(self.folder, _LOCK_NAME))
            self.owner_lock.acquire()
            with open(os.path.join(self.folder, _MACHINE_NAME), "w", encoding="utf-8") as file:
                file.write(machine_id())
            atexit.register(close)  # not undone with the hooks: tasks may be waiting
        return os.path.join(self.folder, f"{next(self.names):x}")


def write(content: bytes) -> LargeBytes | None:
    """The file lives as long as the result. None if it cannot be written, as on a full disk."""
    return fill(lambda file: file.write(content))


def fill(writer: Callable[[BinaryIO], object], at_least: int = 0) -> LargeBytes | None:
    """The same. Room for `at_least` so many bytes is reserved first, which makes writing them a tenth faster."""
    spool = _Spool.here()
    sweep()
    try:
        with spool.mutex:
            path = spool.new_path()
            large = LargeBytes(path=path)
            spool.paths[weakref.ref(large, spool.unused.append)] = path
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if at_least and hasattr(os, "posix_fallocate"):
                with contextlib.suppress(OSError):  # the file system cannot; if it is full, writing will tell
                    os.posix_fallocate(file.fileno(), 0, at_least)
            writer(file)
    except OSError:
        return None
    return large


def new_folder() -> str:
    """An empty folder that only the user can open, and that goes when this process does."""
    spool = _Spool.here()
    with spool.mutex:
        path = spool.new_path()
    os.mkdir(path, 0o700)
    return path


def for_one_message(large: LargeBytes) -> LargeBytes:
    """Gives the file another name, which the message's reader removes. Nothing else tells when it has been read."""
    if large.path is None:
        return large
    spool = _Spool.here()
    link = f"{spool.link_prefix}{next(spool.names):x}"
    try:
        os.link(large.path, large.path + link)
    except FileNotFoundError:
        return large if large.content is None else _written_again(large, link)
    except OSError:  # the file system has no links, or no more
        keep_until(lambda: False, large)
        return large
    return LargeBytes(None, large.path, link)


def _written_again(large: LargeBytes, link: str) -> LargeBytes:
    """This process is passing on a message that it has read."""
    try:
        with open(f"{large.path}{link}", "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(large.content)
    except OSError:
        return LargeBytes(large.content)
    return LargeBytes(None, large.path, link)


def keep_until(done: Callable[[], bool], keepsake: object) -> None:
    spool = _Spool.here()
    with spool.mutex:
        spool.in_flight.append((done, keepsake))
        if len(spool.in_flight) >= spool.next_sweep:
            sweep()


def sweep() -> None:
    """Deletes what only finished tasks needed."""
    spool = _Spool.here()
    with spool.mutex:
        spool.in_flight = [entry for entry in spool.in_flight if not entry[0]()]
        spool.next_sweep = 16 + 2 * len(spool.in_flight)
        for reference in list(spool.unused):
            with contextlib.suppress(OSError):  # Windows, while a worker has it mapped: the next sweep tries again
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(spool.paths[reference])
                spool.unused.remove(reference)
                del spool.paths[reference]


def close() -> None:
    spool = _Spool.here()
    if spool.owner_lock is not None:
        import shutil

        spool.owner_lock.release()
        shutil.rmtree(spool.folder, ignore_errors=True)


def remove_abandoned() -> None:
    """Deletes the folders of kernels that were killed. The system releases a dead process's lock."""
    import tempfile

    with contextlib.suppress(OSError):
        for name in os.listdir(temporary := tempfile.gettempdir()):
            if name.startswith(_PREFIX):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(temporary, name)


def _remove_if_abandoned(parent: str, name: str) -> None:
    import shutil
    from pathlib import Path

    from nbsafe.definitions.store import machine_id, require_private

    require_private(folder := Path(parent, name))
    if (folder / _MACHINE_NAME).exists():
        if (folder / _MACHINE_NAME).read_text(encoding="utf-8") != machine_id():
            return  # a shared disk may not show another machine's locks
    elif time.time() - folder.stat().st_mtime < 60:
        return  # its owner may not have taken the lock yet
    lock = FileLock(folder / _LOCK_NAME)
    if lock.acquire():
        lock.release()
        shutil.rmtree(folder)
