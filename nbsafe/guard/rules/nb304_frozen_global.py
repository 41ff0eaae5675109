"""NB304: a global changed after numba compiled it in.

## What it does
Finds globals whose value differs from the one that numba copied into a function of the task.

## Why is this bad?
The kernel goes on with the old value, and a worker that compiles the function uses the new one.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.guard.case import Case
from nbsafe.guard.rules.problem import Problem, line_name
from nbsafe.guard.walk.survey import Visit


def check(case: Case) -> Iterator[Problem]:
    # A forked worker has the kernel's machine code, unless portable code makes it compile anew.
    at_risk = [each for each in case.survey.compiled if case.route.start_method != "fork" or each.means == "replayed"]
    if not compiled.frozen_changes(*(visit.trail.obj for visit in at_risk)):
        return  # one by one, each callee would be read again for each of its callers
    holders: dict[str, list[Visit]] = {}  # callers first, and last the function that reads the global
    for visit in at_risk:
        for name in compiled.frozen_changes(visit.trail.obj):
            holders.setdefault(name, []).append(visit)
    for name, visits in holders.items():
        definitions = [compiled.defining_object(visit.trail.obj) for visit in reversed(visits)]
        places = {case.namer.name(each): case.place_of(each) for each in definitions}
        reader = next(iter(places))
        lines = listed(line_name(place) if place else "the notebook" for place in places.values())
        yield Problem(
            "NB304",
            (name,),
            f"`{name}` changed after numba compiled it into `{reader}`",
            [*case.namer.parts(visits[-1].trail), name],
            (f"in the kernel `{reader}` goes on using the old value, while workers may use the new one",),
            f"pass `{name}` to `{reader}` as an argument, or run only the definition of {quoted(places)} "
            f"({lines}) again after each change",
            {each: place for each, place in places.items() if place},
        )
