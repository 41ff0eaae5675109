"""Small values as source."""

from __future__ import annotations

import enum
import functools
import pathlib
import re
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

from nbsafe.notebook.magics.export.source_text import is_name
from nbsafe.notebook.magics.export.values import SHAREABLE
from nbsafe.notebook.recording.literals import literal

_MOST_ITEMS = 500
_DEEPEST = 20


class _NotSource(Exception):
    pass


def expression(value: object, name_of: Callable[[object], str | None], shared: Container[int]) -> str | None:
    """Text that gives an equal value, or None.

    `name_of` spells a function or class, if the module can. `shared` has the ids of objects that another value holds
    too, which source would make into two.
    """
    try:
        return _Writer(name_of, shared).write(value, 0)
    except _NotSource:
        return None


class _Writer:
    def __init__(self, name_of: Callable[[object], str | None], shared: Container[int]) -> None:
        self._name_of, self._shared = name_of, shared
        self._seen: set[int] = set()
        self._items = 0

    def write(self, value: Any, depth: int) -> str:
        self._items += 1
        if name := self._name_of(value):
            return name
        if self._items > _MOST_ITEMS or depth > _DEEPEST or id(value) in self._seen or id(value) in self._shared:
            raise _NotSource
        if type(value) in SHAREABLE:
            self._seen.add(id(value))
        return self._container(value, depth + 1) or self._scalar(value, depth + 1)

    def _each(self, values: Iterable[object], depth: int) -> list[str]:
        return [self.write(each, depth) for each in values]

    def _call(self, function: object, *arguments: str) -> str:
        if (name := self._name_of(function)) is None:
            raise _NotSource
        return f"{name}({', '.join(arguments)})"

    def _container(self, value: Any, depth: int) -> str | None:
        kind = type(value)
        if kind is list:
            return f"[{', '.join(self._each(value, depth))}]"
        if kind is tuple:
            return f"({', '.join(self._each(value, depth))}{',' * (len(value) == 1)})"
        if kind is dict:
            return "{" + ", ".join(": ".join(self._each(pair, depth)) for pair in value.items()) + "}"
        if kind in (set, frozenset):
            items = ["{" + ", ".join(sorted(self._each(value, depth))) + "}"] if value else []
            return items[0] if items and kind is set else self._call(kind, *items)
        if kind is functools.partial and not vars(value) and all(map(is_name, value.keywords)):
            named = [f"{name}={self.write(each, depth)}" for name, each in value.keywords.items()]
            return self._call(kind, *self._each([value.func, *value.args], depth), *named)
        return None

    def _scalar(self, value: Any, depth: int) -> str:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is range:
            return self._call(range, *self._each([value.start, value.stop, value.step][: 2 + (value.step != 1)], depth))
        if (text := literal(value)) is not None:
            return text
        if kind is float:
            return self._call(float, f'"{value}"')
        if kind is object:
            return self._call(object)
        if isinstance(value, enum.Enum) and value.name in kind.__members__ and is_name(value.name):
            return f"{self.write(kind, depth)}.{value.name}"
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):
            return self._call(pathlib.Path, repr(value.as_posix()))
        if kind is re.Pattern:
            flags = value.flags & ~re.UNICODE.value
            return self._call(re.compile, *self._each([value.pattern, *filter(None, [flags])], depth))
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return self._call(kind, self.write(value.item(), depth))
        raise _NotSource
