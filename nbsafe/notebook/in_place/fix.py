"""The fix for a warning, as JupyterLab's button asks for it. labextension/src/kernel.ts has the answer's type."""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.definitions.parts import is_notebook_function
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.in_place.pools import unusable_pools
from nbsafe.notebook.in_place.request import CannotAdd, Request
from nbsafe.notebook.in_place.timeline import Step, Timeline


def propose(warning: dict[str, Any], timeline: Timeline, cells: Cells, *, add: bool) -> dict[str, Any]:
    """`warning` is the kernel's own copy, as JSON. Without `add`, nothing is changed."""
    fix = warning["fix"]
    try:
        request = Request(fix["add"], timeline, cells)
    except CannotAdd as error:
        return {"refusal": str(error)}
    if add:
        request.carry_out()
        request.add_neighbours()
    count = (fix["rerun"] or {}).get("execution_count")
    cell = timeline.cell_numbered(count)
    return {
        "refusal": None,
        "names": fix["add"],
        "statements": [_statement(step) for step in request.plan.unmarked],
        "redefined": _redefined([*fix["add"], *(each["name"] for each in warning["defined_in"])], count, timeline),
        "rerun": cell and {"id": cell.cell_id, "count": count, "source": cell.raw, "call": _call(warning, cell.raw)},
        "obstacle": _obstacle(fix, cell, cells.origin.namespace),
    }


def _statement(step: Step) -> dict[str, Any]:
    cell = step.source.cell
    typed = cell.lines[step.line - 1 - (step.node.lineno - step.first_line) :][: len(step.lines)]
    name = statements.name_of(step.node) or ast.unparse(step.node).partition("\n")[0]
    return {"id": cell.cell_id, "count": cell.count, "name": name, "source": "\n".join(typed)}


def _redefined(names: list[str], warned_at: int | None, timeline: Timeline) -> list[dict[str, Any]]:
    found = []
    for name in dict.fromkeys(name.partition(".")[0] for name in names):
        count = next((step.source.cell.count for step in reversed(timeline.binders_of(name))), None)
        if warned_at is not None and count is not None and count > warned_at:
            found.append({"name": name, "count": count})
    return found


def _call(warning: dict[str, Any], source: str) -> str:
    """A line by which to find the warned cell, if it has been split."""
    line = (warning["location"] or {}).get("source_line", "")
    return str(line) if line and line in source else source


def _obstacle(fix: dict[str, Any], cell: Cell | None, namespace: dict[str, Any]) -> str | None:
    names = names_read_at_once(cell.tree.body) if cell else []
    for name in names:  # the list grows as it is read
        if is_notebook_function(function := namespace.get(name)):
            names += [each for each in usage_of(function.__code__).reads if each not in names]  # type: ignore[union-attr]
    kept = [name for name in names if cell and name not in cell.bindings]  # the cell makes the others anew
    for name, state in unusable_pools(kept, namespace).items():
        return f"`{name}` is {state}. Make a new pool, and then run this cell again."
    if fix["new_pool"]:
        return "The pool's workers are out of date. Make a new pool, and then run this cell again."
    return None
