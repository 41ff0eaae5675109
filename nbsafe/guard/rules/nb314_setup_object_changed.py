"""NB314: a set-up cell's object was changed in the kernel alone.

## What it does
Finds assignments, in ordinary cells, to an attribute or item of an object that a set-up cell made and the task reads.

    LIBM = ctypes.CDLL(NAME)                  # in the set-up cell, which workers run
    LIBM.hypot.restype = ctypes.c_double      # in another cell, which they do not

## Why is this bad?
Each worker makes its own by running the set-up cell, and nothing more. A C function that lacks its `restype`, or a
connection that lacks its `row_factory`, then gives other results, and nothing fails.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import ModuleType

from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import code_block, listed
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import is_a, own_name
from nbsafe.guard.rules.advice import cell_name
from nbsafe.guard.rules.reopening import source_of
from nbsafe.guard.walk.findings import BY_NBSAFE
from nbsafe.guard.workers.assignments import CellEffect, effects_on_variable
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    reads = {read.name: read for read in reversed(call.found.reads) if read.way in BY_NBSAFE}
    for name, read in reads.items():
        # Changes to a module are NB303's, and those to a portable definition do reach workers.
        if not inspection.is_bound_by_setup(name) or is_a(read.path.obj, ModuleType) or own_name(read.path.obj):
            continue
        setup = call.sources.binding_of(name)
        lost = [each for each in effects_on_variable(call.sources, name) if _is_lost(call, each)]
        if setup is None or not lost:
            continue
        changed = ".".join(lost[0].effect.names)
        message = f"workers will not see the change to `{changed}`"
        lines = listed(str(each.place) for each in lost)
        note = f"it was changed in {lines}, but each worker makes its own `{name}` by running {cell_name(setup)}"
        block = code_block(dict.fromkeys(source_of(each.place.cell, each.statement) for each in lost))
        advice = f"move these lines to the end of the set-up cell {cell_name(setup)}, and run that again:{block}"
        path = [*call.namer.parts(read.path)[:-1], changed]
        yield Problem("NB314", (name,), message, path, (note,), advice, {changed: lost[0].place})


def _is_lost(call: CheckedCall, change: CellEffect) -> bool:
    """Whether it is an assignment that the kernel has made, and that neither a set-up cell nor the task makes again."""
    if change.effect.kind == "call" or not call.has_run(change.place):
        return False
    if source_of(change.place.cell, change.statement) in call.setup_source:
        return False
    if isinstance(change.effect.node, ast.Attribute):
        attribute = change.effect.node.attr
        is_set_by_task = any(attribute in changes(code).attributes for code in call.found.codes)
        return not is_set_by_task and attribute not in call.pool.initializer.mentions
    return True
