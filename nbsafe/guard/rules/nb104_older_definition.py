"""NB104: an object comes from an older definition.

## What it does
Finds functions, classes and their instances whose name has since been given to a new definition.

    class Model: ...
    model = Model()
    class Model: ...      # the cell is run again, and `model` keeps the first class

## Why is this bad?
They are sent by name, and pickle refuses a name that leads to another object.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import own_name, variable_of
from nbsafe.guard.rules.culprits import culprits_of


def check(call: CheckedCall) -> Iterator[Problem]:
    """The help names the lines that made the variables on the path, since their cells may do much else."""
    for obstacle in culprits_of(call, "NB104"):
        name, path = own_name(obstacle.definition), obstacle.visit.words()
        place = call.sources.binding_of(name.partition(".")[0])
        note = f"`{name}` was defined again{f' in {place}' if place else ''}, and its name now means the new one"
        holders = [variable for visit in obstacle.visit.upwards() if (variable := variable_of(visit.obj))]
        lines = listed(str(line) for line in map(call.sources.binding_of, holders) if line) or "the line that makes it"
        message = f"{quoted(holders[:1]) or 'an object'} comes from an older definition of `{name}`"
        advice = f"make {quoted(holders) or 'it'} again, by running only {lines}; that loses any change made since"
        yield Problem("NB104", message, path, [note], advice, {name: place}, obstacle.stage == "loading", [name])
