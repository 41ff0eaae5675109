"""Checks the calls that a cell is sure to make before it runs, so that nobody waits for a certain failure."""

from __future__ import annotations

import multiprocessing
import sys
from multiprocessing import connection, queues
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import cast

from nbsafe.definitions.source.calls import PlannedCall, Workers, planned_calls
from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import evidence
from nbsafe.guard.case import Case
from nbsafe.guard.locating import Site
from nbsafe.guard.objects import attributes, class_attribute, is_a, main_is_importable, module_name, notebook, own_name
from nbsafe.guard.rules import checks, nb101_notebook_definition
from nbsafe.guard.rules.advice import advice_to_mark
from nbsafe.guard.rules.blame import by_name_only
from nbsafe.guard.rules.problem import Marking, Problem
from nbsafe.guard.sources import Place
from nbsafe.guard.walk import traversal
from nbsafe.guard.walk.survey import Survey
from nbsafe.guard.watch import Guard
from nbsafe.libraries import trials
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.snapshot.route import Route, StartMethod

_DEFAULT_OF_LOKY = picklers.Pickling("cloudpickle", trials.with_cloudpickle)


def check(guard: Guard, cell: Cell) -> ParallelCallError | None:
    """Warns; and gives an error only if the user has asked for warnings to be errors."""
    error = None
    for planned in planned_calls(cell.tree, _meaning):
        if route := _route(planned):
            sites = [Site(cell, planned.task.lineno, expression=planned.task)]
            case = Case(route, {}, Survey(), guard.sources, sites, guard.pools.of(None))
            problems = (
                _defined_here(case, planned) if planned.definition else _defined_earlier(case, planned, guard.is_strict)
            )
            error = guard.report(case, problems) or error
    return error if guard.is_strict else None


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
    """It says that workers report, so that whatever only a worker could confirm is left to the call."""
    if planned.call == "joblib.Parallel":
        is_imported = "joblib.externals.loky.backend.reduction" in sys.modules
        pickler, trial = picklers.of_loky("joblib.externals.loky") if is_imported else _DEFAULT_OF_LOKY
        return Route(planned.call, pickler, "spawn", reports=True, trial=trial) if _joblib_uses_loky() else None
    # Asking for the default without `allow_none` would fix it, and a later `set_start_method` would fail.
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = planned.start_method or default
    if method not in ("spawn", "forkserver") or main_is_importable():
        return None
    is_start, is_pool = planned.call == "Process.start", planned.call.startswith("Pool.")
    pickler, trial = (
        picklers.of_start(BaseProcess) if is_start else picklers.of_messages(connection if is_pool else queues)
    )
    route = Route(planned.call, pickler, cast(StartMethod, method), starts_process=is_start, hangs=is_pool)
    return route._replace(reports=True, trial=trial) if trial else None


def _joblib_uses_loky() -> bool:
    joblib = sys.modules.get("joblib")
    if joblib is None:
        return (multiprocessing.cpu_count() or 1) > 1
    return type(joblib.parallel.get_active_backend()[0]).__name__ == "LokyBackend" and joblib.cpu_count() > 1


def _defined_here(case: Case, planned: PlannedCall) -> list[Problem]:
    cell, name = case.sites[0].cell, planned.task.id
    if cell.portable or case.route.pickler != "pickle" or planned.definition is None:
        return []
    place = Place(cell, planned.definition.lineno)
    note = nb101_notebook_definition.note(name, "function", place, by_name_only(case.route))
    remedy = Marking(advice_to_mark(case, [(name, place)]), {name: place}, (name,), (), False)
    message = f"workers cannot load `{name}`"
    return [Problem("NB101", (name,), message, ["task", name], (note,), remedy.help, remedy.places, remedy, True)]


def _defined_earlier(case: Case, planned: PlannedCall, trusts_model: bool) -> list[Problem]:
    if planned.task.id not in notebook():
        return []
    case.objects = {"task": notebook()[planned.task.id]}
    case.survey = traversal.survey(case.route, case.objects)
    # The cell may yet change any data, so only what is wrong with the definitions themselves is certain.
    case.survey.obstacles = [
        obstacle
        for obstacle in case.survey.obstacles
        if obstacle.cause in ("notebook", "numba", "overload", "nameless")
        and all(step.step in ("root", "name", "hidden") for step in obstacle.visit.trail.upwards())
        and planned.rebound.isdisjoint(str(step.key) for step in obstacle.visit.trail.upwards() if step.step == "name")
    ]
    # A portable cell may bind the task anew, or make it portable by reaching it.
    return [] if case.sites[0].cell.portable else evidence.confirmed(case, checks.OBSTACLES, trusts_model=trusts_model)
