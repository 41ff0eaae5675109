"""Finds, in the cells that have run, the statements that configure a connection, a file or a C library.

A worker that opens its own needs them too, and must not repeat those that only use it:

    LIBM.hypot.restype = ctypes.c_double      configures it
    cursor = DB.cursor()                      leads to it, and is needed only because of the next line
    cursor.execute("pragma cache_size = 9")   configures it
    cursor.execute("insert ...")              may do anything, so it is only pointed out
    print(LIBM.hypot(3, 4))                   only uses it

NB103 and NB313 show these statements in their help, and NB314 looks for them outside the set-up cell.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbsafe.definitions.source.effects import Effect, effects_in, source_of
from nbsafe.definitions.source.statements import SCOPES
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import has_class, is_notebook_function, notebook
from nbsafe.guard.rules.handles import is_handle
from nbsafe.guard.rules.kinds import Kind, kind_of
from nbsafe.guard.sources import CellLine

# Only calls that are known to be safe to repeat count. A bare `set` or `add` may well write to a database.
_CONFIGURING_METHOD = re.compile(
    r"(set|add|register|enable|disable)_?[a-zA-Z]\w*|create_(\w*function|aggregate|collation)|load_extension"
    r"|connect|configure|login|mount|seek|starttls|cwd"
)
_CONFIGURING_SQL = re.compile(r"(?i)\s*(pragma[^=]*=|set|use|attach|load|create\s+temp)")
_C_DECLARATIONS = ("restype", "argtypes", "errcheck")
_NOT_WORTH_A_MENTION = ("commit", "close", "flush", "print")


class Uses(NamedTuple):
    """The statements that do something to an object, in the order in which they ran."""

    configuring: list[ast.stmt]
    unknown: list[ast.stmt]  # they may configure it, and may not be safe to repeat


def statements_run(call: CheckedCall) -> dict[ast.stmt, CellLine]:
    """The top-level statements that have run before the call, oldest first. A `with` is followed by its body."""
    places = {node: CellLine(cell, node.lineno) for cell in call.sources.cells for node in _flat(cell.tree.body)}
    return {node: place for node, place in places.items() if call.has_run(place)}


def _flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield node
        yield from _flat(node.body) if isinstance(node, ast.With) else ()


def uses_of(names: set[str], statements: Iterable[ast.stmt], *, any_call: bool = False) -> Uses:
    """Sorts the statements that use these variables. With `any_call`, every call of a method counts as configuring."""
    configuring: dict[ast.stmt, None] = {}
    unknown = []
    aliases: dict[str, list[ast.stmt]] = {}  # by variable: the statements that lead to it from one of `names`
    for node in statements:
        known, bound = names | aliases.keys(), names_in(node, ast.Store)
        read = known & names_in(node, ast.Load)
        if not read or isinstance(node, ast.With):
            continue
        leading = [each for name in sorted(read) for each in aliases.get(name, ())]
        if _takes_a_part(node) and all(map(is_handle, bound)):
            aliases.update({name: [*leading, node] for name in bound})
        elif _configures(node, known, any_call) and not _is_about_a_cursor(node, read - names):
            configuring.update(dict.fromkeys([*leading, node]))
        elif _may_change_something(node, read):
            unknown.append(node)
    return Uses(list(configuring), unknown)


def names_in(node: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """The names that a statement reads, for `ast.Load`, or binds, for `ast.Store`.

    The body of a `with` does not count, and of a function or class only the decorators do.
    """
    parts = node.items if isinstance(node, ast.With) else getattr(node, "decorator_list", [node])
    nodes = [each for part in parts for each in ast.walk(part)]
    imported = {each.asname or each.name for each in nodes if isinstance(each, ast.alias) and context is ast.Store}
    targets = [name for each in nodes if isinstance(each, ast.comprehension) for name in ast.walk(each.target)]
    local = {getattr(each, "id", "") for each in targets} | {each.arg for each in nodes if isinstance(each, ast.arg)}
    named = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, context)}
    return imported | (named - local)


def _takes_a_part(node: ast.stmt) -> bool:
    """Whether it is like `hypot = LIBM.hypot`, `depth = NC["depth"]` or `cursor = DB.cursor()`."""
    match node:
        case ast.Assign([ast.Name()], ast.Attribute() | ast.Subscript() | ast.Call(ast.Attribute(), args=[])):
            return True
    return False


def _may_change_something(node: ast.stmt, read: set[str]) -> bool:
    """True for a bare call, and for `reply = session.post(LOGIN)`, since a server may remember any request."""
    match node:
        case ast.Assign(value=ast.Call(ast.Attribute(ast.Name(name)))) if name in read:
            return kind_of(notebook().get(name)) in (Kind.NETWORK, Kind.OTHER)
    return any(each.kind != "name" and each.names[-1] not in _NOT_WORTH_A_MENTION for each in effects_in(node))


def _is_about_a_cursor(node: ast.stmt, aliases: set[str]) -> bool:
    """Whether it is like `cursor.arraysize = 100`, which leaves the cursor's connection as it was."""
    return isinstance(node, ast.Assign) and any(has_class(notebook().get(name), r".*[cC]ursor") for name in aliases)


def _configures(node: ast.stmt, names: set[str], any_call: bool) -> bool:
    """Whether a statement that reads one of these variables does nothing but configure it."""
    if isinstance(node, SCOPES):
        return True  # as in `@event.listens_for(engine, "connect")`
    match node:
        case ast.Expr(ast.Call(ast.Name(name))) if is_notebook_function(helper := notebook().get(name)):
            code = helper.__code__  # as in `declare(LIBM)`
            return _has_only_settings(source_of(code), {*names, *code.co_varnames[: code.co_argcount]}, any_call)
    return not isinstance(node, ast.While) and _has_only_settings(node, names, any_call)


def _has_only_settings(tree: ast.AST, names: set[str], any_call: bool) -> bool:
    """Whether all that some code changes is a setting of one of these variables, or a C function's declaration.

    The latter counts however the function is reached, as in `getattr(LIBM, name).restype = ctypes.c_double`.
    """
    declarations = [node for node in ast.walk(tree) if getattr(node, "attr", None) in _C_DECLARATIONS]
    others = [each for each in effects_in(tree) if each.kind != "name" and each.node not in declarations]
    are_settings = all(each.names[0] in names and _is_setting(each, any_call) for each in others)
    return are_settings and bool(declarations or others)


def _is_setting(effect: Effect, any_call: bool) -> bool:
    """True for an assignment and for `conn.execute("pragma ...")`; false for `conn.execute("insert ...")`."""
    *owner, method = effect.names
    match effect.node:
        case ast.Call(args=[ast.Constant(value=str(sql)), *_]) if method == "execute":
            return bool(_CONFIGURING_SQL.match(sql))
        case ast.Call():
            is_on_a_part = len(owner) > 1 and effect.changed is not None  # `session.headers.update(...)`
            return is_on_a_part or any_call or bool(_CONFIGURING_METHOD.fullmatch(method))
    return True
