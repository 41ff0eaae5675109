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

import ast
from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import listed
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.findings import Visit


def check(call: CheckedCall) -> Iterator[Problem]:
    # A forked worker has the kernel's machine code, unless portable code makes it compile anew.
    at_risk = [
        each for each in call.found.compiled if each.way == "replayed" or not (call.is_forked or each.way == "imported")
    ]
    if not compiled.frozen_changes(*(visit.obj for visit in at_risk)):
        return  # asking of all at once is quicker: one by one, each callee is read again for each of its callers
    holders: dict[str, list[Visit]] = {}  # first the function that reads the global, then its callers
    for visit in reversed(at_risk):
        for name in compiled.frozen_changes(visit.obj):
            holders.setdefault(name, []).append(visit)
    for name, visits in holders.items():
        definitions = [compiled.defining_object(visit.obj) for visit in visits]
        places = {call.namer.name(each): call.place_of(each) for each in definitions}
        reader = next(iter(places))
        message = f"`{name}` changed after numba compiled it into `{reader}`"
        note = f"in the kernel `{reader}` goes on using the old value, while workers may use the new one"
        again = _how_to_define_again(places)
        advice = f"pass `{name}` to `{reader}` as an argument; or, after each change to `{name}`, {again}"
        known = {each: place for each, place in places.items() if place}
        yield Problem("NB304", (name,), message, [*call.namer.parts(visits[0].path), name], (note,), advice, known)


def _how_to_define_again(places: dict[str, CellLine | None]) -> str:
    """Help that says to define these functions again, so that numba compiles them with the new value.

    It names the lines, and not their cells: running a whole cell may well set the global back to its old value.
    """
    definitions = listed(f"`{name}` ({_lines_of(place)})" if place else f"`{name}`" for name, place in places.items())
    is_portable = any(place and place.cell.portable for place in places.values())
    cell = "a new `%%portable` cell" if is_portable else "a new cell"
    return f"define {definitions} again: copy only those lines to {cell} below the change, and run it"


def _lines_of(place: CellLine) -> str:
    """The whole statement at this line, with its decorators, as in "In [3], lines 3 to 5"."""
    for node in ast.walk(place.cell.tree):
        if isinstance(node, ast.stmt) and node.lineno == place.line and node.end_lineno:
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first < node.end_lineno:
                return f"{cell_label(place.cell.count)}, lines {first} to {node.end_lineno}"
    return str(place)
