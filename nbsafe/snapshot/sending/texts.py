"""Finds the globals that a task names only inside strings, as the sender builds a snapshot.

A string is read only where something is seen that would evaluate it: the built-in `eval`, `exec` or `globals`, a
formula library, or pandas. It may be a constant of the task, or the value of a global that the task reads. It may also
be an argument; those are taken from the cells' source, so that no call has to look through its arguments' strings.
"""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions.parts import is_instance, own_variables
from nbsafe.definitions.source import strings
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.definitions.source.cell import Cell
from nbsafe.hooks.state import InheritedState

_FORMULA_PACKAGES = ("statsmodels", "patsy", "formulaic", "formulae")
_FORMULA_MODULES = ("statsmodels.formula", "patsy", "formulaic")
_FORMULA_ATTRIBUTES = frozenset({"from_formula", "formula"})
_MATRIX_BUILDERS = frozenset({"dmatrix", "dmatrices", "model_matrix"})  # their formulas need no "~"


class _CellStrings(InheritedState):
    """The names in all the queries and formulas that the notebook's cells spell out."""

    def __init__(self) -> None:
        self.unread: list[Cell] = []
        self.in_queries: set[str] = set()
        self.in_formulas: set[str] = set()

    def catch_up(self) -> _CellStrings:
        while self.unread:
            for text in _strings_in(self.unread.pop().tree):
                self.in_queries.update(strings.names_in_query(text))
                if strings.is_a_formula(text):
                    self.in_formulas.update(strings.words_in(text))
        return self


def note(cell: Cell) -> None:
    """Called for each cell. It is parsed only if some task turns out to be given a query or a formula."""
    if "@" in cell.raw or "~" in cell.raw:
        _CellStrings.here().unread.append(cell)


def _strings_in(tree: ast.AST) -> Iterator[str]:
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(str(part.value) if isinstance(part, ast.Constant) else "_" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


class NamesInStrings:
    """For some code, and the values of the globals that it spells out."""

    def __init__(self, usage: Usage, values: list[object], namespace: dict[str, Any]) -> None:
        self._usage, self._values = usage, values
        self._texts = [*usage.strings, *(text for value in values for text in strings.texts_in(value))]
        # The notebook may have a function of its own that is called `eval`.
        evaluators = strings.EVALUATORS.intersection(usage.spelled)
        self.evaluates = any(namespace.get(name, vars(builtins)[name]) is vars(builtins)[name] for name in evaluators)
        self.entry_points = list(filter(None, map(strings.entry_point_in, self._texts)))
        self._has_formula = any(map(strings.is_a_formula, self._texts))
        self.is_given_formula = not self._has_formula and self._calls_formula_library()

    def in_own_strings(self) -> list[str]:
        """Those in the code's constants, and in the strings that its globals hold."""
        names = list(self.entry_points)
        for text in self._texts:
            if self.evaluates or self._is_evaluated_by_library(text):
                names += strings.words_in(text)
            elif self._usage.runs_queries:
                names += strings.names_in_query(text)
        return names

    def in_arguments(self) -> list[str]:
        """Those that a query or a formula could name, if the code may be given one."""
        names: set[str] = set()
        if self._usage.runs_queries and "pandas" in sys.modules:
            names |= _CellStrings.here().catch_up().in_queries
        if self.is_given_formula:
            names |= _CellStrings.here().catch_up().in_formulas
        return sorted(names)

    def _is_evaluated_by_library(self, text: str) -> bool:
        """Whether the text is a formula, or an expression for `pandas.eval` or numexpr, whose words are all names."""
        usage = self._usage
        if self._has_formula and self._has_formula_library():
            # An f-string comes in pieces, and only one of them has the "~".
            return strings.is_a_formula(text) or (text in usage.strings and strings.has_operator(text))
        is_pandas_eval = usage.runs_queries and "eval" in usage.attributes and "pandas" in self._modules()
        is_evaluating = is_pandas_eval or "numexpr" in self._modules() or usage.attributes & _MATRIX_BUILDERS
        return bool(is_evaluating) and strings.has_operator(text)

    def _modules(self) -> list[object]:
        return [own_variables(value).get("__name__") for value in self._values if is_instance(value, ModuleType)]

    def _has_formula_library(self) -> bool:
        """Whether the kernel has imported one, or the code does so itself."""
        is_imported = not sys.modules.keys().isdisjoint(_FORMULA_PACKAGES)
        return is_imported or any(name.startswith(_FORMULA_PACKAGES) for name in self._usage.attributes)

    def _calls_formula_library(self) -> bool:
        """Whether the code calls something that looks up a formula's names in its caller's globals."""
        if sys.modules.keys().isdisjoint(_FORMULA_PACKAGES):
            return False
        homes = [*self._modules(), *(each.__module__ for each in self._values if type(each) is FunctionType)]
        # statsmodels' `ols` is the bound method `OLS.from_formula`.
        methods = [getattr(each, "__name__", "") for each in self._values if type(each) is MethodType]
        is_named = not _FORMULA_ATTRIBUTES.isdisjoint([*methods, *self._usage.attributes])
        return is_named or any(str(home).startswith(_FORMULA_MODULES) for home in homes)
