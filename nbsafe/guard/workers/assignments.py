"""Finds the statements by which the notebook has changed something that workers make for themselves.

That is a module, which each worker imports, or an object from a set-up cell, which each worker runs. This reads the
source of the kernel's cells, so it finds statements whether or not they have run.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import Effect, changes, effects_in
from nbsafe.definitions.source.statements import SCOPES
from nbsafe.guard.objects import MISSING, is_a, is_from_notebook, is_user_module, module_name, notebook, own_name
from nbsafe.guard.sources import CellLine, Sources

# Workers are given the kernel's `sys.path` and `os.environ` as they start.
PASSED_ON = frozenset({"sys", "os", "builtins", "__main__"})


class CellEffect(NamedTuple):
    """An assignment or a bare call, as in `settings.RATE = 2` or `settings.set_rate(2)`, and where it stands."""

    effect: Effect
    place: CellLine
    statement: ast.stmt  # the top-level one that holds it


class ModuleAttribute(NamedTuple):
    """Names a variable of a module, such as `settings.RATE`, or an attribute of a class in one."""

    module: str
    attribute: str  # dotted, for an attribute of a class

    def value(self) -> object:
        """What the kernel has there now, or `MISSING`."""
        value: object = sys.modules.get(self.module)
        for name in self.attribute.split("."):
            value = own_variables(value).get(name, MISSING)
        return value


@functools.lru_cache(maxsize=10_000)
def _effects_of(cell: Cell) -> list[CellEffect]:
    """A cell's bare calls and its changes to attributes and items. Those inside functions are included."""
    effects = [(effect, statement) for statement in cell.tree.body for effect in effects_in(statement)]
    return [CellEffect(each, CellLine(cell, each.node.lineno), top) for each, top in effects if each.kind != "name"]


def effects_on_variable(sources: Sources, name: str) -> Iterator[CellEffect]:
    """The assignments and bare calls, outside functions, that begin with this variable since it was last bound."""
    bound = sources.binding_of(name)
    for cell in sources.cells[sources.cells.index(bound.cell) :] if bound else ():
        for each in _effects_of(cell):
            is_later = bound is None or cell is not bound.cell or each.place.line >= bound.line
            if each.effect.names[0] == name and is_later and not isinstance(each.statement, SCOPES):
                yield each


def module_changes(sources: Sources, modules: Iterable[str]) -> list[tuple[ModuleAttribute, CellEffect]]:
    """Every change that the cells' source makes to a module, oldest first.

    One that goes through an imported name, as `PATHS["raw"] = ...` does, is found only for the user's own `modules`.
    """
    holders: dict[int, list[ModuleAttribute]] = {}
    for module in filter(is_user_module, modules):
        for name, value in list(vars(sys.modules[module]).items()):
            holders.setdefault(id(value), []).append(ModuleAttribute(module, name))
    causes = [cause for cell in list(sources.cells) for cause in _effects_of(cell)]
    return [(target, cause) for cause in causes for target in _targets(cause.effect, holders)]


def _targets(effect: Effect, holders: dict[int, list[ModuleAttribute]]) -> list[ModuleAttribute]:
    """The attributes of modules that one statement changes.

    A call of a function from the user's own module changes the globals that the function's source changes. `holders`
    gives, by an object's id, the attributes of the user's modules that hold it.
    """
    # Follow the dotted name for as long as it leads into modules, but not into an attribute that is being assigned.
    first, *rest = effect.changed or effect.names
    assigned = rest.pop() if effect.kind == "attribute" else None
    owner = notebook().get(first, MISSING)
    while rest and is_a(owner, ModuleType):
        owner = own_variables(owner).get(rest.pop(0), MISSING)

    if effect.changed is None:  # `settings.set_rate(2)`
        is_setter = type(owner) is FunctionType and not rest and is_user_module(module_name(owner))
        return (
            [ModuleAttribute(module_name(owner), name) for name in changes(owner.__code__).changed] if is_setter else []
        )
    if is_a(owner, ModuleType):  # `settings.RATE = 2`
        return [ModuleAttribute(owner.__name__, assigned)] if assigned and owner.__name__ not in PASSED_ON else []
    if is_a(owner, type):  # `Model.RATE = 2`
        is_imported = assigned and not rest and not is_from_notebook(owner)
        return [ModuleAttribute(module_name(owner), f"{own_name(owner)}.{assigned}")] if is_imported else []
    return holders.get(id(owner), [])  # `PATHS["raw"] = ...`. In a library, that sets an option, which is NB306's
