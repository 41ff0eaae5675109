"""The look before a cell runs, so that nobody waits through its slow first half for a certain failure."""

from __future__ import annotations

import multiprocessing
import sys
from multiprocessing.context import BaseContext
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import cast

from nbsafe.analysis.calls import PlannedCall, Workers, planned_calls
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import judging, obstacles
from nbsafe.guard.locating import Site
from nbsafe.guard.marking import advice_to_mark, unloadable_note
from nbsafe.guard.objects import attributes, class_attribute, is_a, main_is_importable, module_name, notebook, own_name
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.sources import Cell, Place
from nbsafe.guard.survey import Survey
from nbsafe.guard.watch import Guard
from nbsafe.wire.route import Route, StartMethod


def look_ahead(guard: Guard, cell: Cell) -> ParallelCallError | None:
    """Warns; and gives an error only if the user has asked for warnings to be errors."""
    error = None
    for planned in planned_calls(cell.tree, _meaning):
        if route := _route(planned):
            sites = [Site(cell, planned.task.lineno)]
            find = _defined_here if planned.definition else _defined_earlier
            error = guard.report(find(guard, planned, route, sites), sites, hangs=False) or error
    return error


def _meaning(name: str) -> str | int | Workers | None:
    obj = notebook().get(name)
    if type(obj) is int:
        return obj
    if is_a(obj, BaseContext) and is_a(method := class_attribute(type(obj), "_name"), str):
        return Workers("context", method)
    if module_name(obj) in ("multiprocessing.pool", "concurrent.futures.process") and not is_a(obj, type):
        return _running_pool(obj)
    if is_a(obj, ModuleType):
        return obj.__name__
    multiprocessing_names = ("Pool", "Process", "get_context", "set_start_method")
    if type(obj) in (MethodType, BuiltinFunctionType) or is_a(obj, type):
        for attribute in multiprocessing_names:
            if obj is getattr(multiprocessing, attribute):
                return f"multiprocessing.{attribute}"
    return f"{module_name(obj)}.{own_name(obj)}" if own_name(obj) else None


def _running_pool(pool: object) -> Workers | None:
    # Private attributes. Without them the pool is judged at the call, as any other.
    held = attributes(pool)
    context = held.get("_ctx") or held.get("_mp_context")
    if not is_a(context, BaseContext) or held.get("_initializer") is not None:
        return None
    return Workers(type(pool).__name__, context.get_start_method())


def _route(planned: PlannedCall) -> Route | None:
    if planned.call == "joblib.Parallel":
        return Route(planned.call, "cloudpickle", "spawn") if _joblib_uses_loky() else None
    # Asking for the default without `allow_none` would fix it, and a later `set_start_method` would fail.
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = planned.start_method or default
    if method not in ("spawn", "forkserver") or main_is_importable():
        return None
    starts_process = planned.call == "Process.start"
    return Route(planned.call, "pickle", cast(StartMethod, method), starts_process=starts_process)


def _joblib_uses_loky() -> bool:
    joblib = sys.modules.get("joblib")
    if joblib is None:
        return (multiprocessing.cpu_count() or 1) > 1
    return type(joblib.parallel.get_active_backend()[0]).__name__ == "LokyBackend" and joblib.cpu_count() > 1


def _defined_here(guard: Guard, planned: PlannedCall, route: Route, sites: list[Site]) -> list[Problem]:
    cell, name = sites[0].cell, planned.task.id
    if cell.is_portable or route.pickler != "pickle" or planned.definition is None:
        return []
    place = Place(cell, planned.definition.lineno)
    case = Case(route, {}, Survey(), guard.log, sites, guard.pools.of(None))
    note = unloadable_note(name, "function", place, obstacles.by_name_only(route))
    advice = advice_to_mark(case, [place])
    message = f"workers cannot load `{name}`"
    return [Problem("NB101", (name,), message, ["task", name], (note,), advice, {name: place}, marking_fixes=True)]


def _defined_earlier(guard: Guard, planned: PlannedCall, route: Route, sites: list[Site]) -> list[Problem]:
    if planned.task.id not in notebook():
        return []
    case = guard.case(route, {"task": notebook()[planned.task.id]}, sites)
    # The cell may yet change any data, so only what is wrong with the definitions themselves is certain.
    case.survey.obstacles = [
        obstacle
        for obstacle in case.survey.obstacles
        if obstacle.cause in ("notebook", "numba", "overload", "nameless")
        and all(step.step in ("root", "name", "hidden") for step in obstacle.visit.trail.upwards())
        and planned.rebound.isdisjoint(str(step.key) for step in obstacle.visit.trail.upwards() if step.step == "name")
    ]
    # A portable cell may bind the task anew, or make it portable by reaching it.
    return [] if sites[0].cell.is_portable else judging.run([obstacles.problems], case)
