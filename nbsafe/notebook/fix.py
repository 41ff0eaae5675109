"""The kernel's side of JupyterLab's "Make portable and rerun" button.

The front end asks twice: first what the fix would come to, which changes nothing, and then for it to be made. It then
marks the cells and runs the warned one itself. labextension/src/kernel.ts has the type of the answer:

    refusal      why the fix cannot be made; if there is one, the answer holds nothing else
    names        what is to be made portable, as by `%portable add`
    statements   the statements whose cells need a marker
    questions    what to ask the user first, such as whether to run `X /= 255` a second time
    rerun        the warned cell
    obstacle     why running that again would not be enough, such as a pool that is closed
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from IPython.core.error import UsageError

from nbsafe.definitions.parts import ATOMS, is_code, is_notebook_function
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.effects import MUTATORS, changes, dotted_name, effect_of
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.diagnostics import issued
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.sources import CellLine
from nbsafe.notebook.adding import OUT_OF_DATE, Plan, pool_state, value_of
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import CellRun
from nbsafe.notebook.recording.candidates import Reads

# Methods that change their object even where their result is used, and calls that only look at what they are given.
_CHANGING = MUTATORS | {"pop", "popleft", "popitem", "fit", "partial_fit", "step", "execute"}
_LOOKING = {"print", "display", "info", "head", "describe", "plot", "hist", "scatter", "imshow", "savefig", "close"}
_LOOKING |= {"join", "map", "starmap", "imap", "apply", "apply_async", "map_async", "submit"}
_MOST_QUESTIONS = 3


def propose(identifiers: list[str], cells: Cells, *, add: bool) -> dict[str, Any] | None:
    """One fix for a cell's cards, of which the first was clicked. Without `add`, nothing is changed.

    Anyone can write a saved output, so only this kernel's own copies of the diagnostics count.
    """
    clicked, *others = map(issued.find, identifiers)
    if clicked is None or clicked.fix is None:
        return None
    rerun = clicked.fix.rerun
    warnings = [(each, each.fix) for each in (clicked, *others) if each and each.fix and each.fix.rerun == rerun]
    names = list(dict.fromkeys(name for _, fix in warnings for name in fix.add))
    try:
        plan = Plan([value_of(name, cells) for name in names], cells)
    except UsageError as error:
        return {"refusal": str(error)}
    runs = {run.count: run for run in cells.history.cells if run.count is not None}
    # No variable leads to the lambda in `pool.map(lambda x: x * x, rows)`, so its place comes from the warning.
    for place in [place for warning, fix in warnings if not fix.add for place in warning.defined_in]:
        if (run := runs.get(place.execution_count or 0)) and not run.portable:
            plan.unmarked.append(CellLine(run, place.line))
    if add:
        plan.carry_out()
        _add_whole_cells(plan.unmarked, cells)

    listed = {each["source"]: each for each in map(_statement_at, plan.unmarked)}
    answer: dict[str, Any] = {"names": names, "statements": list(listed.values()), "questions": [], "rerun": None}
    obstacle = OUT_OF_DATE if any(fix.new_pool for _, fix in warnings) else None
    if warned := runs.get(rerun.execution_count or 0) if rerun else None:
        line = clicked.location.source_line if clicked.location else ""
        call = line if line and line in warned.raw else warned.raw  # by which to find the cell, if it has been split
        culprits = [*names, *(place.name for warning, _ in warnings for place in warning.defined_in)]
        answer["rerun"] = {"id": warned.cell_id, "count": warned.count, "source": warned.raw, "call": call}
        answer["questions"] = list(_questions(culprits, warned, cells))
        obstacle = _unusable_pool(warned, cells.origin.namespace) or obstacle
    return {**answer, "refusal": None, "obstacle": obstacle and f"{obstacle}, and then run this cell again."}


def _add_whole_cells(places: list[CellLine], cells: Cells) -> None:
    """Makes portable all that these cells defined, since the marker that they are about to get promises that.

    If the definitions cannot be added together, they are tried one by one. What is left will get its own warning.
    """
    runs = {place.cell for place in places}
    recordings = [each for each in cells.recordings.values() if each.candidate.code.run in runs]
    for group in [recordings, *([each] for each in recordings)]:
        with contextlib.suppress(UsageError):
            Plan([each.made() for each in group if not each.is_published], cells).carry_out()
    for filename in [filename for run in runs for filename in run.files]:
        cells.add_portable_code(filename)


def _statement_at(place: CellLine) -> dict[str, Any]:
    """The statement around a line, as typed. The front end marks whichever cell holds that text now."""
    run = place.cell
    name, source = "", run.raw
    for statement in statements.in_scope(run.tree.body):  # inner blocks come later, so the last match is the smallest
        first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        if first <= place.line <= (statement.end_lineno or first):
            name, source = statements.name_of(statement), "\n".join(run.lines[first - 1 : statement.end_lineno])
    return {"id": run.cell_id, "count": run.count, "name": name, "source": source}


def _questions(culprits: list[str], warned: CellRun, cells: Cells) -> Iterator[str]:
    """One for each culprit that a later cell has bound again, and for each change that a rerun would make again."""
    later = cells.history.cells[cells.history.cells.index(warned) + 1 :]
    for name in dict.fromkeys(name.partition(".")[0] for name in culprits):
        if labels := [cell_label(run.count) for run in later if run.has_bound(name)]:
            yield f"`{name}` was defined again in {labels[-1]} after this warning. Workers will get the newer one."
    for line in list(_repeated_changes(warned, cells.origin.namespace))[:_MOST_QUESTIONS]:
        repeats = f"Running {cell_label(warned.count)} again repeats `{warned.lines[line - 1].strip()}` (line {line})"
        yield f"{repeats}, which has already run. That may change your data a second time."


def _repeated_changes(run: CellRun, namespace: Mapping[str, Any]) -> Iterator[int]:
    """The lines that have run, and that may change something which the cell did not make.

        X /= 255   or   X = X / 255      rebinds a name from its own earlier value
        X[0] += 1                        stores into it; `X[0] = 1` does not count, as it gives the same again
        rows.append(row)                 a call for its effect, or a method such as `pop` or `fit`
        open(path, "a")                  appends to a file
        record(row)                      a function of the notebook's that changes a global

    This only reads source, so it may find too many. That costs the user a question, and decides nothing else.
    """
    made: set[str] = set()  # the names that the cell has bound to new values so far
    taken: set[str] = set()  # those that it read before that

    def is_outside_data(expression: ast.expr) -> bool:
        values = [namespace.get(name) for name in dotted_name(expression)[:1] if name not in made]
        return any(type(value) not in ATOMS and not is_code(value) for value in values)

    def is_change(node: Any, statement: ast.stmt) -> bool:
        if isinstance(node, ast.Call) and (callee := dotted_name(node.func)) and callee[-1] not in _LOOKING:
            arguments, function = [*node.args, *(each.value for each in node.keywords)], namespace.get(callee[0])
            if callee[-1] == "open":
                return any(getattr(each, "value", None) in ("a", "ab", "a+") for each in arguments)
            if function is not None and is_notebook_function(function) and changes(function.__code__).changed - made:
                return True
            is_for_effect = isinstance(statement, ast.Expr) and statement.value is node  # as `np.random.shuffle(X)` is
            if is_for_effect or any(keyword.arg in ("inplace", "out") for keyword in node.keywords):
                return any(map(is_outside_data, [node.func, *arguments]))
            return callee[-1] in _CHANGING and is_outside_data(node.func)
        if isinstance(node, ast.Name) and effect_of(node) and node.id not in made:
            return isinstance(statement, ast.AugAssign) or node.id in taken
        is_same_again = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        return bool(effect_of(node)) and not isinstance(node, ast.Name) and not is_same_again and is_outside_data(node)

    in_order = sorted(statements.in_scope(run.tree.body), key=lambda each: (each.lineno, each.col_offset))
    # Only what ran before an error counts. If that came inside a loop, an earlier round may have run the whole body.
    end = len(run.lines) + 1 if run.stopped_at is None else run.stopped_at
    loops = [each for each in in_order if isinstance(each, ast.For | ast.While) and each.lineno <= end]
    end = max([end, *((each.end_lineno or 0) + 1 for each in loops)])
    for statement in [each for each in in_order if each.lineno < end]:
        # Its own expressions only. The statements in its body come up in this loop by themselves.
        heading = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr | ast.withitem)]
        taken.update(set(names_read_at_once(heading)) - made)
        if any(is_change(node, statement) for part in heading for node in ast.walk(part)):
            yield statement.lineno
        # After `view = X[:10]`, a change to `view` is one to `X`.
        source = dotted_name(value)[:1] if (value := getattr(statement, "value", None)) else ()
        if not isinstance(statement, ast.AugAssign) and made.issuperset(source):
            made.update(statements.bound_names(*([statement] if isinstance(statement, statements.SCOPES) else heading)))


def _unusable_pool(warned: CellRun, namespace: Mapping[str, Any]) -> str | None:
    """Names a closed or broken pool that the cell reads, itself or through its calls, and does not make anew."""
    reads = Reads.of(warned.tree.body)
    for name in [*reads.names, *reads.indirect(namespace.get)]:
        if name not in warned.bindings and (state := pool_state(namespace.get(name))):
            return f"`{name}` is {state}. Make a new pool"
    return None
