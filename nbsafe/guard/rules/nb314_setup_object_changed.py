"""NB314: a set-up cell's object was changed in the kernel alone.

## What it does
Finds statements, in ordinary cells, that assign to an attribute or item of an object that a set-up cell made and the
task reads, or that configure such a connection or C library in another way.

    LIBM = ctypes.CDLL(NAME)                  # in the set-up cell, which workers run
    LIBM.hypot.restype = ctypes.c_double      # in another cell, which they do not

## Why is this bad?
Each worker makes its own by running the set-up cell, and nothing more. A C function that lacks its `restype`, or a
connection that lacks its `row_factory`, then gives other results, and nothing fails.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nbsafe.diagnostics.wording import code_block, listed
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import own_name
from nbsafe.guard.rules.advice import cell_name
from nbsafe.guard.rules.configuring import statements_run, uses_of
from nbsafe.guard.rules.handles import is_handle
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import BY_NBSAFE
from nbsafe.guard.workers.assignments import CellEffect, effects_on_variable
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    """A global with a name of its own is left out: a module is NB303's, and changes to a definition reach workers."""
    for name, read in {read.key: read for read in reversed(call.found.reads) if read.way in BY_NBSAFE}.items():
        if not inspection.is_bound_by_setup(name) or own_name(read.obj):
            continue
        assigned = [each for each in effects_on_variable(call.sources, name) if _is_lost(call, each)]
        lost = _lost_configuration(call, name) | {each.statement: each.place for each in assigned}
        if lost:
            changed = ".".join(assigned[0].effect.names) if assigned else name
            setup = cell_name(call.sources.binding_of(name))
            note = f"it was changed in {listed(map(str, lost.values()))}, but each worker makes its own `{name}`"
            block = code_block(dict.fromkeys(map(ast.unparse, lost)))
            advice = f"move these lines to the end of the set-up cell {setup}, and run that again:{block}"
            message, path = f"workers will not see the change to `{changed}`", [*read.words()[:-1], changed]
            places = {changed: next(iter(lost.values()))}
            yield Problem("NB314", message, path, [f"{note} by running {setup}"], advice, places)


def _lost_configuration(call: CheckedCall, name: str) -> dict[ast.stmt, CellLine]:
    """The statements that have configured a handle since its set-up cell, unless workers do all that they do too."""
    if not is_handle(name) or (bound := call.sources.binding_of(name)) is None:
        return {}
    later_cells = set(call.sources.cells[call.sources.cells.index(bound.cell) + 1 :])
    places = {node: place for node, place in statements_run(call).items() if place.cell in later_cells}
    in_task = {*call.found.names, *call.pool.initializer.mentions, *call.found.constants(), "seek"}  # it only rewinds

    def is_repeated(node: ast.stmt) -> bool:
        """Whether a set-up cell has its line, or the task has every attribute and string that it has."""
        parts = list(ast.walk(node))
        words = [each.attr for each in parts if isinstance(each, ast.Attribute)]
        words += [each.value for each in parts if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        return _is_in_setup(call, places[node]) or (bool(words) and in_task.issuperset(words))

    configuring = uses_of({name}, places).configuring
    return {} if all(map(is_repeated, configuring)) else {node: places[node] for node in configuring}


def _is_in_setup(call: CheckedCall, place: CellLine) -> bool:
    return place.cell.lines[place.line - 1].strip() in call.setup_source


def _is_lost(call: CheckedCall, change: CellEffect) -> bool:
    """Whether it is an assignment that the kernel has made, and that neither a set-up cell nor the task makes again."""
    effect, place = change.effect, change.place
    is_set_in_workers = (
        getattr(effect.node, "attr", None) in call.found.writes().attributes | call.pool.initializer.mentions
    )
    return effect.kind != "call" and call.has_run(place) and not (_is_in_setup(call, place) or is_set_in_workers)
