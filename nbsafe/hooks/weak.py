"""Tables of weak references that run no Python code when an object dies.

`weakref.WeakValueDictionary` and `weakref.finalize` run a callback. If the stop button's KeyboardInterrupt lands in
it, Python prints "Exception ignored in", and the cell runs on. These tables drop dead entries as they are used instead.
"""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakValues(Generic[K, V]):
    """Like `weakref.WeakValueDictionary`. Dead entries are dropped each time that the table has doubled."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}
        self._next_purge = 32

    def __setitem__(self, key: K, value: V) -> None:
        self._references[key] = weakref.ref(value)
        if len(self._references) > self._next_purge:
            for each, reference in list(self._references.items()):
                if reference() is None and self._references.get(each) is reference:
                    self._references.pop(each, None)
            self._next_purge = 32 + 2 * len(self._references)

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __contains__(self, key: K) -> bool:
        return self.get(key) is not None

    def pop(self, key: K) -> V | None:
        reference = self._references.pop(key, None)
        return None if reference is None else reference()

    def items(self) -> list[tuple[K, V]]:
        return [(key, value) for key, each in list(self._references.items()) if (value := each()) is not None]

    def values(self) -> list[V]:
        return [value for _, value in self.items()]


class WeakKeys(Generic[V]):
    """Like `weakref.WeakKeyDictionary`, but by identity. A dead key's value goes at the next `items` or assignment."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], V]] = {}

    def __setitem__(self, key: object, value: V) -> None:
        self.items()  # drops dead keys
        self._entries[id(key)] = (weakref.ref(key), value)

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def items(self) -> list[tuple[object, V]]:
        """The entries whose keys are alive. It drops the others as it goes."""
        alive = []
        for identity, (reference, value) in list(self._entries.items()):
            if (key := reference()) is None:
                self._entries.pop(identity, None)
            else:
                alive.append((key, value))
        return alive
