"""Finds the statements by which the notebook has changed something that workers make for themselves.

That is a module, which each worker imports, or an object from a set-up cell, which each worker runs.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import MUTATORS, Effect, changes, effects_in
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
from nbsafe.guard.sources import CellLine, Sources

# Workers are given the kernel's `sys.path` and `os.environ` as they start.
PASSED_ON = frozenset({"sys", "os", "builtins", "__main__"})
# Spares parsing the cells that cannot hold such a statement.
_MAY_ASSIGN = re.compile(rf"(?:\.\w+|\])\s*(?::.*|[-+*/|]*)=(?!=)|\.(?:{'|'.join(MUTATORS)})\(|setattr\(")


class CellEffect(NamedTuple):
    """An assignment or a bare call, as in `settings.RATE = 2` or `settings.set_rate(2)`, and where it stands."""

    effect: Effect
    place: CellLine
    statement: ast.stmt  # the top-level one that holds it

    @property
    def in_function(self) -> bool:
        return isinstance(self.statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)

    @property
    def is_certain(self) -> bool:
        """Whether it runs whenever the cell gets that far, and so is not under an `if`, in a loop or in a function."""
        return not hasattr(self.statement, "body") or isinstance(self.statement, ast.With)


class ModuleAttribute(NamedTuple):
    """Names a variable of a module, such as `settings.RATE`, or an attribute of a class in one."""

    module: str
    attribute: str  # dotted, for an attribute of a class

    def value(self) -> object:
        """What the kernel has there now, or `MISSING`."""
        value: object = sys.modules.get(self.module)
        for name in self.attribute.split("."):
            value = attributes(value).get(name, MISSING)
        return value


class ModuleChange(NamedTuple):
    """A module's attribute, and a statement of the notebook that changes it."""

    target: ModuleAttribute
    cause: CellEffect
    place: CellLine


@functools.lru_cache(maxsize=10_000)
def _effects_of(cell: Cell) -> list[CellEffect]:
    """A cell's bare calls and its changes to attributes and items, by line. Those inside functions are included."""
    found = [
        CellEffect(effect, CellLine(cell, effect.node.lineno), statement)
        for statement in cell.tree.body
        for effect in effects_in(statement)
        if effect.kind != "name"
    ]
    return sorted(found, key=lambda each: each.place.line)


def effects_on_variable(sources: Sources, name: str) -> Iterator[CellEffect]:
    """The assignments and bare calls, outside functions, that begin with this variable since it was last bound."""
    bound = sources.binding_of(name)
    cells = list(sources.cells)
    for cell in cells[cells.index(bound.cell) :] if bound else cells:
        for each in _effects_of(cell) if name in cell.raw else ():
            is_later = bound is None or cell is not bound.cell or each.place.line >= bound.line
            if each.effect.names[0] == name and is_later and not each.in_function:
                yield each


def changes_in(sources: Sources, modules: Iterable[str]) -> Iterator[ModuleChange]:
    """Every change that the cells' source makes to a module, whether or not it has run.

    One that goes through an imported name, as `PATHS["raw"] = ...` does, is found only for the user's own `modules`.
    """
    own_modules = [module for name in modules if is_user_module(module := sys.modules.get(name))]
    holders: dict[int, list[ModuleAttribute]] = {}  # by the id of the value
    for module in own_modules:
        for name, value in attributes(module).items():
            holders.setdefault(id(value), []).append(ModuleAttribute(module.__name__, name))
    for cell in list(sources.cells):
        if own_modules or _MAY_ASSIGN.search(cell.raw):
            for cause in _effects_of(cell):
                yield from (ModuleChange(target, cause, cause.place) for target in _targets(cause.effect, holders))


def _targets(effect: Effect, holders: dict[int, list[ModuleAttribute]]) -> Iterable[ModuleAttribute]:
    """The attributes of modules that one statement changes.

    A call of a function from the user's own module changes the globals that the function's source changes. `holders`
    gives, by an object's id, the attributes of the user's modules that hold it.
    """
    if effect.changed is None:  # `settings.set_rate(2)`
        function, rest = _through_modules(effect.names)
        if type(function) is FunctionType and not rest and is_user_module(sys.modules.get(module_name(function))):
            return [ModuleAttribute(module_name(function), name) for name in sorted(changes(function.__code__).changed)]
        return []
    if effect.kind == "attribute":
        *owner_names, attribute = effect.names
        owner, rest = _through_modules(owner_names)
        if is_a(owner, ModuleType) and not rest:  # `settings.RATE = 2`
            return [] if owner.__name__ in PASSED_ON else [ModuleAttribute(owner.__name__, attribute)]
        if is_a(owner, type):  # `Model.RATE = 2`
            is_imported = not rest and not is_from_notebook(owner)
            return [ModuleAttribute(module_name(owner), f"{own_name(owner)}.{attribute}")] if is_imported else []
    else:
        owner, _ = _through_modules(effect.changed)
    # `PATHS["raw"] = ...`. In a library, this is how options are set, and those are NB306's.
    return [] if is_a(owner, type) or is_a(owner, ModuleType) else holders.get(id(owner), [])


def _through_modules(names: Iterable[str]) -> tuple[object, list[str]]:
    """Follows a dotted name for as long as it leads into modules. Gives where it got to, and the names left over."""
    first, *rest = names
    obj = notebook().get(first, MISSING)
    while rest and is_a(obj, ModuleType):
        obj = attributes(obj).get(rest.pop(0), MISSING)
    return obj, rest
