"""A portable cell before it runs: the statements that may be definitions, rewritten to report when they run."""

from __future__ import annotations

import ast
import functools
from typing import NamedTuple

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import (
    ARGUMENT,
    ATTRIBUTE,
    names_called_at_once,
    names_read_at_once,
    replace_sites,
)

_LOAD = ast.Load()  # shared, as the parser's is


class Site(NamedTuple):
    role: str
    reads: list[str]
    is_lookup: bool  # nothing but a name and its attributes
    attribute: str  # the class attribute that it is assigned to, if any
    expression: ast.expr


class Candidate:
    """Works on its own copy of the statement, since the cell's is about to be rewritten."""

    def __init__(self, statement: ast.stmt, lines: list[str]) -> None:
        self.line, self.source = statements.source_of(statement, lines)
        self.name = statements.name_of(statement)
        self.kind = statements.kind_of(statement) or ""
        self._readings: dict[frozenset[int], Reading] = {}

    @functools.cached_property
    def statement(self) -> ast.stmt:
        return statements.parse_statement(self.source)

    @functools.cached_property
    def sites(self) -> dict[int, Site]:
        nodes = ast.walk(self.statement) if self.kind == "class" else ()
        assignments = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign)]
        names = {id(assignment.value): statements.name_of(assignment) for assignment in assignments}
        sites = {}

        def note(number: int, role: str, value: ast.expr) -> ast.expr:
            name = names.get(id(value), "") if role == ATTRIBUTE else ""
            is_lookup = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(value))
            sites[number] = Site(role, names_read_at_once([value]), is_lookup, name, value)
            return value

        replace_sites(self.statement, note)
        return sites

    @functools.cached_property
    def essentials(self) -> Reading:
        """What its decorators and bases read, as opposed to its defaults and class attributes."""
        return self.reading(frozenset(number for number, site in self.sites.items() if site.role != ARGUMENT))

    def reading(self, kept: frozenset[int]) -> Reading:
        """What it does as it runs, when the values of these sites are given."""
        return self._readings.get(kept) or self._readings.setdefault(kept, self._read(kept))

    def _read(self, kept: frozenset[int]) -> Reading:
        statement = self.statement
        if kept:
            statement = statements.parse_statement(self.source)
            replace_sites(statement, lambda number, role, value: ast.Constant(None) if number in kept else value)
        return Reading(names_read_at_once([statement]), names_called_at_once(statement), _awaits(statement))


class Reading(NamedTuple):
    names: list[str]
    called: set[str]
    awaits: bool


def _awaits(node: ast.AST) -> bool:
    children = [
        each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt) or isinstance(node, ast.ClassDef)
    ]
    return isinstance(node, ast.Await) or any(map(_awaits, children))


def instrument(tree: ast.Module, chosen: dict[int, ast.stmt], cell: int, *, is_setup: bool) -> None:
    """Adds no lines and no names, and keeps the last expression last."""
    aliases = {}
    for index, statement in chosen.items():
        replace_sites(statement, lambda number, role, value: _hook("keep", value, cell, number, value))
        if isinstance(statement, statements.SCOPES):
            first = statement.decorator_list[0] if statement.decorator_list else statement
            statement.decorator_list.insert(0, _hook("define", first, cell, index))
        elif isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign):
            assert statement.value is not None
            call = ast.Call(_hook("define", statement.value, cell, index), [statement.value], [])
            statement.value = ast.copy_location(call, statement.value)
        else:  # `type Pair = ...` is evaluated later, so it can be reported afterwards
            name = statements.name_of(statement)
            call = ast.Call(_hook("define", statement, cell, index), [ast.Name(name, ast.Load())], [])
            aliases[id(statement)] = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), statement)
    for block in statements.blocks(tree.body) if aliases else ():
        block[:] = [new for old in block for new in (old, aliases.get(id(old))) if new]
    if is_setup and isinstance(last := tree.body[-1], ast.Expr):
        last.value = _hook("finish_setup", last.value, cell, last.value)
    elif is_setup:
        tree.body.append(ast.copy_location(ast.Expr(_hook("finish_setup", tree.body[-1], cell)), tree.body[-1]))
    ast.fix_missing_locations(tree)


def _hook(function: str, place: ast.expr | ast.stmt, *arguments: int | ast.expr) -> ast.expr:
    callee: ast.expr = ast.Call(ast.Name("__import__", _LOAD), [ast.Constant("nbsafe")], [])
    for attribute in ("notebook", "recording", "recorder", function):
        callee = ast.Attribute(callee, attribute, _LOAD)
    call = ast.Call(callee, [ast.Constant(each) if isinstance(each, int) else each for each in arguments], [])
    ast.copy_location(call, place)
    if isinstance(place, ast.stmt):  # a debugger must not step through the whole body for it
        call.end_lineno, call.end_col_offset = place.lineno, place.col_offset
    return call
