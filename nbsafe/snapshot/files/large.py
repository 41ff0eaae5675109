"""The bytes of a large pickle, wherever they are, and how a receiving process reads them.

A task is pickled by its library, often once for each item. So a large value is kept out of that pickle where possible:
local workers are told the path of a temporary file (`spool.py` writes it), and Dask's the name of a plugin.
"""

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

from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.hooks.files import patiently
from nbsafe.hooks.state import InheritedState, ProcessState
from nbsafe.hooks.weak import WeakValues

LARGE = 64 * 1024  # bytes
_ALIGNMENT = 64  # arrays are used in place, and vector instructions want them aligned
_WORTH_MAPPING = 1024 * 1024
_MOST_MAPPINGS = 32  # before Python 3.13 each holds a descriptor, and macOS allows 256 of those


@entry_point
class LargeBytes:
    """Bytes that are in memory (`content`), in a temporary file (`path`), or on a cluster (`name`).

    `link` is the suffix of a second name for the file, made for one message. It keeps the file until that is read.
    """

    def __init__(self, content: Any = None, path: str | None = None, link: str = "") -> None:
        self.content, self.path, self.link = content, path, link
        self.name = ""

    def read(self) -> Any:
        """Return the bytes, wherever they are, as a buffer that the caller must not write to."""
        if self.content is not None:
            return self.content
        return _content_on_cluster(self.name) if self.name else self._read_file(mmap.ACCESS_READ)

    def writable_copy(self) -> memoryview:
        """Return the bytes as a private buffer, in which the loaded arrays can lie and be written to.

        A file of 1 MiB or more is mapped copy-on-write if it can be: workers share its pages until they write to them.
        """
        if self.content is None and self.path is not None:
            return memoryview(self._read_file(mmap.ACCESS_COPY))
        content = self.read()
        mapping = self._map_from_cluster(content) if self.name and len(content) >= _WORTH_MAPPING else None
        return memoryview(mapping or bytearray(content))

    def _map_from_cluster(self, content: Any) -> Any:
        """Write a cluster's value to a file, once in this process, and map that copy-on-write. None if that fails.

        Each of a Dask worker's threads loads its own copy of a value. Mapped from one file, they share its pages.
        """
        mappings = _Mappings.here()
        try:
            self._file = mappings.files[self.name] = mappings.files.get(self.name) or _NamelessFile(content)
            return mappings.map(self._file.file.fileno(), mmap.ACCESS_COPY)
        except OSError:  # such as a full disk
            return None

    def _read_file(self, access: int) -> Any:
        """Map the file, or read it if it is small or cannot be mapped. A message's link is used if it is there."""
        has_link = bool(self.link) and os.path.exists(f"{self.path}{self.link}")
        path = f"{self.path}{self.link if has_link else ''}"
        with patiently(lambda: open(path, "rb")) as file:  # another reader may be deleting its own link
            size = os.fstat(file.fileno()).st_size
            may_map = size >= _WORTH_MAPPING and not (has_link and sys.platform == "win32")  # it could not be deleted
            content = _Mappings.here().map(file.fileno(), access) if may_map else None
            if content is None:
                file.readinto(content := bytearray(size))
            return content

    def hold(self) -> None:
        """Keep the bytes readable after the file has gone."""
        self.content = self.read()

    def release(self) -> None:
        """Remove the link, as its message has been read."""
        if self.link and self.path is not None:
            _UsedLinks.here().remove(self.path + self.link)
            self.link = ""

    def whole(self) -> LargeBytes:
        """Return the same bytes in a form that any machine can read."""
        return self if self.path is None and not self.name else LargeBytes(self.read())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle as little as will find the bytes again: a name on the cluster, or a path, or else the bytes."""
        if self.name:
            return named, (self.name,)
        if self.path is not None:
            return LargeBytes, (None, self.path, self.link)
        if int(protocol) >= 5:
            return LargeBytes, (pickle.PickleBuffer(memoryview(self.content).toreadonly()),)
        return LargeBytes, (bytes(self.content),)


@entry_point
def named(name: str) -> LargeBytes:
    large = LargeBytes()
    large.name = name
    return large


def instances_of(kind: str) -> list[Any]:
    """Return this process's `Worker`s or `Scheduler`s. Dask has no public way to them while it unpickles a task."""
    return list(getattr(getattr(sys.modules.get("distributed"), kind, None), "_instances", ()))


def _content_on_cluster(name: str) -> Any:
    """Find a large value's bytes in this process's Dask worker or scheduler.

    The kernel registers each large value as a plugin, which Dask gives to every worker once, even a late one.
    """
    for worker in instances_of("Worker"):
        if name in worker.plugins:
            return worker.plugins[name].content
    for scheduler in instances_of("Scheduler"):
        if name in scheduler.worker_plugins:
            return pickle.loads(scheduler.worker_plugins[name]).content
    raise NotPortableError("a large value from the notebook is no longer on the cluster; submit the task again")


class _NamelessFile:
    """A temporary file with no name, which holds a cluster's value so that it can be mapped.

    It stays open while a `LargeBytes` refers to it, and leaves nothing behind if the process is killed.
    """

    file: Any = None

    def __init__(self, content: Any) -> None:
        import tempfile  # few workers need it

        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.write(content)
        self.file.flush()

    def __del__(self) -> None:
        if self.file is not None:
            with contextlib.suppress(OSError):
                self.file.close()


class _Mappings(InheritedState):
    """Counts the files that this process has mapped, so that they never use up its descriptors."""

    def __init__(self) -> None:
        self._open: list[weakref.ref[mmap.mmap]] = []
        self.files: WeakValues[str, _NamelessFile] = WeakValues()  # by the name of a cluster's value

    def map(self, descriptor: int, access: int) -> Any:
        """Map a whole file. Return None if there are too many already; the caller then makes a copy in memory."""
        if sys.version_info >= (3, 13) and sys.platform != "win32":
            return mmap.mmap(descriptor, 0, access=access, trackfd=False)
        self._open = [each for each in self._open if each() is not None]
        if len(self._open) >= _MOST_MAPPINGS and sys.platform != "win32":
            return None
        mapping = mmap.mmap(descriptor, 0, access=access)
        self._open.append(weakref.ref(mapping))
        return mapping


class _UsedLinks(ProcessState):
    """Deletes the links of messages that have been read.

    Windows deletes no link while any process has the file open, so one that stays is tried again with later ones.
    """

    def __init__(self) -> None:
        self._left: deque[str] = deque()

    def remove(self, path: str) -> None:
        self._left.append(path)
        for _ in range(min(len(self._left), 3)):
            with contextlib.suppress(IndexError, OSError):  # another thread has taken the rest; or it has gone
                path = self._left.popleft()
                try:
                    os.unlink(path)
                except PermissionError:
                    self._left.append(path)


def padded(sections: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """Yield the pieces of each section in turn, with padding so that each section starts on an aligned offset."""
    offset = 0
    for section in sections:
        if gap := -offset % _ALIGNMENT:
            yield bytes(gap)
        yield from section
        offset += gap + sum(len(piece) for piece in section)


def split(data: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    """Undo `padded`."""
    sections, offset = [], 0
    for size in sizes:
        offset += -offset % _ALIGNMENT
        sections.append(data[offset : offset + size])
        offset += size
    return sections
