"""What one run of a cell has left portable: for the cell's tooltip in JupyterLab, and for `%portable`.

It runs in the kernel. All that the tooltip claims is worded here, because a marker in the editor says only what the
cell's next run will do.
"""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.sources import Sources
from nbsafe.notebook import edits
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.magics.taken_along import TakenAlong, read_by_setup
from nbsafe.notebook.variables import travels_as_code
from nbsafe.snapshot.sending.origin import Origin

_NOT_RUN = "It has not run as a portable cell in this kernel yet."


class CellSummary:
    """Sorts the names that a run bound, or was to bind, by what has become of them."""

    def __init__(self, run: CellRun, history: History, origin: Origin) -> None:
        self.run = run
        self.portable: dict[str, object] = {}  # the names that still mean the portable code that it made
        self.lost: dict[str, str] = {}  # its other definitions, each with a sentence that says why
        self.unreached: list[str] = []  # the definitions below its error, unless a later cell has made them

        sources, defined = Sources(history), _defined_names(run)
        for name, line in sorted(run.bindings.items(), key=lambda binding: binding[1]):
            place = sources.binding_of(name)
            binder = place.cell if place else None  # the run that bound the name last
            value = origin.namespace.get(name)
            if run.stopped_at is not None and line >= run.stopped_at:
                is_made_since = binder is not None and (binder.count or 0) > (run.count or 0)
                if name in defined and not is_made_since:
                    self.unreached.append(name)
            elif binder is run and travels_as_code(value):
                self.portable[name] = value
            elif name not in defined:
                continue  # data, which goes with whatever reads it
            elif name not in origin.namespace:
                self.lost[name] = f"`{name}` has been deleted since."
            elif binder is not None and binder is not run:
                marked = "" if binder.portable or travels_as_code(value) else ", which is not portable"
                self.lost[name] = f"`{name}` was replaced by {cell_label(binder.count)}{marked}."
            elif callable(value) and not run.portable:
                self.lost[name] = f"`{name}` is not portable yet: `%portable add {name}` makes it so, or says why not."

    @property
    def failure(self) -> str | None:
        """How the run failed, as the end of a sentence about it. None if it did not."""
        if self.run.stopped_at is None:
            return None
        if self.run.stopped_at == 0:
            return "failed before any of it ran."
        missing = f", before it defined {quoted(self.unreached)}" if self.unreached else ""
        return f"failed on line {self.run.stopped_at}{missing}."


def _defined_names(run: CellRun) -> set[str]:
    """The names that a cell gives to functions, classes and lambdas."""
    return {
        statements.name_of(statement)
        for block in statements.blocks(run.tree.body)
        for statement in block
        if isinstance(statement, statements.SCOPES) or isinstance(getattr(statement, "value", None), ast.Lambda)
    }


def tooltip(cell_id: str, source: str, history: History, origin: Origin) -> dict[str, Any]:
    """What workers get from the marked cell that has this id and text. labextension/src/kernel.ts has the type."""
    shown = CellRun(source, None, cell_id, auto=False)
    run = history.runs_by_id.get(cell_id) or _run_before_split(source, history)
    if run is None:
        return {"status": _NOT_RUN, "module": None, "definitions": [], "globals": [], "remarks": []}
    summary, setup = CellSummary(run, history, origin), origin.setups.of_cell(run.cell_id)

    names = [*summary.portable, *(setup.recipe.binds if setup else ())]
    lost = summary.lost if run.portable or summary.portable else {}
    remarks = [f"Its last run {summary.failure}"] if summary.failure else []
    # The editor's text is not what ran. After a split, only the names that this piece binds are shown.
    if not edits.has_same_code(source, run.raw):
        if edits.is_part_of(source, run.raw):
            remarks.append(f"This is only a part of what ran as {cell_label(run.count)}.")
            names = [name for name in names if name in shown.bindings]
            lost = {name: why for name, why in lost.items() if name in shown.bindings}
        else:
            remarks.append("Edited since it ran. Run it again to bring workers up to date.")

    code = [registry.definition_of(value) or value for name, value in summary.portable.items() if name in names]
    modules = {each.recipe.module for each in code if isinstance(each, Definition)}
    sizes = TakenAlong(origin).by(code, read_by_setup(setup) if setup else ())
    return {
        "status": _status(shown, summary, setup),
        "module": modules.pop() if len(modules) == 1 else None,
        "definitions": list(dict.fromkeys(names)),
        "globals": [{"name": name, "size": size} for name, size in sizes.items()],
        "remarks": [*remarks, *lost.values()],
    }


def _run_before_split(source: str, history: History) -> CellRun | None:
    """The latest run of the cell that this text was split or copied from. Such a cell has an id that never ran."""
    return next((run for run in reversed(history.cells) if edits.is_part_of(source, run.raw)), None)


def _status(shown: CellRun, summary: CellSummary, setup: Definition | None) -> str:
    """The tooltip's first sentence. `shown` is the text in the editor, whose marker may have changed since the run."""
    run = summary.run
    if setup and shown.setup:
        return f"Each worker process runs all of {setup.cell}, once."
    if setup:
        return "It ran as a set-up cell, so each worker process still runs all of it. Run it again to end that."
    if shown.setup and not run.setup:
        return "It has not run as a set-up cell, so workers do not run it. Run it again."
    if shown.setup and summary.failure:
        return "Workers do not run it."
    if shown.setup:
        return "It was withdrawn, so workers do not run it. Run it again to bring it back."
    return "What it defined works in worker processes." if run.portable or summary.portable else _NOT_RUN
