"""NB102: a lambda or local definition cannot be sent.

## What it does
Finds lambdas, local functions and classes, and methods that are bound under another name than their own.

## Why is this bad?
The library sends these by name, and no name leads to them.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType

from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    is_a,
    module_name,
)
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.blame import blamed_for
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import Obstacle


def check(case: Case) -> Iterator[Problem]:
    for blame in blamed_for(case, "NB102"):
        yield (_misnamed_method if blame.obstacle.cause == "method" else _nameless)(case, blame.obstacle)


def _nameless(case: Case, obstacle: Obstacle) -> Problem:
    trail, obj = obstacle.visit.trail, obstacle.visit.trail.obj
    path, name, variable = case.namer.parts(trail), obstacle.detail, case.namer.variable(obj)
    kind = "class" if is_a(obj, type) else "function"
    outer = name.partition(".<locals>")[0]
    if name.endswith("<lambda>"):
        what, why = f"the lambda `{variable}`" if variable else "a lambda", "a lambda has none"
    elif "<locals>" in name:
        what, why = f"the local {kind} `{case.namer.name(obj)}`", f"this one exists only inside `{outer}`"
    else:
        what, why = f"`{case.namer.name(obj)}`", f"this one's own name, `{name}`, does not lead to it"
    note = f"{case.route.call} sends a {kind} by its name, and {why}"
    place = case.sources.place_of_code(obj.__code__) if type(obj) is FunctionType else None
    if "<locals>" in name and module_name(obj) == "__main__":
        place = place or case.sources.binding_of(outer.partition(".")[0])
    place = place or (case.sources.binding_of(variable) if variable else None)
    if place is None or place.cell.portable or not (kind == "class" or type(obj) is FunctionType):
        advice = f"define it with `{'class' if kind == 'class' else 'def'}` at the top level of a `%%portable` cell"
        if kind != "class" and type(obj) is not FunctionType:  # such as what `np.frompyfunc` gives
            advice = "make it inside the task"
        return Problem("NB102", (name,), f"{case.route.call} cannot send {what}", path, (note,), advice)
    remedy = marking(case, [(obj, trail)], place=place)
    return Problem(
        "NB102", (name,), f"{case.route.call} cannot send {what}", path, (note,), remedy.help, remedy.places, remedy
    )


def _misnamed_method(case: Case, obstacle: Obstacle) -> Problem:
    trail, name = obstacle.visit.trail, obstacle.detail
    message = f"{case.route.call} cannot send the method `{name}`"
    note = f"a method is sent by its name, and the object has nothing called `{name}`"
    advice = "give it a name with one leading underscore instead of two"
    if not name.startswith("__"):
        advice = "define it with `def` in the class, and put `@functools.wraps` on the wrapper in any decorator it has"
    return Problem("NB102", (name,), message, [*case.namer.parts(trail), name], (note,), advice, when_loading=True)
