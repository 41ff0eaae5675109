"""Small values as source text."""

from __future__ import annotations

import ast
import enum
import math
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any

_MOST_ITEMS = 500
_LONGEST_TEXT = 10_000


def literal(value: object) -> str | None:
    """None unless the text evaluates, with no imports, to an equal value of the same type."""
    pending: list[Any] = [value]
    for each in pending:
        kind = type(each)
        if kind in (list, tuple, set, frozenset, dict):
            if len(pending) + len(each) > _MOST_ITEMS:
                return None  # this also ends a cycle
            pending += [*each, *each.values()] if kind is dict else each
        elif not _is_simple(each):
            return None
    return repr(value)


def _is_simple(value: Any) -> bool:
    kind = type(value)
    if kind in (str, bytes):
        return len(value) <= _LONGEST_TEXT
    if kind in (float, complex):  # the text of a complex number can lose the sign of a zero
        is_finite = math.isfinite(value.real) and math.isfinite(value.imag)
        return is_finite and (kind is float or repr(ast.literal_eval(repr(value))) == repr(value))
    return value is None or kind in (bool, range) or (kind is int and value.bit_length() < 1000)


def expression(value: Any, name_of: Callable[[object], str | None], depth: int = 0) -> str | None:
    """Like `literal`, for more types. `name_of` gives the name of a function, class or module, if it can have one."""

    def call(function: object, *arguments: object) -> str | None:
        name, texts = name_of(function), [expression(each, name_of, depth + 1) for each in arguments]
        return f"{name}({', '.join(map(str, texts))})" if name and None not in texts else None

    kind, numpy = type(value), sys.modules.get("numpy")
    if (text := literal(value) or name_of(value)) or depth > 5:
        return text
    if kind in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        texts = [
            expression(each, name_of, depth + 1) for each in ([*value, *value.values()] if kind is dict else value)
        ]
        if None in texts:
            return None
        if kind is dict:
            return (
                "{" + ", ".join(f"{key}: {item}" for key, item in zip(texts, texts[len(value) :], strict=False)) + "}"
            )
        items = ", ".join(map(str, texts))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind is float:
        return f'float("{value}")'
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        return (name := name_of(kind)) and f"{name}.{value.name}"
    if isinstance(value, pathlib.Path):
        return call(pathlib.Path, value.as_posix())
    if kind is re.Pattern:
        return call(re.compile, value.pattern, *filter(None, [value.flags & ~re.UNICODE.value]))
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        return call(kind, value.item())
    return None
