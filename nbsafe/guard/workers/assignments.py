"""The statements by which the notebook changes something that belongs to an imported module."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import MUTATORS, changes
from nbsafe.guard.objects import (
    MISSING,
    attributes,
    is_a,
    is_from_notebook,
    is_user_module,
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.sources import Place, Sources

# Workers are given the kernel's `sys.path` and `os.environ` as they start.
PASSED_ON = frozenset({"sys", "os", "builtins", "__main__"})
_MAY_ASSIGN = re.compile(rf"(?:\.\w+|\])\s*(?::.*|[-+*/|]*)=(?!=)|\.(?:{'|'.join(MUTATORS)})\(|setattr\(")


class Assignment(NamedTuple):
    """`settings.RATE = 2`, `PATHS["raw"] = ...`, `settings.set_rate(2)`"""

    names: tuple[str, ...]  # ("settings", "RATE")
    how: str  # "assign", "in place" or "call"
    line: int
    is_certain: bool  # not under an `if`, in a loop or in a function
    in_function: bool


class Target(NamedTuple):
    module: str
    attribute: str  # dotted, for an attribute of a class

    def value(self) -> object:
        value: object = sys.modules.get(self.module)
        for name in self.attribute.split("."):
            value = attributes(value).get(name, MISSING)
        return value


class Change(NamedTuple):
    target: Target
    assignment: Assignment
    place: Place


def changes_in(sources: Sources, modules: Iterable[str]) -> Iterator[Change]:
    """Changes made through an imported name, as in `PATHS["raw"] = ...`, are found for `modules` alone."""
    homemade = [module for name in modules if is_user_module(module := sys.modules.get(name))]
    owners: dict[int, list[Target]] = {}
    for module in homemade:
        for name, value in attributes(module).items():
            owners.setdefault(id(value), []).append(Target(module.__name__, name))
    for cell in list(sources.cells):
        if homemade or _MAY_ASSIGN.search(cell.raw):
            for assignment in _assignments(cell):
                for target in _targets(assignment, owners):
                    yield Change(target, assignment, Place(cell, assignment.line))


def _dotted(node: ast.expr) -> tuple[tuple[str, ...], bool]:
    """The names in `a.b.c[...]`, and whether there was a subscript."""
    match node:
        case ast.Name(id=name):
            return (name,), False
        case ast.Attribute(value=inner, attr=name):
            names, subscripted = _dotted(inner)
            return (names if subscripted or not names else (*names, name)), subscripted
        case ast.Subscript(value=inner):
            return _dotted(inner)[0], True
    return (), False


@functools.lru_cache(maxsize=10_000)
def _assignments(cell: Cell) -> list[Assignment]:
    found = []
    for statement in cell.tree.body:
        is_certain = not hasattr(statement, "body") or isinstance(statement, ast.With)
        in_function = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    names, subscripted = _dotted(node)
                    how = "in place" if subscripted else "assign"
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(name)), _]):
                    names, how = (*_dotted(owner)[0], name), "assign"
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method))) if method in MUTATORS:
                    names, how = _dotted(receiver)[0], "in place"
                case ast.Expr(value=ast.Call(func=function)):
                    names, how = _dotted(function)[0], "call"
                case _:
                    continue
            if names:
                found.append(Assignment(names, how, node.lineno, is_certain, in_function))
    return found


def _targets(assignment: Assignment, owners: dict[int, list[Target]]) -> Iterator[Target]:
    first, *rest = assignment.names
    obj = notebook().get(first, MISSING)
    while len(rest) > 1 and is_a(obj, ModuleType):
        obj = attributes(obj).get(rest.pop(0), MISSING)
    if assignment.how != "assign" and rest and is_a(obj, ModuleType):
        obj = attributes(obj).get(rest.pop(), MISSING)
    is_plain = assignment.how == "assign" and len(rest) == 1
    if assignment.how == "call":
        if type(obj) is FunctionType and not rest and is_user_module(module := sys.modules.get(module_name(obj))):
            yield from (Target(module.__name__, name) for name in sorted(changes(obj.__code__).changed))
    elif is_a(obj, ModuleType):
        if is_plain and obj.__name__ not in PASSED_ON:
            yield Target(obj.__name__, rest[0])
    elif is_a(obj, type):
        if is_plain and not is_from_notebook(obj):
            yield Target(module_name(obj), f"{own_name(obj)}.{rest[0]}")
    else:  # not for a library, where this is how options are set: see `options`
        yield from owners.get(id(obj), ())
