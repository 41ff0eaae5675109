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
from nbsafe.guard.objects import is_a, name_of, own_name
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.culprits import culprits_of


def check(call: CheckedCall) -> Iterator[Problem]:
    """Marking is offered only for a function or class. What `np.frompyfunc` gives, say, is neither."""
    for obstacle in culprits_of(call, "NB102"):
        visit, name = obstacle.visit, name_of(obstacle.definition)
        message = f"{call.route.call} cannot send {'a lambda' if name == 'lambda' else f'`{name}`'}"
        note = f"it is sent by its name, and {_why_no_name(own_name(visit.obj) or name)}"
        can_mark = type(visit.obj) is FunctionType or is_a(visit.obj, type)
        advice = marking(call, [visit]) if can_mark else "make it inside the task"
        yield Problem("NB102", message, visit.words(), [note], advice, subjects=[own_name(visit.obj) or name])


def _why_no_name(qualified_name: str) -> str:
    if qualified_name.endswith("<lambda>"):
        return "a lambda has none"
    outer, is_local, _ = qualified_name.partition(".<locals>")
    return f"this one exists only inside `{outer}`" if is_local else f"`{qualified_name}` does not lead to it"
