"""The bytes of a large pickle: in a temporary file for local workers, and in the outer pickle for everyone else."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from nbsafe.runtime.files import patiently
from nbsafe.runtime.state import InheritedState, ProcessState
from nbsafe.wire import cluster_bytes

LARGE = 64 * 1024
_ALIGNMENT = 64  # arrays are used in place, and vector instructions want them aligned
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


class _ReadLinks(ProcessState):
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


class LargeBytes:
    """`link` is a second name for the file, made for one message. It keeps the file until that message is read.

    With a `name`, every machine of the cluster has the bytes already.
    """

    def __init__(self, content: Any = None, path: str | None = None, link: str = "") -> None:
        self.content, self.path, self.link = content, path, link
        self.name = ""

    def writable_copy(self) -> memoryview:
        """A file is mapped copy-on-write: workers share its pages until they write to them."""
        if self.path is None or self.content is not None:
            return memoryview(bytearray(self.read()))
        return memoryview(self._read(mmap.ACCESS_COPY))

    def read(self) -> Any:
        if self.content is not None:
            return self.content
        return cluster_bytes.content_of(self.name) if self.name else self._read(mmap.ACCESS_READ)

    def _read(self, access: int) -> Any:
        assert self.path is not None
        has_link = bool(self.link) and os.path.exists(self.path + self.link)
        path = self.path + self.link if has_link else self.path
        with patiently(lambda: open(path, "rb")) as file:  # another reader may be deleting its own link
            size = os.fstat(file.fileno()).st_size
            may_map = size >= _WORTH_MAPPING and not (has_link and sys.platform == "win32")  # it could not be deleted
            mapping = _Mappings.here().map(file.fileno(), access) if may_map else None
            if mapping is not None:
                return mapping
            content = bytearray(size)
            file.readinto(content)
            return content

    def hold(self) -> None:
        """Keeps the bytes readable after the file has gone."""
        self.content = self.read()

    def release(self) -> None:
        """Its message has been read."""
        if self.link and self.path is not None:
            _ReadLinks.here().remove(self.path + self.link)
            self.link = ""

    def whole(self) -> LargeBytes:
        return self if self.path is None and not self.name else LargeBytes(self.read())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if self.name:
            return named, (self.name,)
        if self.path is not None:
            return LargeBytes, (None, self.path, self.link)
        if int(protocol) >= 5:
            return LargeBytes, (pickle.PickleBuffer(memoryview(self.content).toreadonly()),)
        return LargeBytes, (bytes(self.content),)


def named(name: str) -> LargeBytes:
    large = LargeBytes()
    large.name = name
    return large


def padded(sections: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """The pieces of each section in turn, with each section starting on an aligned offset."""
    offset = 0
    for section in sections:
        if gap := -offset % _ALIGNMENT:
            yield bytes(gap)
        yield from section
        offset += gap + sum(len(piece) for piece in section)


def split(data: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    sections, offset = [], 0
    for size in sizes:
        offset += -offset % _ALIGNMENT
        sections.append(data[offset : offset + size])
        offset += size
    return sections
