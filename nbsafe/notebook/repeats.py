"""Finds the statements that would change data a second time if a cell were run again, as `X /= 255` would.

JupyterLab's button runs the warned cell, and asks the user first if there is any such statement. This only reads
source, so it may ask needlessly; the answer decides nothing else.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from nbsafe.definitions.parts import ATOMS, is_code, is_instance, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import MUTATORS, changes, dotted_name, effects_in
from nbsafe.definitions.source.inputs import names_read_at_once

# Methods that change their object, even where their result is used.
_CHANGING_METHODS = MUTATORS | {"pop", "popleft", "popitem", "fit", "partial_fit", "step", "execute", "write"}
_READING_METHODS = frozenset({"describe", "head", "hist", "info", "plot", "show", "summary", "savefig", "to_csv"})
_READING_FUNCTIONS = frozenset({"display", "help", "pprint", "print"})
# Calling into these changes none of the user's data: they draw, log, or run the parallel call itself.
_READING_PACKAGES = frozenset(
    {"IPython", "concurrent", "distributed", "joblib", "logging", "loky", "matplotlib", "multiprocess"}
    | {"multiprocessing", "pathos", "plotly", "seaborn"}
)


def repeated_changes(cell: Cell, namespace: Mapping[str, object]) -> list[ast.stmt]:
    """Those of the cell's statements that have run, and that change something which the cell did not make."""
    flow = _Flow(namespace)
    last = cell.tree.body[-1:]
    found = []
    for statement in sorted(statements.in_scope(cell.tree.body), key=lambda each: (each.lineno, each.col_offset)):
        is_displayed = statement in last and isinstance(statement, ast.Expr)
        if flow.changes_outside_data(statement, is_displayed=is_displayed) and _has_run(statement, cell):
            found.append(statement)
        flow.bind(statement)
    return found


def _has_run(statement: ast.stmt, cell: Cell) -> bool:
    """Whether the cell got past the statement before it stopped."""
    stop = cell.stopped_at
    if stop is None or (statement.end_lineno or 0) < stop:
        return True
    # In the loop that stopped, an earlier pass may have run it.
    loops = (each for each in statements.in_scope(cell.tree.body) if isinstance(each, ast.For | ast.While))
    spans = (range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops)
    return any(stop in lines and statement.lineno in lines for lines in spans)


class _Flow:
    """Follows the values that a cell takes from outside through its assignments, from top to bottom."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self._namespace = namespace
        self._derived_from: dict[str, set[str]] = {}  # for each name that the cell has bound: the outside names
        self._aliases: set[str] = set()  # those among them that may be an outside value itself, or a view of one

    def bind(self, statement: ast.stmt) -> None:
        """Notes where the names that the statement binds get their values from."""
        for targets, value in _bindings(statement):
            sources, root = self._sources_of(value), dotted_name(value)[:1]
            is_alias = bool(root) and self._is_outside(root[0])
            for name in targets:
                self._derived_from[name] = sources
                (self._aliases.add if is_alias else self._aliases.discard)(name)

    def changes_outside_data(self, statement: ast.stmt, *, is_displayed: bool) -> bool:
        """Whether the statement changes a value from outside. `is_displayed` says that the cell shows its value."""
        if isinstance(statement, statements.SCOPES):
            return False
        for targets, value in _bindings(statement):
            if not self._sources_of(value).isdisjoint(targets):  # `X = X / 255`, perhaps by way of other names
                return True
        if isinstance(statement, ast.AugAssign):
            return any(map(self._is_outside, dotted_name(statement.target)[:1]))
        if isinstance(statement, ast.Assign | ast.Delete):
            is_constant = isinstance(getattr(statement, "value", None), ast.Constant)  # the same again does no harm
            stores = [each for target in statement.targets for each in effects_in(target) if each.kind != "name"]
            if not is_constant and any(self._is_outside_data(each.names[0]) for each in stores):
                return True
        own_parts = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr | ast.withitem)]
        calls = [node for part in own_parts for node in ast.walk(part) if isinstance(node, ast.Call)]
        discarded = statement.value if isinstance(statement, ast.Expr) and not is_displayed else None
        return any(self._call_changes_data(call, is_for_effect=call is discarded) for call in calls)

    def _call_changes_data(self, call: ast.Call, *, is_for_effect: bool) -> bool:
        """`is_for_effect` says that its result is thrown away."""
        callee = dotted_name(call.func)
        if not callee or callee[-1] in _READING_FUNCTIONS or self._package_of(callee[0]) in _READING_PACKAGES:
            return False
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if callee[-1] == "open":
            return any(isinstance(each, ast.Constant) and each.value in ("a", "ab", "a+") for each in arguments)
        function: Any = self._namespace.get(callee[0])
        if is_notebook_function(function) and changes(function.__code__).changed.difference(self._derived_from):
            return True
        is_for_effect |= any(keyword.arg in ("inplace", "out") for keyword in call.keywords)
        if len(callee) > 1 and self._is_outside_data(callee[0]):
            return callee[-1] in _CHANGING_METHODS or (is_for_effect and callee[-1] not in _READING_METHODS)
        roots = [name for each in arguments for name in dotted_name(each)[:1]]
        return is_for_effect and any(map(self._is_outside_data, roots))  # as in `np.random.shuffle(X)`

    def _sources_of(self, value: ast.expr) -> set[str]:
        return {source for name in names_read_at_once([value]) for source in self._derived_from.get(name, {name})}

    def _is_outside(self, name: str) -> bool:
        return name not in self._derived_from or name in self._aliases

    def _is_outside_data(self, name: str) -> bool:
        value = self._namespace.get(name)
        return self._is_outside(name) and type(value) not in ATOMS and not is_code(value)

    def _package_of(self, name: str) -> str:
        value = self._namespace.get(name)
        if is_instance(value, ModuleType):
            module = own_variables(value).get("__name__")
        else:
            module = getattr(value if is_code(value) else type(value), "__module__", "")
        return str(module).partition(".")[0]


def _bindings(statement: ast.stmt) -> list[tuple[list[str], ast.expr]]:
    """The names that the statement binds afresh, each time with the expression that they get their values from."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    match statement:
        case ast.Assign(targets=targets, value=value):
            pairs = [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.For(target=target, iter=value):
            pairs = [(target, value)]
        case ast.With(items=items):
            pairs = [(item.optional_vars, item.context_expr) for item in items if item.optional_vars]
        case ast.FunctionDef() | ast.ClassDef() | ast.Import() | ast.ImportFrom():
            return [(statements.bound_names(statement), ast.Constant(None))]
    return [(statements.bound_names(ast.Expr(target)), value) for target, value in pairs]
