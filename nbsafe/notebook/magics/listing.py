"""Says what is portable: `%portable` for the whole notebook, and JupyterLab's tooltip for one cell.

    Name    Kind      Cell    Takes along
    lookup  function  In [2]  TABLE (369 kB)
    `scaled` was replaced by In [5], which is not portable.

Both run in the kernel. All that the tooltip claims is worded here, because a marker in the editor says only what the
cell's next run will do.
"""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterator
from typing import Any

from IPython.display import publish_display_data

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.marker import code_lines
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.sources import Sources
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import CellRun
from nbsafe.notebook.magics.tables import table_bundle
from nbsafe.notebook.magics.taken_along import TakenAlong
from nbsafe.notebook.variables import travels_as_code, user_variables

_NOT_RUN = "It has not run as a portable cell in this kernel yet."


class _Outcome:
    """Sorts the names that one run of a cell bound, or was to bind, by what has become of them."""

    def __init__(self, run: CellRun, cells: Cells) -> None:
        self.portable: dict[str, object] = {}  # the names that still mean the portable code that it made
        self.lost: dict[str, str] = {}  # its other definitions, each with a sentence that says why
        self.unreached: list[str] = []  # the definitions below its error, unless a later cell has made them
        namespace, code = cells.origin.namespace, (*statements.SCOPES, ast.Lambda)
        defining = [
            each for each in statements.in_scope(run.tree.body) if isinstance(getattr(each, "value", each), code)
        ]
        defined = set(map(statements.name_of, defining))
        for name in sorted(run.bindings, key=run.bindings.__getitem__):
            place, value = Sources(cells.history).binding_of(name), namespace.get(name)
            binder = place.cell if place else run  # the run that bound the name last
            if run.has_bound(name) and binder is run and travels_as_code(value):
                self.portable[name] = value
            elif name not in defined:
                continue  # data, which goes with whatever reads it
            elif not run.has_bound(name):
                self.unreached += [name] if (binder.count or 0) <= (run.count or 0) else []
            elif name not in namespace:
                self.lost[name] = f"`{name}` has been deleted since."
            elif binder is not run:
                marked = "" if binder.portable or travels_as_code(value) else ", which is not portable"
                self.lost[name] = f"`{name}` was replaced by {cell_label(binder.count)}{marked}."
            elif callable(value) and not run.portable:
                self.lost[name] = f"`{name}` is not portable yet: `%portable add {name}` makes it so, or says why not."
        # How the run failed, if it did, as the end of a sentence about it.
        missing = f", before it defined {quoted(self.unreached)}" if self.unreached else ""
        self.failure = f"failed on line {run.stopped_at}{missing}." if run.stopped_at else "failed before it ran."


def show_listing(cells: Cells) -> None:
    """`%portable`: a table of what is portable, and a line for each thing that the user may wrongly think is."""
    if cells.history.settings.auto:
        print("Every cell is portable; `%portable auto off` ends that.", flush=True)
    taken, rows = TakenAlong(cells.origin), []
    for name, kind, cell, code in _portable_code(cells):
        rows.append([name, kind, cell, ", ".join(f"{label} ({size})" for label, size in taken.by([code]).items())])
    if rows:
        publish_display_data(table_bundle([["Name", "Kind", "Cell", "Takes along"], *rows]))
    else:
        print("Nothing is portable yet. Put %%portable on the first line of a cell, or use `%portable add NAME`.")
    for remark in _remarks(cells):
        print(remark)


def _portable_code(cells: Cells) -> Iterator[tuple[str, str, str, object]]:
    """The name, kind, cell and code of each row. A definition is listed only while some variable holds it."""
    origin, variables = cells.origin, user_variables(cells.origin)
    named = {registry.definition_of(value) for value in variables.values()}
    definitions = sorted((each for each in named if each and each.owner is origin), key=lambda each: each.recipe.serial)
    for each in definitions:
        yield each.name, compiled.describe(each.obj) or (each.kind if callable(each.obj) else "type"), each.cell, each
    for name, value in variables.items():
        if travels_as_code(value) and not registry.is_portable(value):
            place, kind = Sources(cells.history).binding_of(name), "class" if isinstance(value, type) else "function"
            yield name, kind, cell_label(place.cell.count if place else None), value
    tables = [origin.everywhere, *(each.record.registrants for each in definitions if each.record)]
    for call in dict.fromkeys(each for table in tables for each in table.values() if each.kind == "call"):
        yield textwrap.shorten(call.source, 60, placeholder="..."), "call that workers repeat", call.cell, call
    for setup in origin.setups:
        yield ", ".join(setup.recipe.binds), "set-up cell", setup.cell, setup


def _remarks(cells: Cells) -> Iterator[str]:
    """The errors that have left workers without something, and the names that an unmarked cell has taken over."""
    history, namespace = cells.history, cells.origin.namespace
    runs = [run for run in history.cells if run.portable and run is not history.current]
    lost: dict[str, str] = {}
    for run in [run for run in runs if run.cell_id is None or history.runs_by_id.get(run.cell_id) is run]:
        outcome = _Outcome(run, cells)
        lost.update(outcome.lost)
        # Without ids, there is no telling whether an earlier cell that failed has been mended since.
        if run.stopped_at is not None and (run.cell_id or run is runs[-1]) and (run.setup or outcome.unreached):
            consequence = " So it is not among the set-up cells that workers run." if run.setup else ""
            yield f"{cell_label(run.count)} {outcome.failure}{consequence}"
    yield from (why for name, why in lost.items() if name in namespace and not travels_as_code(namespace[name]))


def tooltip(cell_id: str, source: str, cells: Cells) -> dict[str, Any]:
    """What workers get from the marked cell that has this id and text. labextension/src/kernel.ts has the type."""
    shown = CellRun(source, None, cell_id, auto=False)
    # A cell that was split or copied from another has an id that never ran.
    parents = (run for run in reversed(cells.history.cells) if _is_part_of(source, run.raw))
    if (run := cells.history.runs_by_id.get(cell_id) or next(parents, None)) is None:
        return {"status": _NOT_RUN, "module": None, "definitions": [], "globals": [], "remarks": []}
    outcome, setup = _Outcome(run, cells), cells.origin.setups.of_cell(run.cell_id)
    is_portable = run.portable or bool(outcome.portable)
    remarks = [] if run.stopped_at is None else [f"Its last run {outcome.failure}"]
    names = run.bindings
    if code_lines(source) != code_lines(run.raw) and _is_part_of(source, run.raw):
        names = shown.bindings
        remarks.append(f"This is only a part of what ran as {cell_label(run.count)}.")
    elif code_lines(source) != code_lines(run.raw):
        remarks.append("Edited since it ran. Run it again to bring workers up to date.")
    code = {name: value for name, value in outcome.portable.items() if name in names}
    modules = {each.recipe.module for each in map(registry.definition_of, code.values()) if each}
    sizes = TakenAlong(cells.origin).by([*code.values(), *filter(None, [setup])])
    return {
        "status": _status(shown, run, setup, is_portable),
        "module": modules.pop() if len(modules) == 1 else None,
        "definitions": [name for name in names if name in code or (setup and name in setup.recipe.binds)],
        "globals": [{"name": name, "size": size} for name, size in sizes.items()],
        "remarks": remarks + [why for name, why in outcome.lost.items() if is_portable and name in names],
    }


def _is_part_of(part: str, whole: str) -> bool:
    """Whether all the code of one cell stands in another, as it does in the cell that it was split from."""
    wanted, lines = code_lines(part), code_lines(whole)
    return bool(wanted) and any(lines[start : start + len(wanted)] == wanted for start in range(len(lines)))


def _status(shown: CellRun, run: CellRun, setup: Definition | None, is_portable: bool) -> str:
    """The tooltip's first sentence. `shown` is the text in the editor, whose marker may have changed since the run."""
    if setup and shown.setup:
        return f"Each worker process runs all of {setup.cell}, once."
    if setup:
        return "It ran as a set-up cell, so each worker process still runs all of it. Run it again to end that."
    if not shown.setup:
        return "What it defined works in worker processes." if is_portable else _NOT_RUN
    if not run.setup:
        return "It has not run as a set-up cell, so workers do not run it. Run it again."
    if run.stopped_at is None:
        return "It was withdrawn, so workers do not run it. Run it again to bring it back."
    return "Workers do not run it."
