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
import contextlib
import re
from collections.abc import Iterator

from nbsafe.definitions.source.effects import Effect, dotted_name, effects_in
from nbsafe.definitions.source.statements import SCOPES
from nbsafe.diagnostics.wording import SETUP_CELL, code_block, listed, quoted
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import class_attribute, is_users_own, name_of, notebook, own_name
from nbsafe.guard.rules.advice import advice_to_bring_setup, cell_name
from nbsafe.guard.rules.kinds import HANDLES, Kind, kind_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import Visit

# Only calls that are known to be safe to repeat are copied. A bare `set` or `add` may well write to a database.
_CONFIGURING_METHOD = re.compile(
    r"(set|add|register|enable|disable)_?[a-zA-Z]\w*|create_(\w*function|aggregate|collation)|load_extension"
    r"|connect|configure|login|mount|seek|starttls|cwd"
)
_CONFIGURING_SQL = re.compile(r"(?i)\s*(pragma|set|use|attach|load|create\s+temp)")
_NOT_WORTH_A_MENTION = ("commit", "close", "flush", "print")


def advice_for(call: CheckedCall, visit: Visit, kind: Kind) -> tuple[str, list[str]]:
    """The help for an object of this kind, which depends on what holds it; and notes to read beforehand.

    An attribute of the user's own object is to be taken off it. For a global that each worker can open for itself, the
    help shows the notebook's lines that open it. Anything else gets the kind's general advice.
    """
    named = next(each for each in visit.upwards() if each.step not in ("item", "hidden"))
    if named.step == "attribute" and is_users_own(named.holder):
        return f"take it off the object; {kind.advice}", []
    can_reopen = named.is_global and kind in (*HANDLES, Kind.OTHER)
    return (can_reopen and _advice_to_reopen(call, named.key)) or (kind.advice, [])


def _advice_to_reopen(call: CheckedCall, name: str) -> tuple[str, list[str]] | None:
    """The help and notes for one global. None if the cells do not show the lines that open it.

    Of the top-level statements that have run, it takes the last that bound the name, those that bound the handles
    which that one uses, and the later ones that configure any of these.
    """
    statements = {node: CellLine(cell, node.lineno) for cell in call.sources.cells for node in _flat(cell.tree.body)}
    ran = [node for node, place in statements.items() if call.has_run(place)]

    # Going backwards: the statements that open it.
    needed: dict[ast.stmt, str] = {}  # each with the text to show
    wanted, names = {name}, set()
    for node in reversed(ran):
        for bound in wanted & _names(node, ast.Store):
            if not (source := _as_plain_binding(node, bound)):
                return None
            needed[node] = source
            names.add(bound)
            wanted = wanted - {bound} | set(filter(_is_handle, _names(ast.parse(source).body[0], ast.Load)))
    if wanted:
        return None
    used = sorted({each for node in needed for each in _names(node, ast.Load)} & notebook().keys())
    is_imported = any(isinstance(node, ast.ImportFrom) for node in needed)

    # Going forwards: those that configure it, and those that may but are not safe to copy.
    left_out = []
    for node in ran[min(map(ran.index, needed)) :]:
        if node in needed or isinstance(node, ast.With) or names.isdisjoint(_names(node, ast.Load)):
            continue
        effects, bound_here = list(effects_in(node)), _names(node, ast.Store)
        if isinstance(getattr(node, "value", None), ast.Attribute) and bound_here and all(map(_is_handle, bound_here)):
            names |= bound_here  # as in `hypot = LIBM.hypot`, through which it may be configured
            needed[node] = ast.unparse(node)
        elif effects and not hasattr(node, "body") and all(_configures(each, names, is_imported) for each in effects):
            needed[node] = ast.unparse(node)
        elif any(effect.kind != "name" and effect.names[-1] not in _NOT_WORTH_A_MENTION for effect in effects):
            left_out.append(statements[node])

    notes = []
    # A function that opens a database often creates or empties its tables too.
    if helpers := quoted(each for each in used if own_name(notebook()[each]) and is_users_own(notebook()[each])):
        notes.append(f"it comes from {helpers}, so first take out of that whatever must not run in every worker")
    if left_out:
        notes.append(
            f"it is also used in {listed(map(str, left_out))}; copy such a line only if it configures `{name}`"
        )
    block, last = code_block(needed[node] for node in ran if node in needed), statements[max(needed, key=ran.index)]
    if is_imported:  # each worker has one already, so configuring it in each task would add up
        return f"move only these lines to {SETUP_CELL}{advice_to_bring_setup(call)}:{block}", notes
    readers = quoted(name_of(read.holder) for read in call.found.reads if read.key in names) or "the task"
    verb = "open" if _is_handle(name) else "make"
    advice = f"{_commit_first(names, left_out)}{verb} it inside the task: begin {readers} with{block}"
    # A forked `Process` runs no set-up cell, and a line in the running cell would bind the name again after it.
    if not call.route.inherited and last.cell is not call.sources.current:
        where = f"{SETUP_CELL}, below {cell_name(last)}{advice_to_bring_setup(call)}"
        advice += f"or, to {verb} it once in each worker, copy only those lines to {where}"
    return advice, notes


def _is_handle(name: str) -> bool:
    """Whether the variable holds a connection, a file or a C library, or a cursor or function of one."""
    return kind_of(notebook().get(name)) in (*HANDLES, Kind.ARCHIVE)


def _configures(effect: Effect, names: set[str], is_imported: bool) -> bool:
    """Whether an effect sets up one of these variables, and so is both needed and safe to repeat in each worker.

    True for an assignment and for `conn.execute("pragma ...")`; false for `conn.execute("insert ...")`.
    """
    *owner, method = effect.names
    if effect.names[0] not in names or effect.kind != "call":
        return effect.names[0] in names and effect.kind != "name"
    match effect.node:
        case ast.Call(args=[ast.Constant(value=str(sql)), *_]) if method == "execute":
            return bool(_CONFIGURING_SQL.match(sql))
    is_on_a_part = len(owner) > 1 and effect.changed is not None  # `session.headers.update(...)`
    return is_on_a_part or is_imported or bool(_CONFIGURING_METHOD.fullmatch(method))


def _commit_first(names: set[str], left_out: list[CellLine]) -> str:
    """The start of the help, if a connection may have uncommitted changes; otherwise "". Only SQLite's says for sure.

    The line must go into the cell too, or the rows would be uncommitted again after a restart.
    """
    where = f", and add that line below {left_out[-1]}" if left_out else ""
    for name in sorted(names):
        connection = notebook().get(name)
        with contextlib.suppress(Exception):  # it is closed
            can_commit = kind_of(connection) is Kind.DATABASE and class_attribute(type(connection), "commit")
            if can_commit and getattr(connection, "in_transaction", True):
                return f"first run `{name}.commit()`{where}, or workers will lack the latest rows; then "
    return ""


def _flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """These statements, but for functions and classes. A `with` is followed by those in its body."""
    for node in body:
        if not isinstance(node, SCOPES):
            yield node
            yield from _flat(node.body) if isinstance(node, ast.With) else ()


def _names(node: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """The names that a statement reads, for `ast.Load`, or binds, for `ast.Store`. A `with`'s body does not count."""
    nodes = [each for part in (node.items if isinstance(node, ast.With) else [node]) for each in ast.walk(part)]
    imported = {each.asname or each.name for each in nodes if isinstance(each, ast.alias) and context is ast.Store}
    return imported | {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _as_plain_binding(node: ast.stmt, name: str) -> str:
    """A statement that binds `name` and can stand alone. It is "" if that is bound in a loop, a branch or the like.

    `with open(PATH) as file:` becomes `file = open(PATH)`, since files and connections are their own context managers.
    One of the user's may give anything. A `closing(...)` around the call is dropped.
    """
    for item in node.items if isinstance(node, ast.With) else ():
        match item:
            case ast.withitem(ast.Call(function, arguments) as opened, ast.Name(bound)) if bound == name:
                if dotted_name(function)[-1:] == ("closing",):
                    return f"{name} = {ast.unparse(arguments[0])}"
                is_own = any(is_users_own(notebook().get(each)) for each in dotted_name(function)[:1])
                if class_attribute(type(notebook().get(name)), "__enter__") and not is_own:
                    return f"{name} = {ast.unparse(opened)}"
    return ast.unparse(node) if isinstance(node, ast.Assign | ast.AnnAssign | ast.ImportFrom) else ""
