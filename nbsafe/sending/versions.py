"""Tells one state of a value from the next, so that a worker keeps its copy until the kernel's changes."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING

from nbsafe.wire.payload import LARGE

if TYPE_CHECKING:
    from nbsafe.pickling.values import Packed

_clock = itertools.count(1)


class Version:
    """The content's digest, the object's identity, and how often the name was bound again to look the same."""

    def __init__(self, text: str, value: object, packed: Packed | None) -> None:
        self.text = text
        self.since = next(_clock)
        self.identity = id(value)
        self.is_large = packed is not None and packed.size >= LARGE
        self.keeps: object = None  # its temporary file, for the next task
        self.reusable: Packed | None = None  # the pickle of a value that cannot change
        try:
            self._value: object = weakref.ref(value)
        except TypeError:
            self._value = None if self.is_large else [value]  # held, so that no other object gets its id

    def is_of(self, value: object) -> bool:
        is_gone = isinstance(self._value, weakref.ref) and self._value() is None
        return id(value) == self.identity and not is_gone


class Versions:
    def __init__(self) -> None:
        self.latest: dict[str, Version] = {}
        self._rebindings: dict[str, int] = {}

    def count_rebinding(self, key: str) -> None:
        self._rebindings[key] = self._rebindings.get(key, 0) + 1

    def observe(self, key: str, value: object, packed: Packed | None, *, by_content: bool = False) -> Version:
        last = self.latest.get(key)
        if last is not None and id(value) == last.identity and not last.is_of(value):
            self.count_rebinding(key)
        identity = 0 if by_content else id(value)
        text = f"{packed.digest}:{identity:x}:{self._rebindings.get(key, 0)}" if packed else "absent"
        if last is None or last.text != text:
            last = self.latest[key] = Version(text, value, packed)
        return last


def same_object(one: str, other: str) -> bool:
    return one.partition(":")[2] == other.partition(":")[2]
