"""NB104: an object comes from an older definition.

## What it does
Finds functions, classes and their instances whose name has since been given to a new definition.

## Why is this bad?
They are sent by name, and pickle refuses a name that leads to another object.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.rules.blame import blamed_for
from nbsafe.guard.rules.problem import Problem, cell_name, line_name
from nbsafe.guard.walk.trail import Trail


def check(case: Case) -> Iterator[Problem]:
    for blame in blamed_for(case, "NB104"):
        yield _superseded(case, blame.obstacle.visit.trail, blame.definition, blame.obstacle.when_loading)


def _superseded(case: Case, trail: Trail, definition: object, when_loading: bool) -> Problem:
    name = own_name(definition) or case.namer.name(definition)
    in_notebook = module_name(definition) == "__main__" or name in notebook()
    place = case.sources.binding_of(name.partition(".")[0]) if in_notebook else None
    holders = [variable for step in trail.upwards() if (variable := case.namer.variable(step.obj))]
    note = f"`{name}` was defined again{f' in {cell_name(place)}' if place else ''}, and its name now means the new one"
    if holders:
        message = f"`{holders[0]}` comes from an older definition of `{name}`"
        advice = f"make {quoted(holders)} again{_by_running(case, holders)}; that loses any change made since"
    else:
        message = f"an object comes from an older definition of `{name}`"
        advice = "run only the line that makes the object again"
    path = case.namer.parts(trail)
    return Problem(
        "NB104", (name,), message, path, (note,), advice, {name: place} if place else {}, when_loading=when_loading
    )


def _by_running(case: Case, names: Iterable[str]) -> str:
    lines = [line_name(place) for name in names if (place := case.sources.binding_of(name))]
    return f", by running only {listed(lines)}" if lines else ""
