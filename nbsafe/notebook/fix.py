"""The kernel's side of JupyterLab's "Make portable and rerun" button.

The front end asks twice: first what the fix would come to, which changes nothing, and then for it to be made. It then
marks the cells and runs the warned one itself. labextension/src/kernel.ts has the type of the answer:

    refusal      why the fix cannot be made; if there is one, the answer holds nothing else
    names        what is to be made portable, as by `%portable add`
    statements   the statements whose cells need a marker
    questions    what to ask the user first, such as whether to run `X /= 255` a second time
    rerun        the warned cell
    obstacle     why running that again would not be enough, such as a pool that is closed

Most of this file finds the questions, by reading the warned cell's source.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbsafe.definitions.parts import ATOMS, is_code, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.effects import MUTATORS, changes, dotted_name, effect_of
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.model import Diagnostic
from nbsafe.notebook.adding import CannotAdd, Plan, UnmarkedLine, value_of
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import CellRun, History

_POOL_PACKAGES = frozenset({"concurrent", "joblib", "loky", "multiprocess", "multiprocessing"})
# Methods that change their object even where their result is used, and calls that only look at what they are given.
_CHANGING = MUTATORS | {"pop", "popleft", "popitem", "fit", "partial_fit", "step", "execute"}
_LOOKING = frozenset(
    {"print", "display", "info", "head", "describe", "plot", "hist", "scatter", "imshow", "savefig", "close", "join"}
    | {"map", "starmap", "imap", "apply", "apply_async", "map_async", "submit"}
)
_MOST_QUESTIONS = 3
_LONGEST_QUOTE = 60


def propose(warnings: Sequence[Diagnostic], history: History, cells: Cells, *, add: bool) -> dict[str, Any]:
    """One fix for all these warnings, which come from one run of a cell. Without `add`, nothing is changed."""
    fixes = [warning.fix for warning in warnings if warning.fix]
    names = list(dict.fromkeys(name for fix in fixes for name in fix.add))
    try:
        plan = Plan([value_of(name, cells) for name in names], history, cells)
    except CannotAdd as error:
        return {"refusal": str(error)}
    unmarked = plan.unmarked + _nameless_culprits(warnings, plan.unmarked, history)
    if add:
        plan.carry_out()
        for run in dict.fromkeys(each.run for each in unmarked):
            _add_whole_cell(run, history, cells)

    warned = _run_numbered(fixes[0].rerun.execution_count, history) if fixes[0].rerun else None
    culprits = [*names, *(each.name for warning in warnings for each in warning.defined_in)]
    namespace = cells.origin.namespace
    return {
        "refusal": None,
        "names": names,
        "statements": list({each["source"]: each for each in map(_statement_at, unmarked)}.values()),
        "questions": [*_redefined(culprits, warned, history), *_repeated(warned, namespace)] if warned else [],
        "rerun": warned and _rerun(warned, warnings[0]),
        "obstacle": _obstacle(warned, namespace, needs_new_pool=any(fix.new_pool for fix in fixes)),
    }


def _run_numbered(count: int | None, history: History) -> CellRun | None:
    return next((run for run in reversed(history.cells) if count is not None and run.count == count), None)


def _nameless_culprits(
    warnings: Sequence[Diagnostic], known: list[UnmarkedLine], history: History
) -> list[UnmarkedLine]:
    """Where the lambdas and local functions are that no variable leads to, as in `pool.map(lambda x: x * x, rows)`."""
    found = []
    for warning in warnings:
        if warning.fix and not warning.fix.add:
            for place in warning.defined_in:
                run = _run_numbered(place.execution_count, history)
                if run and not run.portable and not any(each.run is run for each in known):
                    found.append(UnmarkedLine(run, place.line))
    return found


def _add_whole_cell(run: CellRun, history: History, cells: Cells) -> None:
    """Makes portable all that a cell defined, since the marker that it is about to get promises that.

    If its definitions cannot be added together, they are tried one by one. What is left will get its own warning.
    """
    made = [recording.made() for recording in cells.recordings if recording.code.run is run]
    try:
        Plan(made, history, cells).carry_out()
    except CannotAdd:
        for each in made:
            with contextlib.suppress(CannotAdd):
                Plan([each], history, cells).carry_out()
    for filename in run.files:
        cells.add_portable_code(filename)


def _statement_at(place: UnmarkedLine) -> dict[str, Any]:
    """The statement around a line, as typed. The front end marks whichever cell holds that text now."""
    run = place.run
    name, source = "", run.raw
    for statement in statements.in_scope(run.tree.body):  # inner blocks come later, so the last match is the smallest
        first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        last = statement.end_lineno or first
        if first <= place.line <= last:
            name, source = statements.name_of(statement), "\n".join(run.lines[first - 1 : last])
    return {"id": run.cell_id, "count": run.count, "name": name, "source": source}


def _rerun(run: CellRun, warning: Diagnostic) -> dict[str, Any]:
    """Describes the cell to run again. `call` is a line by which to find it, if it has been split since."""
    line = warning.location.source_line if warning.location else ""
    return {
        "id": run.cell_id,
        "count": run.count,
        "source": run.raw,
        "call": line if line and line in run.raw else run.raw,
    }


def _redefined(names: Iterable[str], warned: CellRun, history: History) -> list[str]:
    """A question for each name that a later cell has bound again since the warning."""
    later = history.cells[history.cells.index(warned) + 1 :]
    questions = []
    for name in dict.fromkeys(name.partition(".")[0] for name in names):
        if runs := [run for run in later if run.has_bound(name)]:
            cell = cell_label(runs[-1].count)
            questions.append(
                f"`{name}` was defined again in {cell} after this warning. Workers will get the newer one."
            )
    return questions


def _repeated(warned: CellRun, namespace: Mapping[str, object]) -> list[str]:
    """A question for each change to data that running the warned cell would make again."""
    questions = []
    for statement in _repeated_changes(warned, namespace)[:_MOST_QUESTIONS]:
        text = warned.lines[statement.lineno - 1].strip()
        text = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
        questions.append(
            f"Running {cell_label(warned.count)} again repeats `{text}` (line {statement.lineno}), which has already "
            "run. That may change your data a second time."
        )
    return questions


def _repeated_changes(run: CellRun, namespace: Mapping[str, Any]) -> list[ast.stmt]:
    """The statements that have run, and that change something which the cell did not make, as `X /= 255` does.

    This only reads source, so it may find too many. That costs the user a question, and decides nothing else.
    """
    found = []
    made: set[str] = set()  # the names that the cell has bound to new values so far
    taken: set[str] = set()  # those that it read before that
    in_order = sorted(statements.in_scope(run.tree.body), key=lambda each: (each.lineno, each.col_offset))
    # Only what ran before an error counts. If that came inside a loop, an earlier round may have run the whole body.
    spans = [
        range(each.lineno, (each.end_lineno or 0) + 1) for each in in_order if isinstance(each, ast.For | ast.While)
    ]
    last_line = max([run.stopped_at or 0, *(lines.stop for lines in spans if run.stopped_at in lines)])
    for statement in in_order:
        if run.stopped_at is not None and statement.lineno >= last_line:
            break
        if isinstance(statement, statements.SCOPES):
            made.add(statement.name)
            continue
        # Its own expressions only. The statements in its body come up in this loop by themselves.
        heading = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr | ast.withitem)]
        taken.update(set(names_read_at_once(heading)) - made)
        nodes = [statement, *(node for part in heading for node in ast.walk(part))]
        if any(_changes_outside_data(node, statement, made, taken, namespace) for node in nodes):
            found.append(statement)
        # After `view = X[:10]`, a change to `view` is one to `X`.
        source = dotted_name(value)[:1] if (value := getattr(statement, "value", None)) else ()
        if not isinstance(statement, ast.AugAssign) and made.issuperset(source):
            made.update(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return found


def _changes_outside_data(
    node: ast.AST, statement: ast.stmt, made: set[str], taken: set[str], namespace: Mapping[str, Any]
) -> bool:
    """Whether this node of a statement may change data that the cell did not make.

        X /= 255   or   X = X / 255      rebinds a name from its own earlier value
        X[0] += 1                        stores into it; `X[0] = 1` does not count, as it gives the same again
        rows.append(row)                 a call for its effect, or a method such as `pop` or `fit`
        open(path, "a")                  appends to a file
        record(row)                      a function of the notebook's that changes a global

    `made` holds the names that the cell has bound to new values so far, and `taken` those that it read before that.
    """

    def is_outside_data(expression: ast.expr) -> bool:
        names = [name for name in dotted_name(expression)[:1] if name not in made]
        return any(type(namespace.get(name)) not in ATOMS and not is_code(namespace[name]) for name in names)

    if isinstance(node, ast.Call) and (callee := dotted_name(node.func)) and callee[-1] not in _LOOKING:
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if callee[-1] == "open":
            return any(getattr(each, "value", None) in ("a", "ab", "a+") for each in arguments)
        if is_notebook_function(function := namespace.get(callee[0])) and changes(function.__code__).changed - made:  # type: ignore[union-attr]
            return True
        # A call whose result is thrown away is made for its effect, as `np.random.shuffle(X)` is.
        is_for_effect = isinstance(statement, ast.Expr) and statement.value is node
        if is_for_effect or any(keyword.arg in ("inplace", "out") for keyword in node.keywords):
            return any(map(is_outside_data, [node.func, *arguments]))
        return callee[-1] in _CHANGING and is_outside_data(node.func)
    if not isinstance(node, ast.expr) or (effect := effect_of(node)) is None or effect.names[0] in made:
        return False
    if effect.kind == "name":
        return isinstance(statement, ast.AugAssign) or effect.names[0] in taken  # `X = X / 255`
    is_same_again = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
    return not is_same_again and is_outside_data(node)


def _obstacle(warned: CellRun | None, namespace: Mapping[str, Any], *, needs_new_pool: bool) -> str | None:
    """Why running the warned cell again would not be enough, in words for the user. None if it would be.

    It looks for a closed or broken pool among the globals that the cell reads, itself or through the notebook's
    functions. A pool that the cell makes anew does not count.
    """
    names = names_read_at_once(warned.tree.body) if warned else []
    for name in names:  # the list grows as it is read
        if is_notebook_function(namespace.get(name)):
            names += [each for each in usage_of(namespace[name].__code__).reads if each not in names]
    for name in names:
        is_made_anew = warned is not None and name in warned.bindings
        if not is_made_anew and (state := pool_state(namespace.get(name))):
            return f"`{name}` is {state}. Make a new pool, and then run this cell again."
    if needs_new_pool:
        return "The pool's workers are out of date. Make a new pool, and then run this cell again."
    return None


def pool_state(obj: object) -> str | None:
    """Gives "broken" or "closed" for a pool that can take no more tasks, and None for any other object.

    The libraries have no public way to ask, so it reads the private attributes of `multiprocessing`'s pools and of the
    executors of `concurrent.futures` and loky.
    """
    packages = {str(cls.__module__).partition(".")[0] for cls in type(obj).__mro__}
    if packages.isdisjoint(_POOL_PACKAGES):
        return None
    state = own_variables(obj)
    flags = own_variables(state.get("_flags"))  # loky's
    if state.get("_broken") or flags.get("broken"):
        return "broken"
    if state.get("_shutdown_thread") or flags.get("shutdown") or state.get("_state") in ("CLOSE", "TERMINATE"):
        return "closed"
    return None
