"""NB301: a pool was started before an edit.

## What it does
Compares the notebook's names that an unmarked task reads with what they were when the pool's workers were forked.

## Why is this bad?
The workers go on with the old code and values, and give an answer that looks right.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    notebook,
    variables,
)
from nbsafe.guard.rules.advice import advice_for_new_pool, marking
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers.fingerprints import fingerprint, of_attributes


def check(case: Case) -> Iterator[Problem]:
    workers = case.pool.oldest()
    if workers is None or workers.inherited is None:
        return
    own = set(case.pool.initializer_assigns)
    own.update(*(global_use(function.__code__).assigned_first for function, _ in case.survey.functions))
    present = variables()
    reads = {read.name: read for read in reversed(case.survey.reads) if read.means == "inherited"}
    stale = [
        read
        for name, read in reversed(reads.items())
        if name in present and name not in own and workers.inherited.get(name) != fingerprint(present[name])
        if name not in workers.inherited or not _is_cache(case, name, workers.inherited)
    ]
    if not stale:
        return
    first, names = stale[0], [read.name for read in stale]
    is_new = first.name not in workers.inherited
    message = f"the running workers {'do not have' if is_new else 'have an older'} `{first.name}`"
    notes = [f"they are copies of the kernel from when they started, and `{first.name}` has "]
    notes[0] += "been defined since" if is_new else "changed since"
    if names[1:]:
        notes.append(f"the same goes for {quoted(names[1:])}")
    remedy = marking(case, _named_on(case, [read.trail for read in stale]))
    can_mark = bool(remedy.places) and not any(place.cell.portable for place in remedy.places.values())
    advice = advice_for_new_pool(case) + (f", or {remedy.help}" if can_mark else "")
    kills_worker = any(read.reader is None and read.name not in workers.inherited for read in stale)
    path = case.namer.parts(first.trail)
    yield Problem(
        "NB301",
        tuple(names),
        message,
        path,
        tuple(notes),
        advice,
        remedy.places,
        remedy if can_mark else None,
        when_loading=kills_worker,
    )


def _is_cache(case: Case, name: str, inherited: dict[object, int]) -> bool:
    """The task fills it itself, so calling the task in the kernel changes it without changing any result."""
    made = [changes(function.__code__) for function, _ in case.survey.functions]
    if any(name in each.changed for each in made):
        return True
    present = of_attributes(notebook()[name])
    differing = {attribute for attribute, each in present.items() if inherited.get((name, attribute)) != each}
    return bool(differing) and not differing.difference(*(each.attributes for each in made))


def _named_on(case: Case, trails: list[Trail]) -> list[tuple[object, Trail | None]]:
    """The definitions that pickle sends by name. Once they are portable, all that they read follows."""
    leading = {id(step.obj) for trail in trails for step in trail.upwards()}
    named = (read.trail for read in case.survey.reads if read.reader is None)
    return [(trail.obj, trail) for trail in named if id(trail.obj) in leading]
