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
from nbsafe.hooks.state import InheritedState

LARGE = 64 * 1024  # bytes
_ALIGNMENT = 64  # arrays are used in place, and vector instructions want them aligned
_WORTH_MAPPING = 1024 * 1024
_MOST_MAPPINGS = 32  # before Python 3.13 each holds a descriptor, and macOS allows 256 of those


class MappedPickle(mmap.mmap):
    """The mapping of a large pickle. An array in it is not shared memory: no other process sees its writes."""


@entry_point
class LargeBytes:
    """Bytes that are in memory (`content`), in a temporary file (`path`), or on a cluster (`name`).

    `link` is the suffix of a second name for the file, made for one message. It keeps the file until that is read.
    """

    def __init__(self, content: Any = None, path: str | None = None, link: str = "", name: str = "") -> None:
        self.content, self.path, self.link, self.name = content, path, link, name

    def read(self) -> Any:
        """Return the bytes, wherever they are, as a buffer that the caller must not write to."""
        if self.content is not None:
            return self.content
        return _plugin_named(self.name).content if self.name else self._read_file(mmap.ACCESS_READ)

    def writable_copy(self) -> memoryview:
        """Return the bytes as a private buffer, in which the loaded arrays can lie and be written to.

        A file of 1 MiB or more is mapped copy-on-write if it can be: workers share its pages until they write to them.
        """
        if self.content is None and self.path is not None:
            return memoryview(self._read_file(mmap.ACCESS_COPY))
        if self.content is None and len((plugin := _plugin_named(self.name)).content) >= _WORTH_MAPPING:
            with contextlib.suppress(OSError):  # such as a full disk
                return memoryview(_map(_file_of(plugin), mmap.ACCESS_COPY) or bytearray(plugin.content))
        return memoryview(bytearray(self.read()))

    def _read_file(self, access: int) -> Any:
        """Map the file, or read it if it is small or cannot be mapped. A message's link is used if it is there."""
        link = self.link if self.link and os.path.exists(f"{self.path}{self.link}") else ""
        with patiently(lambda: open(f"{self.path}{link}", "rb")) as file:  # another reader may be deleting its own link
            size = os.fstat(file.fileno()).st_size
            may_map = size >= _WORTH_MAPPING and not (link and sys.platform == "win32")  # it could not be deleted
            if not (content := _map(file, access) if may_map else None):
                file.readinto(content := bytearray(size))
            return content

    def hold(self) -> None:
        """Keep the bytes readable after the file has gone."""
        self.content = self.read()

    def release(self) -> None:
        """Remove the link, as its message has been read.

        Windows deletes no link while any process has the file open, so one that stays is tried again with later ones.
        """
        if self.link:
            links = _Files.here().used_links
            links.append(f"{self.path}{self.link}")
            self.link = ""
            for _ in range(min(len(links), 3)):
                with contextlib.suppress(IndexError, OSError):  # another thread has taken the rest; or it has gone
                    try:
                        os.unlink(path := links.popleft())
                    except PermissionError:
                        links.append(path)

    def whole(self) -> LargeBytes:
        """Return the same bytes in a form that any machine can read."""
        return self if self.path is None and not self.name else LargeBytes(self.read())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle as little as will find the bytes again: a name on the cluster, or a path, or else the bytes."""
        if self.name:
            return named, (self.name,)
        if self.path is not None:
            return LargeBytes, (None, self.path, self.link)
        view = memoryview(self.content).toreadonly()
        return LargeBytes, (pickle.PickleBuffer(view) if int(protocol) >= 5 else bytes(self.content),)


@entry_point
def named(name: str) -> LargeBytes:
    return LargeBytes(name=name)


def instances_of(kind: str) -> list[Any]:
    """Return this process's `Worker`s or `Scheduler`s. Dask has no public way to them while it unpickles a task."""
    return list(getattr(getattr(sys.modules.get("distributed"), kind, None), "_instances", ()))


def _plugin_named(name: str) -> Any:
    """Find the plugin whose `content` is a large value, in this process's Dask worker or scheduler.

    The kernel registers each large value as a plugin, which Dask gives to every worker once, even a late one.
    """
    for worker in instances_of("Worker"):
        if name in worker.plugins:
            return worker.plugins[name]
    for scheduler in instances_of("Scheduler"):
        if name in scheduler.worker_plugins:
            return pickle.loads(scheduler.worker_plugins[name])
    raise NotPortableError("a large value from the notebook is no longer on the cluster; submit the task again")


def _file_of(plugin: Any) -> Any:
    """Give a file with a plugin's content, written once. It has no name, so nothing is left if the process is killed.

    Each of a Dask worker's threads loads its own copy of a value. Mapped from one file, they share its pages.
    """
    if not hasattr(plugin, "file"):
        import tempfile  # few workers need it

        weakref.finalize(plugin, (file := tempfile.TemporaryFile()).close)  # noqa: SIM115
        file.write(plugin.content)
        file.flush()
        plugin.file = file
    return plugin.file


class _Files(InheritedState):
    def __init__(self) -> None:
        self.mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self.used_links: deque[str] = deque()  # that are yet to be deleted


def _map(file: Any, access: int) -> Any:
    """Map a whole file. Return None if that might use up this process's descriptors; the caller then makes a copy."""
    if sys.version_info >= (3, 13) and sys.platform != "win32":
        return MappedPickle(file.fileno(), 0, access=access, trackfd=False)
    if len(_Files.here().mappings) >= _MOST_MAPPINGS and sys.platform != "win32":
        return None
    _Files.here().mappings.add(mapping := MappedPickle(file.fileno(), 0, access=access))
    return mapping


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
