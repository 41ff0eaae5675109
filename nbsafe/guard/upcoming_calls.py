"""Checks the calls that a cell is sure to make, before it starts, so that nobody waits for a certain failure.

    data = load_everything()            # ten minutes
    with Pool() as pool:
        pool.map(square, data)          # cannot work, and the source shows that already

`definitions/source/calls.py` finds those calls. Only what is wrong with the task's definitions is reported here, since
the cell may yet change any data.
"""

from __future__ import annotations

import multiprocessing
import sys
from multiprocessing import connection, queues
from multiprocessing.context import BaseContext
from types import ModuleType
from typing import cast

from nbsafe.definitions.source.calls import PlannedCall, WorkerSource, planned_calls
from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import evidence
from nbsafe.guard.checked_call import CheckedCall, Marking, Problem
from nbsafe.guard.guard import Guard
from nbsafe.guard.locating import CallSite
from nbsafe.guard.objects import attributes, class_attribute, is_a, module_name, notebook, own_name
from nbsafe.guard.rules import nb101_notebook_definition
from nbsafe.guard.rules.advice import advice_to_mark
from nbsafe.guard.rules.culprits import by_name_only
from nbsafe.guard.rules.running import OBSTACLES
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.workers import files
from nbsafe.libraries import trials
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.snapshot.route import Route, StartMethod

_DEFAULT_OF_LOKY = picklers.Pickling("cloudpickle", trials.with_cloudpickle)


def check(guard: Guard, cell: Cell) -> ParallelCallError | None:
    """Warns about the cell's calls that are sure to fail. It runs in the kernel, before the cell does.

    It gives an error, which keeps the cell from running, only if the user has asked for warnings to be errors.
    """
    if cell.portable:  # it may bind the task anew, or make it portable by reaching it
        return None
    error = None
    for planned in planned_calls(cell.tree, _meaning):
        if route := _route(planned):
            call = CheckedCall(route, guard.sources, [CallSite(cell, planned.task.lineno)])
            if planned.definition:
                problems = _defined_here(call, planned.task.id, CellLine(cell, planned.definition.lineno))
            else:
                problems = _defined_earlier(call, planned, guard.is_strict)
            error = guard.report(call, problems) or error
    return error if guard.is_strict else None


def _meaning(name: str) -> str | int | WorkerSource | None:
    """What an earlier cell has bound to a name, as far as `planned_calls` needs to know.

    That is the value of an integer; the dotted name of a module, function or class; or a `WorkerSource` for a context
    or a running pool. It is None for anything else.
    """
    obj = notebook().get(name)
    if type(obj) is int:
        return obj
    if is_a(obj, ModuleType):
        return obj.__name__
    if is_a(obj, BaseContext) and is_a(method := class_attribute(type(obj), "_name"), str):
        return WorkerSource("context", method)
    if module_name(obj) in ("multiprocessing.pool", "concurrent.futures.process") and not is_a(obj, type):
        return _running_pool(obj)
    for attribute in ("Pool", "get_context", "set_start_method"):  # methods of the default context
        if obj is getattr(multiprocessing, attribute):
            return f"multiprocessing.{attribute}"
    return f"{module_name(obj)}.{own_name(obj)}" if own_name(obj) else None


def _running_pool(pool: object) -> WorkerSource | None:
    """The kind and start method of a pool. None if that is unknown, or an initializer may define names for it."""
    # Private attributes. Without them the pool is judged at the call, as any other is.
    held = attributes(pool)
    context = held.get("_ctx") or held.get("_mp_context")
    if not is_a(context, BaseContext) or held.get("_initializer") is not None:
        return None
    return WorkerSource(type(pool).__name__, context.get_start_method())


def _route(planned: PlannedCall) -> Route | None:
    """The route that the adapter will make, or None if the workers may have the notebook's names after all.

    It says that workers report their failures, so that whatever only a worker could confirm is left to the call.
    """
    if planned.call == "joblib.Parallel":
        is_imported = "joblib.externals.loky.backend.reduction" in sys.modules
        pickler, trial = picklers.of_loky("joblib.externals.loky") if is_imported else _DEFAULT_OF_LOKY
        return Route(planned.call, pickler, "spawn", reports=True, trial=trial) if _joblib_uses_loky() else None
    # Asking for the default without `allow_none` would fix it, and a later `set_start_method` would fail.
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = cast(StartMethod, planned.start_method or default)
    if method not in ("spawn", "forkserver") or files.has_main_file():
        return None
    is_pool = planned.call.startswith("Pool.")
    pickler, trial = picklers.of_messages(connection if is_pool else queues)
    if trial is None:  # the user has replaced the pickler
        return None
    return Route(planned.call, pickler, method, hangs=is_pool, reports=True, trial=trial)


def _joblib_uses_loky() -> bool:
    """Whether `Parallel` would start loky's workers, as it does by default when there are several cores."""
    joblib = sys.modules.get("joblib")
    if joblib is None:
        return (multiprocessing.cpu_count() or 1) > 1
    backend, _ = joblib.parallel.get_active_backend()
    return type(backend).__name__ == "LokyBackend" and joblib.cpu_count() > 1


def _defined_here(call: CheckedCall, name: str, place: CellLine) -> list[Problem]:
    """NB101 for a task that this same cell is about to define.

    The function does not exist yet, so it cannot be walked. But it is certain that pickle will send only its name.
    """
    if call.route.pickler != "pickle":
        return []
    note = nb101_notebook_definition.note(name, "function", place, by_name_only(call.route))
    remedy = Marking(advice_to_mark(call, [(name, place)]), {name: place}, (name,))
    message, path = f"workers cannot load `{name}`", ["task", name]
    return [Problem("NB101", (name,), message, path, (note,), remedy.help, remedy.places, remedy, when_loading=True)]


def _defined_earlier(call: CheckedCall, planned: PlannedCall, trusts_model: bool) -> list[Problem]:
    """Walks a task that exists already, and gives the problems that nothing in the cell can mend before the call."""
    if planned.task.id not in notebook():
        return []
    call.objects = {"task": notebook()[planned.task.id]}
    call.found = walker.walk(call.route, call.objects)
    call.found.obstacles = [each for each in call.found.obstacles if _will_remain(each, planned)]
    return evidence.confirmed(call, OBSTACLES, trusts_model=trusts_model)


def _will_remain(obstacle: Obstacle, planned: PlannedCall) -> bool:
    """Whether it is a definition that the task reaches through names alone, none of which the cell binds again."""
    steps = list(obstacle.path.upwards())
    return (
        obstacle.cause in ("notebook", "numba", "overload", "nameless")
        and all(step.step in ("root", "name", "hidden") for step in steps)
        and planned.rebound.isdisjoint(str(step.key) for step in steps if step.step == "name")
    )
