"""Finds the statements of a cell that may be definitions, and rewrites them to report to `recorder.py` as they run.

    @njit                             @define(cell, index)
    def f(x, salt=draw()):     →      @njit
        ...                           def f(x, salt=keep(cell, site, draw())):

    fast = njit(slow)          →      fast = define(cell, index)(njit(slow))

The rewriting adds no line and no name, leaves the body of each function as it is, and keeps the last expression last.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import (
    ATTRIBUTE,
    DEFAULT,
    names_called_at_once,
    names_read_at_once,
    replace_sites,
)
from nbsafe.definitions.source.text import split_lines
from nbsafe.notebook.history import CellRun
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.makers import Names


class Site(NamedTuple):
    """An expression that a statement evaluates once, as it runs: a default, class attribute, argument or base."""

    role: str
    reads: list[str]
    is_lookup: bool  # nothing but a name and its attributes
    attribute: str  # the class attribute that it is assigned to, if any
    expression: ast.expr


class StatementReads(NamedTuple):
    """What a statement does while it runs, as opposed to later, when its functions are called."""

    names: list[str]
    called: set[str]
    awaits: bool


class Candidate:
    """A statement that may make a definition. It parses a copy for itself, since the cell's tree gets rewritten."""

    def __init__(self, statement: ast.stmt, lines: list[str]) -> None:
        self.line, self.source = statements.source_of(statement, lines)
        self.name = statements.name_of(statement)
        self.kind = statements.kind_of(statement) or ""
        self._readings: dict[frozenset[int], StatementReads] = {}

    @property
    def lines(self) -> range:
        return range(self.line, self.line + self.source.count("\n"))

    def may_have_defined(self, made: object) -> bool:
        """Whether what the statement bound to its name may count as a definition. False if it binds no name.

        It is false too if a decorator ran its function and returned data, which must never be computed again:

            @(lambda load: load())
            def table(): return read_rows()     # `table` is the rows, and travels as a value
        """
        is_code = callable(made) or any("__get__" in vars(base) for base in type(made).__mro__)
        return bool(self.name) and (self.kind in ("alias", "assignment") or is_code)

    @functools.cached_property
    def statement(self) -> ast.stmt:
        return statements.parse_statement(self.source)

    @functools.cached_property
    def sites(self) -> dict[int, Site]:
        """The statement's sites, by number. The rewritten statement reports each one's value under that number."""
        nodes = ast.walk(self.statement) if self.kind == "class" else ()
        assignments = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign)]
        targets = {assignment.value: statements.name_of(assignment) for assignment in assignments}
        sites = {}

        def note(number: int, role: str, value: ast.expr) -> ast.expr:
            attribute = targets.get(value, "") if role == ATTRIBUTE else ""
            is_lookup = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(value))
            sites[number] = Site(role, names_read_at_once([value]), is_lookup, attribute, value)
            return value

        replace_sites(self.statement, note)
        return sites

    @functools.cached_property
    def essentials(self) -> StatementReads:
        """What its decorators and bases read, as opposed to its defaults and class attributes.

        These are looked at before the statement runs. A default or an attribute stays in a slot of the finished
        object, so its value can be sent in place of what it read.
        """
        return self.reading(
            frozenset(number for number, site in self.sites.items() if site.role in (DEFAULT, ATTRIBUTE))
        )

    def reading(self, kept: frozenset[int]) -> StatementReads:
        """What it reads in a worker that is given the values of these sites, and so does not evaluate them.

        `def f(x=draw(SEED))` reads `draw` and `SEED` if `kept` is empty, and nothing if its default is kept.
        """
        if kept not in self._readings:
            statement = self.statement
            if kept:
                statement = statements.parse_statement(self.source)
                replace_sites(statement, lambda number, role, value: ast.Constant(None) if number in kept else value)
            names, called = names_read_at_once([statement]), names_called_at_once(statement)
            self._readings[kept] = StatementReads(names, called, _awaits(statement))
        return self._readings[kept]


def _awaits(node: ast.AST) -> bool:
    """Whether a statement awaits something as it runs, as in `def f(x=await load())`."""
    is_class = isinstance(node, ast.ClassDef)
    children = [each for each in ast.iter_child_nodes(node) if is_class or not isinstance(each, ast.stmt)]
    return isinstance(node, ast.Await) or any(map(_awaits, children))


class CellCode:
    """Some Python that IPython runs as one piece: a cell, or the body of a magic in it.

    It picks the candidates before the code runs, and so mostly by their spelling: each `def` and `class`, each call
    that looks like a maker or a registration, and each bare call that hands a definition to imported code.
    """

    def __init__(self, run: CellRun, source: str, filename: str, tree: ast.Module, names: Names) -> None:
        self.run, self.source, self.filename = run, source, filename
        self.binds = statements.names_bound_by(tree.body)
        self.candidates: dict[int, Candidate] = {}  # by their positions in `statements.candidates`
        self.module_namers: list[Candidate] = []  # those after which its generated module is named
        self.publisher: Any = None  # its `publishing.Publisher`, once any of it is portable
        lines, shaped = split_lines(source), statements.candidates(tree)
        namers = {statement for statement in shaped if makers.names_module(statement, names)}
        defined = set(map(statements.name_of, namers)) - {""}
        for index, statement in enumerate(shaped):
            if statement in namers or makers.may_hand_over(statement, names, defined):
                self.candidates[index] = Candidate(statement, lines)
            if statement in namers:
                self.module_namers.append(self.candidates[index])


def instrument(tree: ast.Module, code: CellCode, number: int, *, is_setup: bool) -> None:
    """Rewrites the tree in place. `number` is the key by which `recorder.py` knows this code."""
    if not code.candidates and not is_setup:
        return
    aliases = {}
    shaped = statements.candidates(tree)
    for index in code.candidates:
        statement = shaped[index]
        replace_sites(statement, lambda site, role, value: _hook("keep", value, number, site, value))
        if isinstance(statement, statements.SCOPES):
            first = statement.decorator_list[0] if statement.decorator_list else statement
            # The top decorator is evaluated first and applied last, so it sees both the start and the finished object.
            statement.decorator_list.insert(0, _hook("define", first, number, index))
        elif isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign):
            assert statement.value is not None
            call = ast.Call(_hook("define", statement.value, number, index), [statement.value], [])
            statement.value = ast.copy_location(call, statement.value)
        else:  # `type Pair = ...` evaluates nothing yet, so it can be reported afterwards
            name = statements.name_of(statement)
            call = ast.Call(_hook("define", statement, number, index), [ast.Name(name, ast.Load())], [])
            aliases[statement] = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), statement)
    if aliases:
        for block in statements.blocks(tree.body):
            block[:] = [new for old in block for new in (old, aliases.get(old)) if new]
    # A set-up cell ends by calling `finish_setup`. A last expression passes through that, and is still displayed.
    if is_setup:
        last = tree.body[-1]
        if isinstance(last, ast.Expr):
            last.value = _hook("finish_setup", last.value, number, last.value)
        else:
            tree.body.append(ast.copy_location(ast.Expr(_hook("finish_setup", last, number)), last))
    ast.fix_missing_locations(tree)


def _hook(function: str, place: ast.expr | ast.stmt, *arguments: int | ast.expr) -> ast.expr:
    """Builds a call of one of the functions in `recorder.py`, on the line of `place`.

    It is spelled `__import__("nbsafe").notebook.recording.recorder.keep(...)`, which needs no name in the notebook.
    """
    callee: ast.expr = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant("nbsafe")], [])
    for attribute in ("notebook", "recording", "recorder", function):
        callee = ast.Attribute(callee, attribute, ast.Load())
    call = ast.Call(callee, [ast.Constant(each) if isinstance(each, int) else each for each in arguments], [])
    ast.copy_location(call, place)
    if isinstance(place, ast.stmt):  # a debugger must not step through the whole body for it
        call.end_lineno, call.end_col_offset = place.lineno, place.col_offset
    return call
