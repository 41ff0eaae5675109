"""`%portable`: a table of what is portable, and a line for each thing that the user may wrongly think is.

Name    Kind      Cell    Takes along
lookup  function  In [2]  TABLE (369 kB)
`scaled` was replaced by In [5], which is not portable.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from IPython.display import publish_display_data

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.sources import Sources
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.magics.cell_summary import CellSummary
from nbsafe.notebook.magics.tables import Entry, table_bundle
from nbsafe.notebook.magics.taken_along import TakenAlong, read_by_setup
from nbsafe.notebook.variables import travels_as_code, user_variables
from nbsafe.snapshot.sending.origin import Origin

_HEADINGS = ("Name", "Kind", "Cell", "Takes along")
_LONGEST_CALL = 40  # characters


class _ListingRow(NamedTuple):
    names: list[str]
    kind: str
    cell: str
    sizes: dict[str, str]  # of what it takes along, by name

    def entries(self) -> list[Entry]:
        return [self.names, [self.kind], [self.cell], [f"{name} ({size})" for name, size in self.sizes.items()]]


def show_listing(origin: Origin, history: History) -> None:
    if history.auto:
        print("Every cell is portable; `%portable auto off` ends that.", flush=True)
    rows, remarks = list(_rows(origin, history)), list(_remarks(origin, history))
    if rows:
        publish_display_data(table_bundle(_HEADINGS, [row.entries() for row in rows]))
    else:
        advice = "" if history.auto else " Put %%portable on the first line of a cell, or use `%portable add NAME`."
        print(f"Nothing is portable {'now' if remarks else 'yet'}.{advice}")
    for remark in remarks:
        print(remark)


def _rows(origin: Origin, history: History) -> Iterator[_ListingRow]:
    """The table's rows: definitions, lambdas and the like, calls such as `Base.register(Mine)`, and set-up cells.

    A definition is listed only while some variable holds it.
    """
    taken, variables = TakenAlong(origin), user_variables(origin)
    named = {registry.definition_of(value) for value in variables.values()}
    definitions = sorted((each for each in named if each and each.owner is origin), key=lambda each: each.recipe.serial)
    for definition in definitions:
        yield _ListingRow([definition.name], _kind(definition), definition.cell, taken.by([definition]))

    for name, value in variables.items():
        if travels_as_code(value) and not registry.is_portable(value):
            place = Sources(history).binding_of(name)
            kind = "class" if isinstance(value, type) else "function"
            yield _ListingRow([name], kind, cell_label(place.cell.count if place else None), taken.by([value]))

    registered = list(origin.everywhere.values())
    for definition in definitions:
        registered += definition.record.registrants.values() if definition.record else ()
    for call in dict.fromkeys(each for each in registered if each.kind == "call"):
        yield _ListingRow([_shortened(call.source)], "call that workers repeat", call.cell, taken.by([call]))

    for setup in origin.setups:
        yield _ListingRow(list(setup.recipe.binds), "set-up cell", setup.cell, taken.by([], read_by_setup(setup)))


def _remarks(origin: Origin, history: History) -> Iterator[str]:
    """The errors that have left workers without something, and the names that an unmarked cell has taken over."""
    runs = [run for run in history.cells if run.portable and run is not history.current]
    lost: dict[str, str] = {}
    for run in runs:
        if _is_superseded(run, history):
            continue
        summary = CellSummary(run, history, origin)
        lost.update(summary.lost)
        if run.cell_id is None and run is not runs[-1]:
            continue  # without ids there is no telling whether a failed cell has been mended since
        if summary.failure and run.setup:
            yield f"{cell_label(run.count)} {summary.failure} So it is not among the set-up cells that workers run."
        elif summary.unreached:
            yield f"{cell_label(run.count)} {summary.failure}"
    for name, why in lost.items():
        if name in origin.namespace and not travels_as_code(origin.namespace[name]):
            yield why


def _is_superseded(run: CellRun, history: History) -> bool:
    """Whether its cell is known to have run again since, or to be gone."""
    return run.cell_id is not None and history.runs_by_id.get(run.cell_id) is not run


def _kind(definition: Definition) -> str:
    """The word for the Kind column, such as "class" or numba's own name for it."""
    if kind := compiled.describe(definition.obj):
        return kind
    is_type = type(definition.obj).__module__ == "typing" and "__wrapped__" not in own_variables(definition.obj)
    return "type" if is_type else definition.kind


def _shortened(source: str) -> str:
    text = " ".join(source.split())
    return text if len(text) <= _LONGEST_CALL else text[:_LONGEST_CALL] + "..."
