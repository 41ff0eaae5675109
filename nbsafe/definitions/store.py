"""The per-user folder that outlasts a kernel. Any process may read and write it, and no worker depends on it.

It is `NBSAFE_DIR`, or else the user's data folder. Inside it, a folder that is named for the format, `v1`, holds:

    cells/      the module of each portable cell, for `inspect` and for people to read
    saved/      the modules that saved files name
    literals/   for each running kernel: what its tasks may write into a saved module
    compiled/   numba's machine code
    values/     what nbsafe 0.1 and 0.2 stored for their files
    notices/    an empty file for each message that is shown only once

It holds code that will run, so it is private to its user, written atomically and checked when read.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import time
from pathlib import Path

from nbsafe.errors import StoreError
from nbsafe.hooks.files import patiently

STORE_FORMAT = 1
MODULES, SAVED, LITERALS, COMPILED, VALUES = "cells", "saved", "literals", "compiled", "values"
_DAY = 24 * 3600
_HEADER = b"# nbsafe store format %d, sha256 %s\n"
_STARTED_IN = os.getcwd() if "NBSAFE_DIR" in os.environ else ""  # a relative NBSAFE_DIR must outlast os.chdir


def store_path() -> Path:
    if chosen := os.environ.get("NBSAFE_DIR"):
        return Path(_STARTED_IN, os.path.expanduser(chosen)).absolute()
    import platformdirs

    return Path(platformdirs.user_data_dir("nbsafe", appauthor=False))


def folder_path(name: str) -> Path:
    return store_path() / f"v{STORE_FORMAT}" / name


def private_folder(name: str, *, create: bool = True) -> Path:
    """Give one of the store's folders, after checking that no other user could have put code there."""
    folder = folder_path(name)
    try:
        for level in (folder.parent.parent, folder.parent, folder):
            if create:
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
            if level.is_dir():
                require_private(level)
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"the store {store_path()} cannot be made: {error.strerror}") from error
    return folder


def require_private(path: Path) -> None:
    """Raise `StoreError` unless this user owns the file or folder, and nobody else can write to it."""
    if sys.platform == "win32":  # the per-user folder is protected by its access list, which mode bits do not show
        return
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise StoreError(f"{path} is refused as part of the store: another user owns it")
    if status.st_mode & 0o022:
        raise StoreError(f"{path} is refused as part of the store: other users can write to it (chmod go-w mends that)")


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates a file that only its owner can read and write."""
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, data: bytes, *, timestamp: int | None = None) -> None:
    """Write a file under another name and then rename it, so that no reader sees half of it.

    The other name holds this process's id and machine, by which `remove_abandoned` tells that its writer has died.
    """
    partial = path.with_name(f".{os.getpid()}.{machine_id()}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb", opener=open_privately) as file:
            file.write(data)
        if timestamp is not None:
            os.utime(partial, (timestamp, timestamp))
        patiently(lambda: os.replace(partial, path))
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_abandoned() -> None:
    """Delete what processes that were killed left behind."""
    with contextlib.suppress(OSError):
        for literals in private_folder(LITERALS, create=False).iterdir():
            if time.time() - literals.stat().st_mtime > 30 * _DAY:
                literals.unlink()
    for name in (MODULES, SAVED, COMPILED):
        with contextlib.suppress(OSError, ValueError):
            for partial in private_folder(name, create=False).glob(".*.partial"):
                _, pid, machine, *_ = partial.name.split(".")
                is_dead = machine == machine_id() and not is_running(int(pid))  # another machine has other processes
                if is_dead or time.time() - partial.stat().st_ctime > _DAY:
                    partial.unlink()


def machine_id() -> str:
    """Give a short digest of the host's name. Machines that share a home folder share the store."""
    import socket

    return hashlib.sha256(socket.gethostname().encode(errors="replace")).hexdigest()[:8]


def is_running(pid: int) -> bool:
    """Whether a process with this id exists on this machine. True in doubt, and so always on Windows."""
    try:
        if sys.platform != "win32":  # where this would kill it
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except OSError:
        pass
    return True


def filename_for(module: str, name: str, suffix: str) -> str:
    """Name a file about one name in a module. That goes in as a digest, as file systems differ on case and length."""
    return f"{module.rpartition('.')[2]}.{hashlib.sha256(name.encode()).hexdigest()[:12]}{suffix}"


def with_checksum(content: bytes) -> bytes:
    """Put a line with the content's SHA-256 above it. That line is a comment, so Python source still runs."""
    return _HEADER % (STORE_FORMAT, hashlib.sha256(content).hexdigest().encode()) + content


def write_checked(folder: str, filename: str, content: bytes, *, timestamp: int | None = None) -> None:
    """Write a file that starts with its checksum, unless it is there already."""
    path = private_folder(folder) / filename
    data = with_checksum(content)
    try:
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            write_atomically(path, data, timestamp=timestamp)
    except OSError as error:
        raise StoreError(f"the store {store_path()} cannot be written: {error.strerror}") from error


def read_checked(folder: str, filename: str) -> bytes | None:
    """Give the file's content without its header, or None if there is no such file.

    Raises `StoreError` if the checksum is wrong, or if another user could have written the file.
    """
    path = private_folder(folder, create=False) / filename
    if not path.is_file():
        return None
    require_private(path)
    data = patiently(path.read_bytes)
    content = data.partition(b"\n")[2]
    if with_checksum(content) != data:
        raise StoreError(f"{path} is damaged or was edited; run its notebook cell again to write it afresh")
    return content
