"""Words the help that several codes share: making definitions portable, replacing workers, and set-up cells.

Help never asks for an earlier cell to be run again, since that may undo later work, such as a fitted model.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import SETUP_CELL, listed
from nbsafe.guard.checked_call import CheckedCall, Marking
from nbsafe.guard.objects import is_notebook_function, look_up, notebook, own_name
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.findings import INITIALIZERS
from nbsafe.guard.walk.paths import ObjectPath

_LOADS_NBSAFE = re.compile(r"(?m)^\s*(%(?:re)?load_ext\s+nbsafe\b|nbsafe\.load\(.*)")


def cell_name(place: CellLine | None, fallback: str = "the cell that defines it") -> str:
    """ "In [3]", or the fallback if the place or its cell's number is unknown."""
    return fallback if place is None or place.cell.count is None else cell_label(place.cell.count)


def line_that_loads_nbsafe(cell: Cell) -> str | None:
    """The line by which this cell loads nbsafe, or None.

    Such a cell cannot be marked: in a new kernel, `%%portable` is unknown until that line has run.
    """
    match = _LOADS_NBSAFE.search(cell.raw)
    return match[1] if match else None


def marking(
    call: CheckedCall,
    definitions: Iterable[tuple[object, ObjectPath | None]],
    *,
    new_pool: bool = False,
    place: CellLine | None = None,
) -> Marking:
    """How to make these definitions portable. Each comes with the path that led to it, if there is one.

    `place` is where a lambda or local definition was made, which its name cannot tell.
    """
    places: dict[str, CellLine] = {}
    to_add: list[tuple[str | None, CellLine | None]] = []
    for definition, path in definitions:
        if its_place := place or call.place_of(definition):
            places[call.namer.name(definition)] = its_place
        to_add.append((_name_to_add(call, definition, path), its_place))
        # A pool keeps the initializer that it was made with.
        new_pool |= call.route.pool is not None and path is not None and path.root in INITIALIZERS
    advice = advice_to_mark(call, to_add) + (", then make a new pool" if new_pool else "")
    return Marking(advice, places, tuple(dict.fromkeys(name for name, _ in to_add if name)), new_pool)


def _name_to_add(call: CheckedCall, definition: object, path: ObjectPath | None) -> str | None:
    """What to give `%portable add`: its own name, a variable that holds it, or the function that made it."""
    name = own_name(definition) or ""
    if name and look_up("__main__", name) is definition:
        return name
    holders = [definition, *(step.obj for step in (path.upwards() if path else ()))]
    if variable := next(filter(None, map(call.namer.variable, holders)), None):
        return variable
    if item := next(filter(None, map(call.namer.item_of_variable, holders)), None):
        return item[0]
    maker = name.partition(".")[0]
    return maker if "<locals>" in name and maker in notebook() else None


def advice_to_mark(call: CheckedCall, definitions: Collection[tuple[str | None, CellLine | None]]) -> str:
    """Words how to make some definitions portable, which depends on where each one is.

        in an earlier cell, with a name     run `%portable add`
        in an earlier cell, without one     move its statement to a new `%%portable` cell
        in the running cell                 mark this cell, and run it again
        all in cells that are marked        write it as a plain `def` or `class` at the top level

    Each definition is given as the name that `%portable add` takes for it, if it has one, and its place.
    """
    unmarked = [(name, place) for name, place in definitions if not (place and place.cell.portable)]
    if not unmarked:
        where = cell_name(next((place for _, place in definitions), None), "its cell")
        return f"define it with a plain `def` or `class` statement at the top level of {where}"
    running = call.sources.current
    here = [(name, place) for name, place in unmarked if place and place.cell is running]
    earlier = [(name, place) for name, place in unmarked if not (place and place.cell is running)]
    steps = []
    if names := " ".join(dict.fromkeys(name for name, _ in earlier if name)):
        places = [place for name, place in earlier if name and place]
        steps.append(f"run `%portable add {names}` (to keep that after a restart, {_put_marker(call, places)})")
    if nameless := [place for name, place in earlier if not name]:
        lines = listed(str(place) for place in nameless if place) or "the notebook"
        steps.append(f"move only the statement that makes it ({lines}) to a new `%%portable` cell, and run that")
    if here:  # running the cell again, as the user is about to, would replace what `%portable add` had made portable
        step = f"{_put_marker(call, [place for _, place in here])} and run it again"
        if all(name for name, _ in here):
            step += f", or put `%portable add {' '.join(dict.fromkeys(str(name) for name, _ in here))}` above the call"
        steps.append(step)
    return "; then ".join(steps)


def _put_marker(call: CheckedCall, places: list[CellLine]) -> str:
    places = sorted(places, key=lambda place: call.sources.cells.index(place.cell))
    cells = listed(map(cell_name, places)) or cell_name(None)
    if loading := next(filter(None, (line_that_loads_nbsafe(place.cell) for place in places)), None):
        return f"move `{loading}` to a first cell of its own, and begin what is left of {cells} with `%%portable`"
    return f"put `%%portable` at the top of {cells}"


def advice_for_new_pool(call: CheckedCall) -> str:
    """How to replace the workers of this call's library."""
    route = call.route
    if route.pickler == "dask":
        return "restart the workers with `client.restart()`, which also drops the results that they hold"
    if route.call.startswith(("joblib", "loky")) and route.start_method == "spawn":  # it keeps them between calls
        return "stop the old workers with `from joblib.externals import loky; loky.get_reusable_executor().shutdown()`"
    return "make a new DataLoader" if route.call == "DataLoader" else "make a new pool"


def advice_to_move(call: CheckedCall, what: str = "that line") -> str:
    """Help that says to move one line to a set-up cell, so that each worker runs it too.

    Never "mark this cell": its other lines, which may write or delete, would then run in every worker too.
    """
    return f"move only {what}, with its `import`, to {SETUP_CELL}{advice_to_bring_setup(call)}"


def advice_to_bring_setup(call: CheckedCall) -> str:
    """The rest of a sentence about a set-up cell: to make the task portable as well. It is "" if the task is.

    Workers run a set-up cell only before their first portable task.
    """
    if call.found.has_portable:
        return ""
    if (task := _task_to_mark(call)) is None:
        return ", and make the task a function in a `%%portable` cell"
    return f"; also {marking(call, [(task, None)]).help}"


def advice_to_take_settings(call: CheckedCall) -> str | None:
    """For a setting that would follow the task, if that were portable. None if marking it would not help."""
    task = _task_to_mark(call) if call.route.surrounds_tasks and not call.route.starts_process else None
    return None if task is None else f"a portable task takes it along: {marking(call, [(task, None)]).help}"


def _task_to_mark(call: CheckedCall) -> object | None:
    """The first notebook function of the task whose statement is known, or None."""
    own = (visit.obj for visit in call.found.functions if is_notebook_function(visit.obj))
    return next((function for function in own if call.place_of(function)), None)
