"""Which globals a piece of compiled code uses when its functions are called."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Collection
from types import CodeType
from typing import NamedTuple

_CO_OPTIMIZED = 1  # set for functions; clear for modules and class bodies
_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_CLASS_BODY_READS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ANY_NAME = frozenset({"eval", "exec", "globals"})
_LONGEST_EXPRESSION = 10_000


class Usage(NamedTuple):
    reads: tuple[str, ...]  # includes the writes
    attributes: frozenset[str]
    computes_names: bool  # through `globals()` or `eval`


@functools.lru_cache(maxsize=512)
def usage_of(code: CodeType) -> Usage:
    reads: dict[str, None] = {}
    attributes: set[str] = set()
    pending = [(code, False)]
    while pending:
        current, in_function = pending.pop()
        in_function = in_function or bool(current.co_flags & _CO_OPTIMIZED)
        pending += [(inner, in_function) for inner in current.co_consts if isinstance(inner, CodeType)]
        attributes.update(current.co_names)
        if not in_function:
            continue
        for step in dis.get_instructions(current):
            if step.opname in _GLOBAL_USES or step.opname in _CLASS_BODY_READS:
                reads[step.argval] = None
        for text in [each for each in current.co_consts if isinstance(each, str)]:
            reads.update(dict.fromkeys(names_in_text(text, current.co_names)))
    names = tuple(name for name in reads if name not in ("__name__", "__builtins__"))
    return Usage(names, frozenset(attributes), not _ANY_NAME.isdisjoint(reads))


def names_in_text(text: str, attributes: Collection[str]) -> list[str]:
    """The globals that a string may name, in code that uses these attributes and builtins."""
    if not _ANY_NAME.isdisjoint(attributes):
        return re.findall(r"[^\W\d]\w*", text[:_LONGEST_EXPRESSION])
    if "query" in attributes:  # pandas: frame.query("height > @LIMIT")
        return re.findall(r"@([^\W\d]\w*)", text[:_LONGEST_EXPRESSION])
    return []
