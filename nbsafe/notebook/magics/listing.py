"""`%portable`: a table of what is portable, and a line for what no longer is."""

from __future__ import annotations

from collections.abc import Iterator

from IPython.display import publish_display_data

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.sources import Sources
from nbsafe.notebook.history import History
from nbsafe.notebook.magics.cell_summary import CellSummary, read_by_setup
from nbsafe.notebook.magics.tables import table_bundle
from nbsafe.notebook.magics.taken_along import TakenAlong
from nbsafe.notebook.variables import travels_as_code, user_variables
from nbsafe.snapshot.sending.origin import Origin

_HEADINGS = ("Name", "Kind", "Cell", "Module", "Takes along")
_LONGEST_CALL = 40


def current_definitions(origin: Origin) -> list[Definition]:
    """Those that the notebook still has a name for, in the order in which they were made."""
    found = {registry.definition_of(value) for value in user_variables(origin).values()}
    return sorted((each for each in found if each and each.owner is origin), key=lambda each: each.recipe.serial)


def show_listing(origin: Origin, history: History) -> None:
    if history.auto:
        print("Every cell is portable; `%portable auto off` ends that.", flush=True)
    rows, remarks = list(_rows(origin, history)), list(_remarks(origin, history))
    if rows:
        publish_display_data(table_bundle(_HEADINGS, rows, only_in_text="Module"))
    else:
        advice = "" if history.auto else " Put %%portable on the first line of a cell, or use `%portable add NAME`."
        remarks.insert(0, f"Nothing is portable {'now' if remarks else 'yet'}.{advice}")
    for remark in remarks:
        print(remark)


def _rows(origin: Origin, history: History) -> Iterator[list[list[str]]]:
    taken, sources = TakenAlong(origin), Sources(history)

    def row(names: list[str], kind: str, cell: str, module: list[str], sizes: dict[str, str]) -> list[list[str]]:
        return [names, [kind], [cell], module, [f"{name} ({size})" for name, size in sizes.items()]]

    for each in current_definitions(origin):
        yield row([each.name], _kind(each), each.cell, [each.recipe.module], taken.by([each]))
    for name, value in user_variables(origin).items():
        if travels_as_code(value) and not registry.is_portable(value):
            place = sources.binding_of(name)
            kind = "class" if isinstance(value, type) else "function"
            yield row([name], kind, cell_label(place.cell.count if place else None), [], taken.by([value]))
    registrants = [each.record.registrants for each in current_definitions(origin) if each.record]
    for each in dict.fromkeys(each for table in [origin.everywhere, *registrants] for each in table.values()):
        if each.kind == "call":
            text = " ".join(each.source.split())
            text = text if len(text) <= _LONGEST_CALL else text[:_LONGEST_CALL] + "..."
            yield row([text], "call that workers repeat", each.cell, [], taken.by([each]))
    for setup in origin.setups:
        yield row(list(setup.recipe.binds), "set-up cell", setup.cell, [], taken.by([], read_by_setup(setup)))


def _remarks(origin: Origin, history: History) -> Iterator[str]:
    """Without cell ids, only the latest run is known not to have been mended since."""
    runs = [run for run in history.cells if run.portable and run is not history.current]
    lost: dict[str, str] = {}
    for run in runs:
        if history.runs_by_id.get(run.cell_id or "", run) is run:
            summary = CellSummary(run, history, origin)
            lost.update(summary.lost)
            if summary.failure and (run.cell_id or run is runs[-1]):
                yield f"{cell_label(run.count)} {summary.failure}"
    namespace = origin.namespace
    yield from (text for name, text in lost.items() if name in namespace and not travels_as_code(namespace[name]))


def _kind(definition: Definition) -> str:
    if kind := compiled.describe(definition.obj):
        return kind
    is_type = type(definition.obj).__module__ == "typing" and "__wrapped__" not in own_variables(definition.obj)
    return "type" if is_type else definition.kind
