"""The bytes of a large pickle: in a temporary file for local workers, and in the outer pickle for everyone else."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from nbsafe.entry_points import entry_point

LARGE = 64 * 1024
_ALIGNMENT = 64  # arrays are used in place, and vector instructions want them aligned


@entry_point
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
        return memoryview(_files().read(self.path, self.link, is_writable=True))

    def read(self) -> Any:
        if self.content is not None:
            return self.content
        if not self.name:
            return _files().read(self.path, self.link, is_writable=False)
        from nbsafe.snapshot.files import cluster_bytes

        return cluster_bytes.content_of(self.name)

    def hold(self) -> None:
        """Keeps the bytes readable after the file has gone."""
        self.content = self.read()

    def release(self) -> None:
        """Its message has been read."""
        if self.link and self.path is not None:
            _files().ReadLinks.here().remove(self.path + self.link)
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


def _files() -> Any:
    """Imported late, as most workers never get a large value."""
    from nbsafe.snapshot.files import large_files

    return large_files


@entry_point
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
