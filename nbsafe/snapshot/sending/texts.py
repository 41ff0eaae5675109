"""The globals that the notebook's queries and formulas name, for a task that is given one as an argument.

They are read from the cells, so that no call has to look through its arguments' strings.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nbsafe.definitions.source.cell import Cell
from nbsafe.hooks.state import InheritedState

if TYPE_CHECKING:  # `%load_ext` imports this file, and reads no code
    from nbsafe.definitions.source.bytecode import Usage


class _Named(InheritedState):
    def __init__(self) -> None:
        self.unread: list[Cell] = []
        self.in_queries: set[str] = set()
        self.in_formulas: set[str] = set()


def note(cell: Cell) -> None:
    if "@" in cell.raw or "~" in cell.raw:
        _Named.here().unread.append(cell)


def names_in_given_texts(usage: Usage, *, is_given_formula: bool) -> list[str]:
    is_given_query = "pandas" in sys.modules and not usage.attributes.isdisjoint(("query", "eval"))
    if not (is_given_query or is_given_formula):
        return []
    from nbsafe.definitions.source.bytecode import is_a_formula, names_in_query, names_in_text

    named = _Named.here()
    while named.unread:
        for text in _strings_in(named.unread.pop().tree):
            named.in_queries.update(names_in_query(text))
            named.in_formulas.update(names_in_text(text, (), is_formula=True) if is_a_formula(text) else ())
    return sorted((named.in_queries if is_given_query else set()) | (named.in_formulas if is_given_formula else set()))


def _strings_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(str(part.value) if isinstance(part, ast.Constant) else "_" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
