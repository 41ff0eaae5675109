"""NB101, and the advice that several codes share: which cells to mark, and what must then be made again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.output import policy
from nbsafe.diagnostics.wording import listed, quoted, with_article
from nbsafe.guard.objects import CONTAINERS, is_a, is_notebook_function, is_one_of, own_name, variables
from nbsafe.guard.problem import Case, Problem, cell_name
from nbsafe.guard.sources import Place
from nbsafe.guard.trail import Trail

_ITEMS_SEARCHED = 1000


class Unloadable(NamedTuple):
    definition: object
    trail: Trail
    reason: str
    when_loading: bool
    if_marked: bool  # it would be the next problem, once the others are portable


def place_of(case: Case, definition: object) -> Place | None:
    """The cell whose statement made `definition`; for a method or nested class, that of the outer class."""
    name = case.namer.variable(definition) or (own_name(definition) or "").partition(".")[0]
    return case.log.definition_of(definition, name or None)


def unloadable_problem(case: Case, found: Sequence[Unloadable]) -> Problem:
    """One problem for all of them, so that one round of marking is enough."""
    by_name: dict[str, Unloadable] = {}
    for each in sorted(
        found, key=lambda each: (each.if_marked, policy.has_shown(("NB101", case.namer.name(each.definition))))
    ):
        by_name.setdefault(case.namer.name(each.definition), each)
    (name, first), *others = by_name.items()
    places = {name: place for name, each in by_name.items() if (place := place_of(case, each.definition))}
    noun = compiled.describe(first.definition) or ("class" if is_a(first.definition, type) else "function")
    if not callable(first.definition):
        noun = f"`{type(first.definition).__name__}` object"
    notes = [unloadable_note(name, noun, places.get(name), first.reason)]
    if others:
        notes.append(f"workers cannot load {quoted(name for name, _ in others)} either")
    remake = made_from(case, [each.trail for each in found], [each.definition for each in found], places.values())
    path = case.namer.parts(first.trail)
    if not any(name in part for part in path):
        path.append(name)
    return Problem(
        "NB101",
        tuple(by_name),
        f"workers cannot load `{name}`",
        path,
        tuple(notes),
        advice_to_mark(case, places.values(), remake),
        places,
        marking_fixes=True,
        remake=remake,
        when_loading=any(each.when_loading and not each.if_marked for each in found),
    )


def unloadable_note(name: str, noun: str, place: Place | None, reason: str) -> str:
    return f"`{name}` is {with_article(noun)} from {cell_name(place, 'the notebook')}; {reason}"


def made_from(
    case: Case, trails: Iterable[Trail], definitions: Collection[object], marked: Iterable[Place]
) -> tuple[str, ...]:
    """The variables that would still hold the old definitions after their cells, and the call's, have run again."""
    names = []
    for trail in trails:
        for step in trail.upwards():
            if variable := case.namer.variable(step.obj):
                names.append(variable)
            if step.step == "name":  # a global is looked up afresh, so what reads it need not be made again
                break
    classes = {id(definition) for definition in definitions}
    names += [name for name, value in variables().items() if _holds_instance(value, classes)]
    run_again = [*(place.cell for place in marked), case.log.current]
    kept = (name for name in names if not any(cell and name in cell.bindings for cell in run_again))
    return tuple(dict.fromkeys(kept))


def _holds_instance(value: Any, classes: set[int]) -> bool:
    items = value.values() if type(value) is dict else value if is_one_of(value, CONTAINERS) else [value]
    return not classes.isdisjoint(map(id, map(type, islice(items, _ITEMS_SEARCHED))))


def advice_to_mark(case: Case, places: Iterable[Place], remake: Sequence[str] = ()) -> str:
    ordered = sorted(places, key=lambda place: case.log.cells.index(place.cell))
    unmarked = [place for place in ordered if not place.cell.is_portable]
    if ordered and not unmarked:
        return (
            f"define it with a plain `def` or `class` statement at the top level of {cell_name(ordered[0], 'its cell')}"
        )
    names = list(dict.fromkeys(map(cell_name, unmarked))) or [cell_name(None)]
    advice = f"put `%%portable` at the top of {listed(names)} and run {'it' if len(names) == 1 else 'them'} again"
    return f"{advice}, then make {quoted(remake)} again" if remake else advice


def advice_for_new_pool(case: Case) -> str:
    return "make a new DataLoader" if case.route.call == "DataLoader" else "make a new pool"


def advice_for_setup(case: Case) -> str:
    """Set-up cells run in a worker before its first portable task, so the task has to be portable too."""
    advice = "move that line, with its `import`, to a cell that starts with `%%portable --setup`"
    if case.survey.has_portable:
        return advice
    own = (function for function, _ in case.survey.functions if is_notebook_function(function))
    place = next((place for function in own if (place := place_of(case, function))), None)
    if place is None:
        return f"{advice}, and make the task a function in a `%%portable` cell"
    return f"{advice}; also {advice_to_mark(case, [place])}"
