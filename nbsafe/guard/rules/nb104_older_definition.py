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
from nbsafe.guard.objects import module_name, notebook, own_name
from nbsafe.guard.rules.advice import cell_name
from nbsafe.guard.rules.culprits import culprits_of


def check(call: CheckedCall) -> Iterator[Problem]:
    for culprit in culprits_of(call, "NB104"):
        obstacle = culprit.obstacle
        name = own_name(culprit.definition) or call.namer.name(culprit.definition)
        in_notebook = module_name(culprit.definition) == "__main__" or name in notebook()
        place = call.sources.binding_of(name.partition(".")[0]) if in_notebook else None
        where = f" in {cell_name(place)}" if place else ""
        note = f"`{name}` was defined again{where}, and its name now means the new one"
        if holders := [variable for step in obstacle.path.upwards() if (variable := call.namer.variable(step.obj))]:
            lines = listed(str(line) for holder in holders if (line := call.sources.binding_of(holder)))
            how = f", by running only {lines}" if lines else ""
            message = f"`{holders[0]}` comes from an older definition of `{name}`"
            advice = f"make {quoted(holders)} again{how}; that loses any change made since"
        else:
            message = f"an object comes from an older definition of `{name}`"
            advice = "run only the line that makes the object again"
        path, places = call.namer.parts(obstacle.path), {name: place} if place else {}
        yield Problem("NB104", (name,), message, path, (note,), advice, places, when_loading=obstacle.when_loading)
