"""Temporary files that carry large values to local workers, one for each content."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nbsafe.runtime.faults import log_fault
from nbsafe.storage.store import require_private
from nbsafe.wire.payload import Payload

_PREFIX = "nbsafe-values-"
_LOCK_NAME = "owner.lock"


class _Spool:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.mutex = threading.RLock()
        self.folder: Path | None = None
        self.owner_lock: Any = None
        self.payloads: weakref.WeakValueDictionary[str, Payload] = weakref.WeakValueDictionary()
        self.in_flight: list[tuple[Callable[[], bool], object]] = []
        self.next_sweep = 16
        self.undeleted: list[str] = []

    def open_folder(self) -> Path:
        if self.folder is None or not self.folder.is_dir():
            import filelock

            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            self.owner_lock = filelock.FileLock(self.folder / _LOCK_NAME, thread_local=False)
            self.owner_lock.acquire()
            atexit.register(self.close)
        return self.folder

    def delete(self, path: str) -> None:
        try:
            if os.getpid() == self.pid:
                os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError:  # Windows, while a worker has it mapped
            self.undeleted.append(path)

    def close(self) -> None:
        if self.folder is not None and os.getpid() == self.pid:
            self.owner_lock.release()
            shutil.rmtree(self.folder, ignore_errors=True)


_spools: dict[int, _Spool] = {}


def _current() -> _Spool:
    return _spools.get(os.getpid()) or _spools.setdefault(os.getpid(), _Spool())


def payload_in_file(digest: str, pieces: Iterable[Any]) -> Payload | None:
    """The file lives as long as the payload. None if it cannot be written, as on a full disk."""
    spool = _current()
    with spool.mutex:
        known = spool.payloads.get(digest)
        if known is not None and known.path is not None and os.path.exists(known.path):
            return known
        sweep()
        try:
            descriptor, path = tempfile.mkstemp(dir=spool.open_folder())
            payload = Payload(path=path)
            weakref.finalize(payload, spool.delete, path)
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
        except OSError:
            log_fault("writing a large value to a temporary file")
            return None
        spool.payloads[digest] = payload
        return payload


def keep_until(done: Callable[[], bool], keepsake: object) -> None:
    spool = _current()
    with spool.mutex:
        spool.in_flight.append((done, keepsake))
        if len(spool.in_flight) >= spool.next_sweep:
            sweep()


def sweep() -> None:
    """Lets go of what finished tasks needed."""
    spool = _current()
    with spool.mutex:
        spool.in_flight = [entry for entry in spool.in_flight if not entry[0]()]
        spool.next_sweep = 16 + 2 * len(spool.in_flight)
        retries, spool.undeleted = spool.undeleted, []
        for path in retries:
            spool.delete(path)


def close() -> None:
    _current().close()


def remove_abandoned() -> None:
    """Deletes the folders of kernels that were killed. The system releases a dead process's lock."""
    for folder in Path(tempfile.gettempdir()).glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):  # filelock.Timeout is one too
            require_private(folder)
            holds_values = any(entry.name != _LOCK_NAME for entry in folder.iterdir())
            if not holds_values and time.time() - folder.stat().st_mtime < 60:
                continue  # its owner may not have taken the lock yet
            import filelock

            with filelock.FileLock(folder / _LOCK_NAME, timeout=0):
                pass
            shutil.rmtree(folder)
