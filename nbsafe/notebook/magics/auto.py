"""`%portable auto`: every cell is portable, from the next statement on."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback

from nbsafe.hooks.faults import surviving
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import History


def switch_auto(history: History, cells: Cells, *, on: bool) -> str:
    was_on, history.auto = history.auto, on
    if not on:
        return "From the next cell on, only cells with `%%portable` are portable. What is portable now stays so."
    if not was_on:
        with surviving("making the rest of a cell portable"):
            _cover_rest_of_cell(history, cells)
    return (
        "Every cell is portable from here on; `%portable auto off` ends that.\n"
        "For what was defined earlier, use `%portable add NAME`."
    )


def _cover_rest_of_cell(history: History, cells: Cells) -> None:
    """IPython has transformed this cell already, perhaps before `%load_ext nbsafe` in it ran.

    But `run_ast_nodes` compiles each statement only when its turn comes, so those in its list can still be rewritten.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "run_ast_nodes")
    running = next(frames, None)
    if running is None or (history.current and history.current.portable):
        return
    state = running.f_locals
    queue: list[tuple[ast.stmt, str]] = state["to_run"]
    start = next(index for index, (node, _) in enumerate(queue) if node is state["node"]) + 1
    modes = dict(queue[start:])
    rest = ast.Module(list(modes), [])
    if rest.body:
        cells.make_portable(rest, "".join(linecache.getlines(state["cell_name"])), state["cell_name"])
        queue[start:] = [(node, modes.get(node, "exec")) for node in rest.body]
