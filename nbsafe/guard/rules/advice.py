"""Words the help that several codes share: making definitions portable, replacing workers, and set-up cells.

Help never asks for an earlier cell to be run again, since that may undo later work, such as a fitted model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import SETUP_CELL, listed
from nbsafe.guard.checked_call import CheckedCall, Marking
from nbsafe.guard.objects import is_notebook_function, look_up, name_of, notebook, own_name, variable_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import INITIALIZERS, Visit, item_of_variable

# A cell with this line cannot be marked: in a new kernel, `%%portable` is unknown until the line has run.
LOADS_NBSAFE = re.compile(r"(?m)^\s*(%(?:re)?load_ext\s+nbsafe\b|nbsafe\.load\(.*)")


def cell_name(place: CellLine | None) -> str:
    return cell_label(place.cell.count) if place else "the cell that defines it"


def marking(call: CheckedCall, definitions: list[Visit]) -> Marking:
    """Help that says how to make these definitions portable."""
    places = [call.sources.definition_of(visit.obj) for visit in definitions]
    names = [_name_to_add(visit) for visit in definitions]
    # A pool keeps the initializer that it was made with.
    new_pool = call.route.pool is not None and any(visit.root in INITIALIZERS for visit in definitions)
    text = advice_to_mark(call, list(zip(names, places, strict=True))) + (", then make a new pool" if new_pool else "")
    known = {name_of(visit.obj): place for visit, place in zip(definitions, places, strict=True) if place}
    return Marking(text, known, tuple(dict.fromkeys(filter(None, names))), new_pool)


def _name_to_add(visit: Visit) -> str:
    """What to give `%portable add`: its own name, a variable that holds it, or the function that made it; or ""."""
    name, holders = own_name(visit.obj), [each.obj for each in visit.upwards()]
    if look_up("__main__", name) is visit.obj:
        return name
    if variable := next(filter(None, map(variable_of, holders)), None):
        return variable
    if item := next(filter(None, map(item_of_variable, holders)), None):
        return item[0]
    maker = name.partition(".")[0]
    return maker if "<locals>" in name and maker in notebook() else ""


def advice_to_mark(call: CheckedCall, definitions: list[tuple[str, CellLine | None]]) -> str:
    """Words how to make some definitions portable, which depends on where each one is.

        in an earlier cell, with a name     run `%portable add`
        in an earlier cell, without one     move its statement to a new `%%portable` cell
        in the running cell                 mark this cell: running it again would undo `%portable add`
        all in cells that are marked        write it as a plain `def` or `class` at the top level

    Each definition is given as the name that `%portable add` takes for it, if it has one, and its place.
    """
    unmarked = [(name, place) for name, place in definitions if not (place and place.cell.portable)]
    here = [place for _, place in unmarked if place and place.cell is call.sources.current]
    earlier = [(name, place) for name, place in unmarked if place not in here]
    steps = []
    if names := " ".join(dict.fromkeys(name for name, _ in earlier if name)):
        marker = _put_marker(call, (place for name, place in earlier if name))
        steps.append(f"run `%portable add {names}` (to keep that after a restart, {marker})")
    if lines := listed(str(place or "in the notebook") for name, place in earlier if not name):
        steps.append(f"move only the statement that makes it ({lines}) to a new `%%portable` cell, and run that")
    if here:
        steps.append(f"{_put_marker(call, here)} and run it again")
    return "; then ".join(steps) or "define it with a plain `def` or `class` at the top level of a `%%portable` cell"


def _put_marker(call: CheckedCall, places: Iterable[CellLine | None]) -> str:
    cells = sorted({place.cell for place in places if place}, key=call.sources.cells.index)
    labels = listed(cell_label(cell.count) for cell in cells) or cell_name(None)
    if loading := LOADS_NBSAFE.search("\n".join(cell.raw for cell in cells)):
        return f"move `{loading[1]}` to a first cell of its own, and begin what is left of {labels} with `%%portable`"
    return f"put `%%portable` at the top of {labels}"


def advice_for_new_pool(call: CheckedCall) -> str:
    """How to replace the workers of this call's library."""
    route = call.route
    if route.pickler == "dask":
        return "restart the workers with `client.restart()`, which also drops the results that they hold"
    if route.call.startswith(("joblib", "loky")) and route.start_method == "spawn":  # it keeps them between calls
        return "stop the old workers with `from joblib.externals import loky; loky.get_reusable_executor().shutdown()`"
    return "make a new DataLoader" if route.call == "DataLoader" else "make a new pool"


def advice_to_move(call: CheckedCall) -> str:
    """Help that says to move one line to a set-up cell, so that each worker runs it too.

    Never "mark this cell": its other lines, which may write or delete, would then run in every worker too.
    """
    return f"move only that line, with its `import`, to {SETUP_CELL}{advice_to_bring_setup(call)}"


def advice_to_bring_setup(call: CheckedCall) -> str:
    """The rest of a sentence about a set-up cell: to make the task portable as well. It is "" if the task is.

    Workers run a set-up cell only before their first portable task.
    """
    return "" if call.found.has_portable else f"; also {advice_to_mark_task(call)}"


def advice_to_mark_task(call: CheckedCall) -> str:
    """How to make the task's first notebook function portable, which brings set-up cells and settings along."""
    own = [Visit(visit.obj) for visit in call.found.functions if is_notebook_function(visit.obj)]
    return marking(call, own[:1]).text if own else "make the task a function in a `%%portable` cell"
