"""Words the help for a global that each worker must open for itself: a connection, a file or a C library.

"Open it in the worker" is advice that easily gives wrong numbers. A C function without its `restype` returns 0, a
cursor needs its connection, and a new connection lacks the rows that the old one has not committed. So this finds, in
the cells that have run, every line that the object needs, and shows those:

    LIBM = ctypes.CDLL(NAME)                  opens it
    LIBM.hypot.restype = ctypes.c_double      configures it
    print(LIBM.hypot(3, 4))                   only uses it, and is left out

The first way that it offers is to put them inside the task, which is right for every library and start method. A set-up
cell comes second.
"""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import Effect, dotted_name, effects_in
from nbsafe.definitions.source.statements import SCOPES
from nbsafe.diagnostics.wording import SETUP_CELL, code_block, listed, quoted
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import class_attribute, is_users_own, notebook, own_name
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.advice import advice_to_bring_setup, cell_name
from nbsafe.guard.sources import CellLine

# Only calls that are known to be safe to repeat are copied. A bare `set` or `add` may well write to a database.
_CONFIGURING_METHOD = re.compile(
    r"(set|add|register|enable|disable)_?[a-zA-Z]\w*|create_(\w*function|aggregate|collation)|load_extension"
    r"|connect|configure|login|mount|seek|starttls|cwd"
)
_CONFIGURING_SQL = re.compile(r"(?i)\s*(pragma|set|use|attach|load|create\s+temp)")
_NOT_WORTH_A_MENTION = ("commit", "close", "flush")


class _NeededLine(NamedTuple):
    place: CellLine
    source: str


class Reopening:
    """The lines that open and configure one global. It is false if the cells do not show them.

    Of the top-level statements that have run, it takes the last that bound the name, those that bound the handles
    which that one uses, and the later ones that configure any of these.
    """

    def __init__(self, call: CheckedCall, name: str) -> None:
        self._call, self._name = call, name
        self._statements = [(place, node) for place, node in _top_level(call) if call.has_run(place)]
        self._lines: dict[int, _NeededLine] = {}  # by their position among the statements
        self._left_out: list[CellLine] = []
        self._helpers: list[str] = []  # the user's own functions that those lines call
        self._names: set[str] = set()  # the variables that those lines bind
        self._is_imported = False
        self._is_known = self._add_binding(name, len(self._statements))
        if self._is_known:
            self._add_configuration()

    def __bool__(self) -> bool:
        return self._is_known

    @property
    def lines(self) -> list[_NeededLine]:
        return [self._lines[position] for position in sorted(self._lines)]

    def _add_binding(self, name: str, before: int) -> bool:
        """Adds the last statement before this position to bind `name`, and those for the handles that it is made from.

        False if one of them cannot be found, or cannot stand alone.
        """
        positions = [index for index, (_, node) in enumerate(self._statements[:before]) if name in _binds(node)]
        if not positions or (line := _as_plain_binding(*self._statements[positions[-1]], name)) is None:
            return False
        position, binding = positions[-1], ast.parse(line.source).body[0]
        self._lines[position] = line
        self._names.add(name)
        self._is_imported |= isinstance(binding, ast.ImportFrom)
        for used in sorted(_reads(binding) & notebook().keys()):
            value = notebook()[used]
            if own_name(value) and is_users_own(value):
                self._helpers.append(used)
            elif kinds.is_handle(value) and not self._add_binding(used, position):
                return False
        return True

    def _add_configuration(self) -> None:
        """Adds the later statements that configure those objects, and notes the others that may."""
        for position in range(min(self._lines) + 1, len(self._statements)):
            place, node = self._statements[position]
            if position in self._lines or isinstance(node, (*SCOPES, ast.With)) or self._names.isdisjoint(_reads(node)):
                continue
            effects = list(effects_in(node))
            if self._is_alias(node):  # as in `hypot = LIBM.hypot`, through which it may be configured
                self._names |= _binds(node)
            elif not (effects and all(map(self._configures, effects)) and not hasattr(node, "body")):
                # It does more than configure, or is a loop or a branch, so it is not copied. But it may matter.
                if any(
                    effect.kind != "name" and effect.names[-1] not in (*_NOT_WORTH_A_MENTION, "print")
                    for effect in effects
                ):
                    self._left_out.append(place)
                continue
            self._lines[position] = _NeededLine(place, source_of(place.cell, node))

    def _is_alias(self, node: ast.stmt) -> bool:
        if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Attribute) and _binds(node)):
            return False
        return all(kinds.is_handle(notebook().get(name)) for name in _binds(node))

    def _configures(self, effect: Effect) -> bool:
        """Whether an effect sets up one of these objects, and so is both needed and safe to repeat in each worker.

        True for an assignment and for `conn.execute("pragma ...")`; false for `conn.execute("insert ...")`.
        """
        if effect.names[0] not in self._names or effect.kind == "name":
            return False
        if not isinstance(effect.node, ast.Call) or effect.kind != "call":
            return True
        *owner, method = effect.names
        match effect.node.args:
            case [ast.Constant(value=str(sql)), *_] if method == "execute":
                return bool(_CONFIGURING_SQL.match(sql))
        is_on_a_part = len(owner) > 1 and effect.changed is not None  # `session.headers.update(...)`
        return is_on_a_part or self._is_imported or bool(_CONFIGURING_METHOD.fullmatch(method))

    def notes(self) -> list[str]:
        """What the user must check before copying the lines."""
        notes = []
        if self._helpers:  # one that opens a database often creates or empties its tables too
            helpers = quoted(self._helpers)
            notes.append(f"it comes from {helpers}, so first take out of that whatever must not run in every worker")
        if self._left_out:
            lines = listed(map(str, self._left_out))
            notes.append(f"it is also used in {lines}; copy such a line only if it configures `{self._name}`")
        return notes

    def advice(self) -> str:
        """The help: the lines, where to put them, and what to do first."""
        call, lines = self._call, self.lines
        block = code_block(line.source for line in lines)
        last = lines[-1].place
        if self._is_imported:  # each worker has one already, so configuring it in each task would add up
            return f"move only these lines to {SETUP_CELL}{advice_to_bring_setup(call)}:{block}"
        readers = [read.reader for read in call.found.reads if read.name in self._names and read.reader]
        functions = quoted(map(call.namer.name, readers)) or "the task"
        verb = "open" if any(kinds.is_handle(notebook().get(name)) for name in self._names) else "make"
        advice = f"{self._commit_first()}{verb} it inside the task: begin {functions} with{block}"
        # A forked `Process` runs no set-up cell, and a line in the running cell would bind the name again after it.
        if call.route.inherited or any(line.place.cell is call.sources.current for line in lines):
            return advice
        where = f"{SETUP_CELL}, below {cell_name(last)}{advice_to_bring_setup(call)}"
        return f"{advice}or, to {verb} it once in each worker, copy only those lines to {where}"

    def _commit_first(self) -> str:
        """The start of the help, if a connection may have uncommitted changes; otherwise "".

        The line must go into the cell too, or the rows would be uncommitted again after a restart.
        """
        connection = next(
            (name for name in sorted(self._names) if kinds.may_have_uncommitted(notebook().get(name))), None
        )
        if connection is None:
            return ""
        where = f", and add that line below {self._left_out[-1]}" if self._left_out else ""
        return f"first run `{connection}.commit()`{where}, or workers will lack the latest rows; then "


def _top_level(call: CheckedCall) -> Iterator[tuple[CellLine, ast.stmt]]:
    """The statements of all the cells, in order. A `with` is followed by those in its body."""
    for cell in list(call.sources.cells):
        pending = cell.tree.body[::-1]
        while pending:
            node = pending.pop()
            yield CellLine(cell, node.lineno), node
            if isinstance(node, ast.With):
                pending += node.body[::-1]


def _header(node: ast.stmt) -> list[ast.AST]:
    """Its nodes, leaving out the body of a `with`, which is listed by itself, and of a function or class."""
    if isinstance(node, SCOPES):
        return []
    return [inner for part in (node.items if isinstance(node, ast.With) else [node]) for inner in ast.walk(part)]


def _reads(node: ast.stmt) -> set[str]:
    return {each.id for each in _header(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}


def _binds(node: ast.stmt) -> set[str]:
    names = {each.id for each in _header(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return names | {each.asname or each.name for each in _header(node) if isinstance(each, ast.alias)}


def _as_plain_binding(place: CellLine, node: ast.stmt, name: str) -> _NeededLine | None:
    """A statement that binds `name` and can stand alone. None if it is bound in a loop, a branch or the like.

    `with open(PATH) as file:` becomes `file = open(PATH)`, and a `closing(...)` around the call is dropped.
    """
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.ImportFrom):
        return _NeededLine(place, source_of(place.cell, node))
    for item in node.items if isinstance(node, ast.With) else ():
        if item.optional_vars is not None and dotted_name(item.optional_vars) == (name,):
            match item.context_expr:
                case ast.Call(func=function, args=[opened]) if dotted_name(function)[-1:] == ("closing",):
                    return _NeededLine(place, f"{name} = {ast.unparse(opened)}")
                case ast.Call(func=function) as opened if class_attribute(type(notebook().get(name)), "__enter__"):
                    # Files and connections are their own context managers. One of the user's may give anything.
                    if not any(is_users_own(notebook().get(each)) for each in dotted_name(function)[:1]):
                        return _NeededLine(place, f"{name} = {ast.unparse(opened)}")
    return None


def source_of(cell: Cell, node: ast.stmt) -> str:
    """The statement as the user wrote it; or, if it shares its lines with another, as Python would write it."""
    written = textwrap.dedent("\n".join(cell.lines[node.lineno - 1 : node.end_lineno]))
    try:
        is_alone = ast.dump(ast.parse(written)) == ast.dump(ast.Module([node], []))
    except SyntaxError:
        is_alone = False
    return written if is_alone else ast.unparse(node)
