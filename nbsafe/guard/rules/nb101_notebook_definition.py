"""NB101: workers cannot load a notebook definition.

## What it does
Finds the functions, classes and numba objects from unmarked cells that the library cannot bring to its workers.

## Why is this bad?
A worker has not run the notebook's cells. It fails to find the name, and many libraries then wait for ever.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.output import Policy
from nbsafe.diagnostics.wording import quoted, with_article
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    is_a,
)
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.blame import Blame, blamed_for
from nbsafe.guard.rules.problem import Problem, cell_name
from nbsafe.guard.sources import Place
from nbsafe.guard.walk.trail import Trail


def check(case: Case) -> Iterator[Problem]:
    """One problem for all of them, so that one round of marking is enough."""
    found = blamed_for(case, "NB101")
    certain = [each.obstacle for each in found if not each.obstacle.visit.if_marked]
    if not certain:
        return

    def order(blame: Blame) -> tuple[bool, bool]:
        return blame.obstacle.visit.if_marked, Policy.here().has_shown(("NB101", case.namer.name(blame.definition)))

    by_name: dict[str, Blame] = {}
    for each in sorted(found, key=order):
        by_name.setdefault(case.namer.name(each.definition), each)
    (name, first), *others = by_name.items()
    remedy = marking(case, [(each.definition, _trail(each)) for each in found])
    noun = compiled.describe(first.definition) or ("class" if is_a(first.definition, type) else "function")
    if not callable(first.definition):
        noun = f"`{type(first.definition).__name__}` object"
    notes = [note(name, noun, remedy.places.get(name), first.reason)]
    if others:
        notes.append(f"workers cannot load {quoted(name for name, _ in others)} either")
    path = case.namer.parts(_trail(first))
    if not any(name in part for part in path):
        path.append(name)
    yield Problem(
        "NB101",
        tuple(by_name),
        f"workers cannot load `{name}`",
        path,
        tuple(notes),
        remedy.help,
        remedy.places,
        remedy,
        when_loading=any(each.when_loading for each in certain),
    )


def _trail(blame: Blame) -> Trail:
    trail = blame.obstacle.visit.trail
    return trail.parent if blame.obstacle.cause == "left_behind" and trail.parent else trail


def note(name: str, noun: str, place: Place | None, reason: str) -> str:
    return f"`{name}` is {with_article(noun)} from {cell_name(place, 'the notebook')}; {reason}"
