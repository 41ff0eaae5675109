"""The advice that several codes share. It never asks for a whole cell to be run again, which may undo later work."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from nbsafe.diagnostics.wording import listed, move_to_setup
from nbsafe.guard.case import Case
from nbsafe.guard.objects import CONTAINERS, is_notebook_function, is_one_of, look_up, own_name, variables
from nbsafe.guard.rules.problem import Marking, cell_name, line_name
from nbsafe.guard.sources import Place
from nbsafe.guard.walk.survey import INITIALIZERS
from nbsafe.guard.walk.trail import Trail

_ITEMS_SEARCHED = 1000


def marking(
    case: Case, found: Iterable[tuple[object, Trail | None]], *, new_pool: bool = False, place: Place | None = None
) -> Marking:
    """For these definitions, each with the trail that led to it. `place` is for one that its name does not lead to."""
    pairs = list(found)
    places = {case.namer.name(each): at for each, _ in pairs if (at := place or case.place_of(each))}
    names = [(_name_to_add(case, each, trail), places.get(case.namer.name(each))) for each, trail in pairs]
    trails = [trail for _, trail in pairs if trail]
    new_pool = new_pool or (case.route.pool is not None and any(trail.root in INITIALIZERS for trail in trails))
    add = tuple(dict.fromkeys(name for name, _ in names if name))
    remake = _made_from(case, trails, [each for each, _ in pairs], places.values())
    return Marking(
        advice_to_mark(case, names) + (", then make a new pool" if new_pool else ""), places, add, remake, new_pool
    )


def _name_to_add(case: Case, definition: object, trail: Trail | None) -> str | None:
    """Its own name; or, for a lambda in a list or a class that has been replaced, the variable that holds it."""
    name = own_name(definition)
    if name and look_up("__main__", name) is definition:
        return name
    holders = [definition, *(step.obj for step in (trail.upwards() if trail else ()))]
    if variable := next(filter(None, map(case.namer.variable, holders)), None):
        return variable
    item = next(filter(None, map(case.namer.place_in_variable, holders)), None)
    return item and item.partition("[")[0]


def advice_to_mark(case: Case, found: Collection[tuple[str | None, Place | None]]) -> str:
    """For definitions, each with the name that `%portable add` takes for it, if it has one, and its place."""
    unmarked = [(name, place) for name, place in found if not (place and place.cell.portable)]
    if not unmarked:
        where = cell_name(next((place for _, place in found), None), "its cell")
        return f"define it with a plain `def` or `class` statement at the top level of {where}"
    running = case.sources.current
    own = [(name, place) for name, place in unmarked if place and place.cell is running]
    earlier = [(name, place) for name, place in unmarked if not (place and place.cell is running)]
    steps = []
    if named := [(name, place) for name, place in earlier if name]:
        places = sorted((place for _, place in named if place), key=lambda place: case.sources.cells.index(place.cell))
        cells = listed(map(cell_name, places)) or cell_name(None)
        names = " ".join(dict.fromkeys(name for name, _ in named))
        steps.append(
            f"run `%portable add {names}` (to keep that after a restart, put `%%portable` at the top of {cells})"
        )
    if nameless := [place for name, place in earlier if not name]:
        lines = listed(line_name(place) for place in nameless if place) or "the notebook"
        steps.append(f"move only the statement that makes it ({lines}) to a new `%%portable` cell, and run that")
    if own:  # running the cell again, as the user is about to, would replace what was added
        steps.append(f"put `%%portable` at the top of {cell_name(own[0][1], 'this cell')} and run it again")
        if all(name for name, _ in own):
            steps[-1] += (
                f", or put `%portable add {' '.join(dict.fromkeys(str(name) for name, _ in own))}` above the call"
            )
    return "; then ".join(steps)


def _made_from(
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
    run_again = [*(place.cell for place in marked), case.sources.current]
    kept = (name for name in names if not any(cell and name in cell.bindings for cell in run_again))
    return tuple(dict.fromkeys(kept))


def _holds_instance(value: Any, classes: set[int]) -> bool:
    items = value.values() if type(value) is dict else value if is_one_of(value, CONTAINERS) else [value]
    return not classes.isdisjoint(map(id, map(type, islice(items, _ITEMS_SEARCHED))))


def advice_for_new_pool(case: Case) -> str:
    if case.route.pickler == "dask":
        return "restart the workers with `client.restart()`, which also drops the results that they hold"
    return "make a new DataLoader" if case.route.call == "DataLoader" else "make a new pool"


def restart_advice(case: Case) -> str:
    if (
        case.route.call.startswith(("joblib", "loky"))
        and case.route.pickler != "dask"
        and case.route.start_method == "spawn"
    ):
        return "stop the old workers with `from joblib.externals import loky; loky.get_reusable_executor().shutdown()`"
    return advice_for_new_pool(case)


def advice_for_setup(case: Case, line: str = "that line") -> str:
    """Set-up cells run in a worker before its first portable task, so the task has to be portable too."""
    advice = move_to_setup(line)
    if case.survey.has_portable:
        return advice
    if (task := _task_to_mark(case)) is None:
        return f"{advice}, and make the task a function in a `%%portable` cell"
    return f"{advice}; also {marking(case, [(task, None)]).help}"


def advice_to_take_settings(case: Case) -> str | None:
    """For a setting that would follow the task, if that were portable. None if marking it would not help."""
    task = _task_to_mark(case) if case.route.takes_settings and not case.route.starts_process else None
    return None if task is None else f"a portable task takes it along: {marking(case, [(task, None)]).help}"


def _task_to_mark(case: Case) -> object | None:
    own = (function for function, _ in case.survey.functions if is_notebook_function(function))
    return next((function for function in own if case.place_of(function)), None)
