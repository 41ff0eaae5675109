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

from nbsafe.diagnostics.wording import code_block, listed
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import own_name
from nbsafe.guard.rules.advice import cell_name
from nbsafe.guard.walk.paths import BY_NBSAFE
from nbsafe.guard.workers.assignments import CellEffect, effects_on_variable
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    """A global with a name of its own is left out: a module is NB303's, and changes to a definition reach workers."""
    for name, read in {read.key: read for read in reversed(call.found.reads) if read.way in BY_NBSAFE}.items():
        is_workers_own = inspection.is_bound_by_setup(name) and not own_name(read.obj)
        if is_workers_own and (
            lost := [each for each in effects_on_variable(call.sources, name) if _is_lost(call, each)]
        ):
            changed, setup = ".".join(lost[0].effect.names), cell_name(call.sources.binding_of(name))
            lines = listed(str(each.place) for each in lost)
            note = f"it was changed in {lines}, but each worker makes its own `{name}` by running {setup}"
            block = code_block(dict.fromkeys(ast.unparse(each.statement) for each in lost))
            advice = f"move these lines to the end of the set-up cell {setup}, and run that again:{block}"
            message, path = f"workers will not see the change to `{changed}`", [*read.words()[:-1], changed]
            yield Problem("NB314", message, path, [note], advice, {changed: lost[0].place})


def _is_lost(call: CheckedCall, change: CellEffect) -> bool:
    """Whether it is an assignment that the kernel has made, and that neither a set-up cell nor the task makes again."""
    effect, place = change.effect, change.place
    is_in_setup = place.cell.lines[place.line - 1].strip() in call.setup_source
    is_set_in_workers = (
        getattr(effect.node, "attr", None) in call.found.writes().attributes | call.pool.initializer.mentions
    )
    return effect.kind != "call" and call.has_run(place) and not is_in_setup and not is_set_in_workers
