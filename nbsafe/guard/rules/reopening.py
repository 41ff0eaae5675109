"""Words the help for a global that each worker must open for itself: a connection, a file or a C library.

"Open it in the worker" is advice that easily gives wrong numbers. A C function without its `restype` returns 0, a
cursor needs its connection, and a new connection lacks the rows that the old one has not committed. So the help shows
the notebook's lines that open the object, and those that `configuring.py` finds.

The first way that it offers is to put them inside the task, which is right for every library and start method. A set-up
cell comes second.
"""

from __future__ import annotations

import ast
import contextlib

from nbsafe.definitions.source.effects import dotted_name
from nbsafe.diagnostics.wording import SETUP_CELL, code_block, listed, quoted
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import class_attribute, is_cached_function, is_users_own, name_of, notebook, own_name
from nbsafe.guard.rules.advice import advice_to_bring_setup, cell_name
from nbsafe.guard.rules.configuring import names_in, statements_run, uses_of
from nbsafe.guard.rules.handles import is_handle
from nbsafe.guard.rules.kinds import HANDLES, Kind, kind_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import Visit

EACH_OPENS_ITS_OWN = "so that each worker opens its own"


def advice_for(call: CheckedCall, visit: Visit, kind: Kind) -> tuple[str, list[str]]:
    """The help for an object of this kind, which depends on what holds it; and notes to read beforehand.

    An attribute of the user's own object is to be taken off it. For a global that each worker can open for itself, the
    help shows the notebook's lines that open it. Anything else gets the kind's general advice.
    """
    named = next(each for each in visit.upwards() if each.step not in ("item", "hidden"))
    if is_cached_function(visit.obj):
        return f"run `{name_of(visit.obj)}.cache_clear()` before you make the pool, {EACH_OPENS_ITS_OWN}", []
    if named.step == "attribute" and is_users_own(named.holder):
        return f"take it off the object; {kind.advice}", []
    can_reopen = named.is_global and kind in (*HANDLES, Kind.OTHER)
    return (can_reopen and _advice_to_reopen(call, named.key)) or (kind.advice, [])


def _advice_to_reopen(call: CheckedCall, name: str) -> tuple[str, list[str]] | None:
    """The help and notes for one global. None if the cells do not show the lines that open it."""
    places = statements_run(call)
    ran = list(places)
    if (opening := _opening_statements(name, ran)) is None:
        return None
    names = {bound for node in opening for bound in names_in(node, ast.Store)}
    first = next(node for node in ran if node in opening)
    if name in call.found.assigned:  # `if db is None: db = connect()`, in a task that the kernel has tried
        is_blank = not any(isinstance(node, ast.Call) for node in ast.walk(first))
        return (f"run `{opening[first]}` just before the call, {EACH_OPENS_ITS_OWN}", []) if is_blank else None
    is_imported = any(isinstance(node, ast.ImportFrom) for node in opening)
    uses = uses_of(names, [node for node in ran[ran.index(first) :] if node not in opening], any_call=is_imported)
    needed = opening | {node: ast.unparse(node) for node in uses.configuring}
    if _has_outdated_input(needed, ran):
        return None
    used = sorted({each for node in opening for each in names_in(node, ast.Load)} & notebook().keys())
    left_out = [places[node] for node in uses.unknown]

    notes = []
    # A function that opens a database often creates or empties its tables too.
    if helpers := quoted(each for each in used if own_name(notebook()[each]) and is_users_own(notebook()[each])):
        notes.append(f"it comes from {helpers}, so first take out of that whatever must not run in every worker")
    if left_out:
        notes.append(
            f"it is also used in {listed(map(str, left_out))}; copy such a line only if it configures `{name}`"
        )
    block, last = code_block(needed[node] for node in ran if node in needed), places[max(needed, key=ran.index)]
    if is_imported:  # each worker has one already, so configuring it in each task would add up
        return f"move only these lines to {SETUP_CELL}{advice_to_bring_setup(call)}:{block}", notes
    readers = quoted(name_of(read.holder) for read in call.found.reads if read.key in names) or "the task"
    verb = "open" if is_handle(name) else "make"
    advice = f"{_commit_first(names, left_out)}{verb} it inside the task: begin {readers} with{block}"
    # A forked `Process` runs no set-up cell, and a line in the running cell would bind the name again after it.
    if not call.route.inherited and last.cell is not call.sources.current:
        where = f"{SETUP_CELL}, below {cell_name(last)}{advice_to_bring_setup(call)}"
        advice += f"or, to {verb} it once in each worker, copy only those lines to {where}"
    return advice, notes


def _opening_statements(name: str, ran: list[ast.stmt]) -> dict[ast.stmt, str] | None:
    """The last statement that bound the name, and those that bound the handles which that one uses, and so on.

    Each comes with the text to show for it. None if one is missing, or cannot stand alone.
    """
    opening, wanted = {}, {name}
    for node in reversed(ran):
        for bound in wanted & names_in(node, ast.Store):
            if not (source := _as_plain_binding(node, bound)):
                return None
            opening[node] = source
            wanted = wanted - {bound} | set(filter(is_handle, names_in(ast.parse(source).body[0], ast.Load)))
    return None if wanted else opening


def _has_outdated_input(needed: dict[ast.stmt, str], ran: list[ast.stmt]) -> bool:
    """Whether one of these statements would read another value if it ran now.

    run = "a"
    db = sqlite3.connect(f"{run}.db")    # copied into the task, this would open b.db
    run = "b"
    """
    binders: dict[str, ast.stmt] = {}
    read_from = []
    for node in ran:
        if node in needed:
            read = names_in(node, ast.Load) - names_in(node, ast.Store)
            read_from += [(name, binders.get(name)) for name in read]
        binders.update(dict.fromkeys(names_in(node, ast.Store), node))
    pairs = [(then, binders[name]) for name, then in read_from if name in binders and binders[name] not in needed]
    changed = [now for then, now in pairs if then is None or ast.dump(then) != ast.dump(now)]
    return any(not isinstance(now, ast.Import | ast.ImportFrom) for now in changed)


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
