"""Small values as source text."""

from __future__ import annotations

import math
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
    if kind in (float, complex):
        return math.isfinite(value.real) and math.isfinite(value.imag)
    return value is None or kind in (bool, range) or (kind is int and value.bit_length() < 1000)
