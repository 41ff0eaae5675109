"""NB103: an object cannot be sent.

## What it does
Finds generators, locks, open files, connections and the like in what a task holds or reads.

## Why is this bad?
They belong to one process. The library's own error names only a type, and not where the object is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    CONTAINERS,
    is_users_own,
    notebook,
)
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.advice import advice_for_setup
from nbsafe.guard.rules.blame import blamed_for, outermost_known
from nbsafe.guard.rules.problem import Problem, line_name
from nbsafe.guard.walk import parts, picklers
from nbsafe.guard.walk.survey import Obstacle
from nbsafe.guard.walk.trail import Trail


def check(case: Case) -> Iterator[Problem]:
    for blame in blamed_for(case, "NB103"):
        obstacle = blame.obstacle
        is_numbas = obstacle.cause == "numba" and not outermost_known(obstacle.visit.trail)
        yield (_numba_data if is_numbas else _unsendable)(case, obstacle)


def _unsendable(case: Case, obstacle: Obstacle) -> Problem:
    culprit = obstacle.visit.trail
    known = outermost_known(culprit)
    library_object = _library_object_around(known or culprit)
    blamed = library_object or known or culprit
    kind = kinds.kind_of(blamed.obj) or kinds.unknown_kind(blamed.obj)
    owner = next((step for step in blamed.upwards() if step.step not in ("item", "key", "hidden")), blamed)
    is_global = owner.step == "name" and notebook().get(str(owner.key)) is owner.obj
    variable = str(owner.key) if is_global else case.namer.variable(blamed.obj)
    place = case.sources.binding_of(variable) if variable else None
    making_line = place.cell.lines[place.line - 1] if place else ""
    general_noun = kind.noun  # a pool's thread may know less of it, and must not report it a second time
    if kind is kinds.DATABASE:
        kind = kinds.of_database(blamed.obj, making_line)
    note, advice, places = kind.reason, kind.advice, {}
    if owner.step == "attribute" and owner.parent and is_users_own(owner.parent.obj):
        advice = kind.advice_for_attribute or advice
    elif is_global and kind.making:
        line = f"the line that {kind.making.does}" + (f" ({line_name(place)})" if place else "")
        advice = f"{kind.making.do} inside the task, or {advice_for_setup(case, line)}"
        if helper := _own_function_in(making_line):
            note += f"; it comes from `{helper}`, so first take out of that whatever must not run in every worker"
        places = {str(owner.key): place} if place else {}
    if obstacle.cause == "fork_lock":
        note = "it was made for forked workers, and these workers are spawned"
        advice = 'make it from the same context as the workers, as in `multiprocessing.get_context("spawn").Lock()`'
    elif library_object:
        held = kinds.kind_of((known or culprit).obj) or kinds.unknown_kind(culprit.obj)
        note = f"it holds {held.noun}; {held.reason}"
    name = case.namer.parts(blamed)[-1]
    message = f"`{name}` is {kind.noun}, which cannot be sent to workers"
    subject = (general_noun, re.sub(r"\[[\d…]+\]", "", name))
    path = case.namer.parts(known or culprit)
    return Problem("NB103", (subject,), message, path, (note,), advice, places, when_loading=obstacle.when_loading)


def _own_function_in(line: str) -> str | None:
    """A helper that opens a database often creates or empties its tables too."""
    called = re.findall(r"(?<![.\w])(\w+)\(", line)
    return next((name for name in called if name in notebook() and is_users_own(notebook()[name])), None)


def _library_object_around(culprit: Trail) -> Trail | None:
    """Users cannot change a library's private attributes, so blame the object that has them."""
    found = None
    for step in culprit.upwards():
        if step.parent is None or step.step == "name" or is_users_own(step.parent.obj):
            break
        if step.step == "attribute" and str(step.key).startswith("_"):
            found = step.parent
    return found


def _numba_data(case: Case, obstacle: Obstacle) -> Problem:
    trail = obstacle.visit.trail
    path, noun = case.namer.parts(trail), with_article(compiled.describe(trail.obj) or "numba object")
    advice = "send its contents as a plain list, dict or array, and make it again inside the task"
    message = f"`{path[-1]}` is {noun}, which cannot be sent to workers"
    return Problem(
        "NB103", ((noun, path[-1]),), message, path, (obstacle.detail,), advice, when_loading=obstacle.when_loading
    )


def too_deep(case: Case) -> Problem:
    """For a library whose pickler ran out of stack."""
    roots = [Trail(obj, "root", label) for label, obj in case.objects.items()]
    arguments = [part for root in roots if type(root.obj) in CONTAINERS for part in parts.of_container(root, 20)]
    culprit = next((each for each in [*arguments, *roots] if picklers.refuses(each.obj, "cloudpickle")), roots[0])
    path = case.namer.parts(culprit)
    return Problem(
        "NB103",
        ("too deep",),
        f"`{path[-1]}` is nested too deeply to be sent to workers",
        path,
        ("pickle follows each link in a chain of objects, and gives up after a few hundred",),
        "keep the items in a list, and link them by their positions in it",
    )
