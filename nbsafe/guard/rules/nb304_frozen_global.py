"""NB304: a global changed after numba compiled it in.

## What it does
Finds globals whose value differs from the one that numba copied into a function of the task.

    @numba.njit
    def scaled(x): return x * SCALE
    scaled(1)                     # compiles it, with `SCALE` as a constant
    SCALE = 20

## Why is this bad?
The kernel goes on with the old value, and a worker that compiles the function uses the new one.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.wording import listed
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import name_of
from nbsafe.guard.rules.advice import cell_name
from nbsafe.guard.sources import CellLine


def check(call: CheckedCall) -> Iterator[Problem]:
    """Gives a problem for each such global, and names the function that reads it and those that call that one.

    The help names their lines, and not their cells: running a whole cell may well set the global back.
    """
    # A forked worker has the kernel's machine code, unless portable code makes it compile anew.
    at_risk = [
        each for each in call.found.compiled if each.way == "replayed" or not (call.is_forked or each.way == "imported")
    ]
    for name in dict.fromkeys(compiled.frozen_changes(*(visit.obj for visit in at_risk))):
        holders = [visit for visit in reversed(at_risk) if name in compiled.frozen_changes(visit.obj)]
        definitions = [compiled.defining_object(visit.obj) for visit in holders]
        places = {name_of(each): call.sources.definition_of(each) for each in definitions}
        reader, again = name_of(definitions[0]), listed(f"`{each}`{_lines_of(place)}" for each, place in places.items())
        cell = "`%%portable` cell" if any(place and place.cell.portable for place in places.values()) else "cell"
        message = f"`{name}` changed after numba compiled it into `{reader}`"
        note = f"in the kernel `{reader}` goes on using the old value, while workers may use the new one"
        advice = f"pass `{name}` to `{reader}` as an argument; or, after each change to `{name}`, define {again} again"
        advice += f": copy only those lines to a new {cell} below the change, and run it"
        yield Problem("NB304", message, holders[0].words(name), [note], advice, places)


def _lines_of(place: CellLine | None) -> str:
    """The whole statement at this line, as in " (In [3], lines 3 to 5)"."""
    lines = place.statement(with_body=True) if place else ()
    return f" ({cell_name(place)}, lines {lines[0]} to {lines[-1]})" if lines else ""
