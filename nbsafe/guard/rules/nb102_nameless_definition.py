"""NB102: a lambda or local definition cannot be sent.

## What it does
Finds lambdas, local functions and local classes, and functions that a library generated under a made-up name.

## Why is this bad?
The library sends these by name, and no name leads to them.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import is_a, module_name
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.culprits import culprits_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.findings import Obstacle


def check(call: CheckedCall) -> Iterator[Problem]:
    for culprit in culprits_of(call, "NB102"):
        yield _nameless(call, culprit.obstacle)


def _nameless(call: CheckedCall, obstacle: Obstacle) -> Problem:
    """Words the problem. Marking is offered only for a function or class that a known, unmarked cell made."""
    obj, name = obstacle.path.obj, obstacle.detail
    kind = "class" if is_a(obj, type) else "function"
    if name.endswith("<lambda>"):
        variable = call.namer.variable(obj)
        what, why = f"the lambda `{variable}`" if variable else "a lambda", "a lambda has none"
    elif "<locals>" in name:
        outer = name.partition(".<locals>")[0]
        what, why = f"the local {kind} `{call.namer.name(obj)}`", f"this one exists only inside `{outer}`"
    else:
        what, why = f"`{call.namer.name(obj)}`", f"this one's own name, `{name}`, does not lead to it"
    message, path = f"{call.route.call} cannot send {what}", call.namer.parts(obstacle.path)
    note = f"{call.route.call} sends a {kind} by its name, and {why}"

    if kind != "class" and type(obj) is not FunctionType:  # such as what `np.frompyfunc` gives
        return Problem("NB102", (name,), message, path, (note,), "make it inside the task")
    place = _where_made(call, obj, name)
    if place is None or place.cell.portable:
        advice = f"define it with `{'class' if kind == 'class' else 'def'}` at the top level of a `%%portable` cell"
        return Problem("NB102", (name,), message, path, (note,), advice)
    remedy = marking(call, [(obj, obstacle.path)], place=place)
    return Problem("NB102", (name,), message, path, (note,), remedy.help, remedy.places, remedy)


def _where_made(call: CheckedCall, obj: object, name: str) -> CellLine | None:
    """The line of its code; or else that of the function that made it, or of the variable that holds it."""
    if type(obj) is FunctionType and (place := call.sources.place_of_code(obj.__code__)):
        return place
    is_local = "<locals>" in name and module_name(obj) == "__main__"
    holders = [name.partition(".")[0] if is_local else None, call.namer.variable(obj)]
    return next(filter(None, (call.sources.binding_of(holder) for holder in holders if holder)), None)
