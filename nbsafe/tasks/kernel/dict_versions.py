"""Sees that some dicts are unchanged without reading them, which at every `submit` would slow a loop by a tenth.

Private: up to 3.13, CPython keeps a number in each dict, and renews it at every change (PEP 509). Only C code is meant
to read it, so this first tries it on a dict of its own. Where that fails, the caller reads the dicts.
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from nbsafe.tasks.settings import Check

_OFFSET = object.__basicsize__ + struct.calcsize("n")  # after the object's header and the number of items
_SIZE = 8


def untouched_since_now(containers: Sequence[Any]) -> Check:
    """A check that none of these dicts has been written to, and that the lists among them hold what they do now."""
    views = [_version_of(each) for each in containers if isinstance(each, dict)]
    lists = [each for each in containers if not isinstance(each, dict)]
    versions = Check.of_result(b"".join, views)
    return Check.of_all([versions, Check(repeat(lists), list(map(list, lists)))])


def _version_of(table: dict[Any, Any]) -> Any:
    import ctypes

    version: Any = (ctypes.c_char * _SIZE).from_address(id(table) + _OFFSET)
    version.owner = table  # whose memory must outlast this
    return version


@functools.cache
def are_readable() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return False
    table = {"key": 0}
    changes: list[Callable[[], object]] = [
        lambda: table.__setitem__("key", 1),
        lambda: table.update(key=2),
        lambda: table.setdefault("other", 3),
        lambda: table.pop("other"),
        table.clear,
    ]
    for change in changes:
        try:
            is_untouched = untouched_since_now([table]).holds
        except Exception:  # there is no ctypes, or an audit hook forbids this
            return False
        before = is_untouched()
        change()
        if not before or is_untouched():
            return False
    return True
