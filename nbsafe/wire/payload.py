"""The bytes of a large value: in a temporary file for local workers, in the pickle for everyone else."""

from __future__ import annotations

import contextlib
import mmap
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

LARGE = 64 * 1024
_ALIGNMENT = 64  # arrays are used in place, and vector instructions want them aligned


class Payload:
    def __init__(self, content: Any = None, path: str | None = None) -> None:
        self._content = content
        self.path = path

    def writable_copy(self) -> memoryview:
        """A file is mapped copy-on-write: workers share its pages until they write to them."""
        self.hold()
        if self.path is not None:
            with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return memoryview(bytearray(self._content))

    def hold(self) -> None:
        """Keeps the bytes readable after the kernel deletes the file, for whatever this process pickles later."""
        if self._content is None and self.path is not None:
            with open(self.path, "rb") as file:
                self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def without_file(self) -> Payload:
        self.hold()
        return self if self.path is None else Payload(self._content)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if self.path is not None:
            return Payload, (None, self.path)
        if int(protocol) >= 5:
            return Payload, (pickle.PickleBuffer(memoryview(self._content).toreadonly()),)
        return Payload, (bytes(self._content),)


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
