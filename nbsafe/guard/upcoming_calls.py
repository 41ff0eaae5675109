"""Checks the calls that a cell is sure to make, before it starts, so that nobody waits for a certain failure.

    data = load_everything()            # ten minutes
    with Pool() as pool:
        pool.map(square, data)          # cannot work, and the source shows that already

`definitions/source/calls.py` finds those calls. Only what is wrong with the task's definitions is reported here, since
the cell may yet change any data. This runs in the kernel, and only warns: the call is checked again when it is made.
"""

from __future__ import annotations

import multiprocessing
import sys
from multiprocessing import connection, queues
from multiprocessing.context import BaseContext
from typing import cast

from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.source.calls import PlannedCall, WorkerSource, planned_calls
from nbsafe.definitions.source.cell import Cell
from nbsafe.guard import evidence
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.guard import Guard
from nbsafe.guard.objects import class_attribute, has_class, is_a, module_name, notebook, own_name
from nbsafe.guard.rules import nb101_notebook_definition
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.workers import files
from nbsafe.libraries import trials
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.snapshot.route import Route, StartMethod


def check(guard: Guard, cell: Cell) -> None:
    """Warns about the cell's calls that are sure to fail."""
    for planned in planned_calls(cell.tree, _meaning):
        route, name = _route(planned), planned.task.id
        if route is None or route.trial is None:  # without a trial, the user has replaced the pickler
            continue
        call = CheckedCall(route, guard.sources, [CellLine(cell, planned.task.lineno)])
        if planned.definition and route.pickler == "pickle":
            place = CellLine(cell, planned.definition.lineno)
            guard.report(call, [nb101_notebook_definition.not_yet_defined(call, name, place)])
        elif not planned.definition and name in notebook():
            call.objects = {"task": notebook()[name]}
            obstacles = walker.walk(route, call.objects).obstacles
            call.found.obstacles = [each for each in obstacles if _will_remain(each, planned)]
            guard.report(call, evidence.confirmed_failures(call, trusts_model=guard.is_strict))


def _meaning(name: str) -> str | int | WorkerSource | None:
    """What an earlier cell has bound to a name, as far as `planned_calls` needs to know.

    That is the value of an integer; the dotted name of a module, function or class; or a `WorkerSource` for a context
    or a running pool. It is None for anything else, and for a pool whose initializer may define names for it.
    """
    obj = notebook().get(name)
    if type(obj) is int:
        return obj
    if has_class(obj, r"builtins\.module$"):
        return own_name(obj)
    if is_a(obj, BaseContext) and is_a(method := class_attribute(type(obj), "_name"), str):
        return WorkerSource("context", method)
    # Private attributes of `Pool` and `ProcessPoolExecutor`. Without them, a pool is judged at the call.
    held = own_variables(obj)
    if is_a(context := held.get("_ctx") or held.get("_mp_context"), BaseContext):
        return None if held.get("_initializer") else WorkerSource(type(obj).__name__, context.get_start_method())
    for attribute in ("Pool", "get_context", "set_start_method"):  # methods of the default context
        if obj is getattr(multiprocessing, attribute):
            return f"multiprocessing.{attribute}"
    return f"{module_name(obj)}.{own_name(obj)}" if own_name(obj) else None


def _route(planned: PlannedCall) -> Route | None:
    """The route that the adapter will make, or None if the workers may have the notebook's names after all.

    It says that workers report their failures, so that whatever only a worker could confirm is left to the call.
    """
    if planned.call == "joblib.Parallel":
        if (joblib := sys.modules.get("joblib")) is None:  # this cell imports it, so it has its defaults
            uses_loky = multiprocessing.cpu_count() > 1
            return (
                Route(planned.call, "cloudpickle", reports=True, trial=trials.with_cloudpickle) if uses_loky else None
            )
        uses_loky = has_class(joblib.parallel.get_active_backend()[0], ".*LokyBackend$") and joblib.cpu_count() > 1
        pickler, trial = picklers.of_loky("joblib.externals.loky")
        return Route(planned.call, pickler, reports=True, trial=trial) if uses_loky else None
    # Asking for the default without `allow_none` would fix it, and a later `set_start_method` would fail.
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = cast(StartMethod, planned.start_method or default)
    if method not in ("spawn", "forkserver") or files.has_main_file():
        return None
    is_pool = planned.call.startswith("Pool.")
    pickler, trial = picklers.of_messages(connection if is_pool else queues)
    return Route(planned.call, pickler, method, hangs=is_pool, reports=True, trial=trial)


def _will_remain(obstacle: Obstacle, planned: PlannedCall) -> bool:
    """Whether it is a definition that the task reaches through names alone, none of which the cell binds again."""
    return obstacle.code in ("NB101", "NB102") and all(
        visit.step in ("root", "hidden") or (visit.step == "name" and visit.key not in planned.rebound)
        for visit in obstacle.visit.upwards()
    )
