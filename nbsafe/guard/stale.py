"""Notebook values that workers will see differently from the kernel (NB301, NB304, NB305)."""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.compiled import inspection as compiled
from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.guard.code import changes, global_use
from nbsafe.guard.fingerprints import fingerprint, of_attributes
from nbsafe.guard.marking import advice_for_new_pool, advice_to_mark, place_of
from nbsafe.guard.objects import is_notebook_function, notebook, variables
from nbsafe.guard.pools import Initialized
from nbsafe.guard.problem import Case, Problem, cell_name
from nbsafe.guard.sources import Place
from nbsafe.guard.survey import INITIALIZERS, Visit, Way
from nbsafe.guard.trail import Trail


def notebook_state() -> dict[object, int]:
    state: dict[object, int] = {}
    for name, value in variables().items():
        state[name] = fingerprint(value)
        state.update({(name, attribute): each for attribute, each in of_attributes(value).items()})
    return state


def remember_initializer(case: Case) -> None:
    for function, visit in case.survey.functions:
        if visit.trail.root in INITIALIZERS and is_notebook_function(function):
            own_copy = visit.way is Way.CLOUDPICKLE
            name = case.namer.name(function)
            for changed in changes(function.__code__).changed:
                case.pool.initialized[changed] = Initialized(name, place_of(case, function), own_copy)
            case.pool.initializer_assigns |= global_use(function.__code__).assigned
            case.pool.initializer_reads |= set(global_use(function.__code__).names)
    if INITIALIZERS.issuperset(case.objects):
        case.pool.initializer_mentions |= case.survey.names


def forked_before_edit(case: Case) -> Iterator[Problem]:
    workers = case.pool.oldest()
    if workers is None or workers.inherited is None:
        return
    own = set(case.pool.initializer_assigns)
    own.update(*(global_use(function.__code__).assigned_first for function, _ in case.survey.functions))
    present = variables()
    reads = {read.name: read for read in reversed(case.survey.reads) if read.way is Way.INHERITED}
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
    places = _places_of_named(case, [read.trail for read in stale])
    advice = advice_for_new_pool(case)
    marking_fixes = bool(places) and not any(place.cell.is_portable for place in places.values())
    if marking_fixes:
        advice += f", or {advice_to_mark(case, places.values())}"
    kills_worker = any(read.reader is None and read.name not in workers.inherited for read in stale)
    path = case.namer.parts(first.trail)
    yield Problem(
        "NB301", tuple(names), message, path, tuple(notes), advice, places, marking_fixes, when_loading=kills_worker
    )


def _is_cache(case: Case, name: str, inherited: dict[object, int]) -> bool:
    """The task fills it itself, so calling the task in the kernel changes it without changing any result."""
    made = [changes(function.__code__) for function, _ in case.survey.functions]
    if any(name in each.changed for each in made):
        return True
    present = of_attributes(notebook()[name])
    differing = {attribute for attribute, each in present.items() if inherited.get((name, attribute)) != each}
    return bool(differing) and not differing.difference(*(each.attributes for each in made))


def _places_of_named(case: Case, trails: list[Trail]) -> dict[str, Place]:
    """Where the definitions that pickle sends by name are. Once they are portable, all that they read follows."""
    named = [read for read in case.survey.reads if read.reader is None]
    leading = {id(step.obj) for trail in trails for step in trail.upwards()}
    return {
        read.name: place
        for read in named
        if id(read.trail.obj) in leading and (place := place_of(case, read.trail.obj))
    }


def frozen_globals(case: Case) -> Iterator[Problem]:
    holders: dict[str, list[Visit]] = {}  # callers first, and last the function that reads the global
    for visit in case.survey.compiled:
        # A forked worker has the kernel's machine code, unless portable code makes it compile anew.
        if case.route.start_method != "fork" or visit.way is Way.REPLAYED:
            for name in compiled.frozen_changes(visit.trail.obj):
                holders.setdefault(name, []).append(visit)
    for name, visits in holders.items():
        definitions = [compiled.defining_object(visit.trail.obj) for visit in reversed(visits)]
        places = {case.namer.name(each): place_of(case, each) for each in definitions}
        reader = next(iter(places))
        cells = listed(cell_name(place, "the notebook") for place in places.values())
        yield Problem(
            "NB304",
            (name,),
            f"`{name}` changed after numba compiled it into `{reader}`",
            [*case.namer.parts(visits[-1].trail), name],
            (f"in the kernel `{reader}` goes on using the old value, while workers may use the new one",),
            f"pass `{name}` to `{reader}` as an argument, or define {quoted(places)} again (from {cells}) "
            "after each change",
            {each: place for each, place in places.items() if place},
        )


def overwritten_by_tasks(case: Case) -> Iterator[Problem]:
    for read in case.survey.reads:
        setter = case.pool.initialized.get(read.name)
        if setter is None or read.reader is None or read.trail.root in INITIALIZERS:
            continue
        if not setter.has_own_copy and read.way is not Way.CLOUDPICKLE:
            continue
        reader = case.namer.name(read.reader)
        found = {setter.name: setter.place, reader: place_of(case, read.reader)}
        places = {name: place for name, place in found.items() if place}
        instead = "the kernel's value instead" if read.name in notebook() else "no such name"
        yield Problem(
            "NB305",
            (read.name,),
            f"`{reader}` will not see the `{read.name}` that `{setter.name}` sets",
            case.namer.parts(read.trail),
            (f"{case.route.call} sends each function with globals of its own, so `{reader}` finds {instead}",),
            advice_to_mark(case, places.values()) + ", then make a new pool",
            places,
            marking_fixes=True,
        )
