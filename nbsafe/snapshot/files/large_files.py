"""Reads the temporary file of a large pickle, and removes the link that one message had to it."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from collections import deque
from typing import Any

from nbsafe.hooks.files import patiently
from nbsafe.hooks.state import InheritedState, ProcessState

_WORTH_MAPPING = 1024 * 1024
_MOST_MAPPINGS = 32  # before Python 3.13 each holds a descriptor, and macOS allows 256 of those


class _Mappings(InheritedState):
    def __init__(self) -> None:
        self.open: list[weakref.ref[mmap.mmap]] = []

    def map(self, descriptor: int, access: int) -> mmap.mmap | None:
        if sys.version_info >= (3, 13) and sys.platform != "win32":
            return mmap.mmap(descriptor, 0, access=access, trackfd=False)
        self.open = [each for each in self.open if each() is not None]
        if len(self.open) >= _MOST_MAPPINGS and sys.platform != "win32":
            return None
        mapping = mmap.mmap(descriptor, 0, access=access)
        self.open.append(weakref.ref(mapping))
        return mapping


class ReadLinks(ProcessState):
    """Windows deletes no link while any process has the file open, so one that stays is tried again with later ones."""

    def __init__(self) -> None:
        self._left: deque[str] = deque()

    def remove(self, path: str) -> None:
        self._left.append(path)
        for _ in range(min(len(self._left), 3)):
            with contextlib.suppress(IndexError):  # another thread has taken the rest
                self._unlink(self._left.popleft())

    def _unlink(self, path: str) -> None:
        try:
            os.unlink(path)
        except PermissionError:
            self._left.append(path)
        except OSError:
            pass


def read(path: str, link: str, *, is_writable: bool) -> Any:
    has_link = bool(link) and os.path.exists(path + link)
    name, access = path + link if has_link else path, mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ
    with patiently(lambda: open(name, "rb")) as file:  # another reader may be deleting its own link
        size = os.fstat(file.fileno()).st_size
        may_map = size >= _WORTH_MAPPING and not (has_link and sys.platform == "win32")  # it could not be deleted
        mapping = _Mappings.here().map(file.fileno(), access) if may_map else None
        if mapping is not None:
            return mapping
        content = bytearray(size)
        file.readinto(content)
        return content
