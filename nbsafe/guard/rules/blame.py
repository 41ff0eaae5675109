"""Sorts the obstacles that a walk found by their remedy, and so by their code (NB101 to NB105)."""

from __future__ import annotations

from typing import NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    CONTAINERS,
    is_from_notebook,
    is_users_own,
    look_up,
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.rules import kinds
from nbsafe.guard.walk import picklers
from nbsafe.guard.walk.survey import Obstacle
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.pickling.annotated import ANNOTATED
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection

MOST_WORDED = 50


class Blame(NamedTuple):
    code: str
    obstacle: Obstacle
    definition: object = None  # the function or class at fault, for NB101 and NB104
    reason: str = ""  # why workers cannot load it, for NB101


def blamed_for(case: Case, code: str) -> list[Blame]:
    found = (_blame(case, each) for each in case.survey.obstacles[:MOST_WORDED])
    return [
        each
        for each in found
        if each.code == code
        and (code == "NB101" or not each.obstacle.visit.if_marked)
        and not _is_harmless(case, each.obstacle)
    ]


def by_name_only(route: Route) -> str:
    return f"{route.call} sends only its name, and workers do not have that cell"


def _is_harmless(case: Case, obstacle: Obstacle) -> bool:
    """A global of portable code that cannot travel does no harm if the worker has one of its own."""
    name, culprit = obstacle.visit.carried_as, obstacle.visit.trail.obj
    if obstacle.cause == "left_behind":
        return obstacle.visit.trail.key in case.pool.initializer_assigns
    if name is None:
        return False
    if any(type(step.obj) is ANNOTATED for step in obstacle.visit.trail.upwards()):
        return True  # the alias goes, with a placeholder among its metadata
    if any(name in global_use(function.__code__).assigned_first for function, _ in case.survey.functions):
        return True
    if name in case.pool.initializer_assigns or (
        name in case.pool.initializer_reads and picklers.travels_only_at_start(culprit)
    ):
        return obstacle.cause != "fork_lock"
    if case.route.start_method == "fork":
        workers = case.pool.oldest()
        if not workers or not workers.inherited or workers.inherited.get(name) == fingerprint(notebook().get(name)):
            return True
        if (outermost_known(obstacle.visit.trail) or obstacle.visit.trail).obj is not notebook().get(name):
            return True  # the rest of the value goes; the worker has inherited this part, or says so if it is used
    is_beyond_cloudpickle = obstacle.cause == "unpicklable" and not picklers.travels_only_at_start(culprit)
    return is_beyond_cloudpickle and not picklers.is_handed_over(culprit) and not inspection.why_not_sendable(culprit)


def _blame(case: Case, obstacle: Obstacle) -> Blame:
    trail, obj = obstacle.visit.trail, obstacle.visit.trail.obj
    call = case.route.call
    if obstacle.cause != "notebook" and (known := outermost_known(trail)) and known is not trail:
        return Blame("NB103", obstacle)
    match obstacle.cause:
        case "notebook":
            return _unloadable(obstacle, obj, by_name_only(case.route))
        case "left_behind":
            reader = trail.parent or trail
            reason = f"{call} sends it without `{trail.key}`, which it reads from the notebook"
            return _unloadable(obstacle, reader.obj, reason)
        case "overload":
            extended = case.namer.name(trail.parent.obj if trail.parent else obj)
            return _unloadable(obstacle, obj, f"compiled code needs it to call `{extended}`, and it is not sent")
        case "numba":
            definition = compiled.defining_object(obj)
            if is_from_notebook(definition) or any(map(is_from_notebook, compiled.python_functions(definition))):
                return _unloadable(obstacle, definition, obstacle.detail)
            return Blame("NB103", obstacle)
        case "superseded" if _can_mark_instead(case, obstacle):
            return _unloadable(obstacle, obj, by_name_only(case.route))
        case "superseded":
            return Blame("NB104", obstacle, obj)
        case "method" | "nameless":
            return Blame("NB102", obstacle)
        case "constructor" | "getattr" | "hash" if not outermost_known(trail):
            return Blame("NB105", obstacle)
    if owner := _owner_that_marking_frees(obstacle):
        held = (kinds.kind_of(obj) or kinds.unknown_kind(obj)).noun
        return _unloadable(obstacle, owner, f"{call} tries to copy all of it, and that includes {held}")
    return Blame("NB103", obstacle)


def _unloadable(obstacle: Obstacle, definition: object, reason: str) -> Blame:
    newer = notebook().get(own_name(definition) or "")
    is_superseded = newer is not definition and registry.is_portable(newer)
    return Blame("NB104" if is_superseded else "NB101", obstacle, definition, reason)


def _can_mark_instead(case: Case, obstacle: Obstacle) -> bool:
    """Making the object again would only lead to NB101."""
    return module_name(obstacle.visit.trail.obj) == "__main__" and case.route.start_method != "fork"


def _owner_that_marking_frees(obstacle: Obstacle) -> object | None:
    """The definition that cloudpickle cannot copy only because of a part that a worker would make anew or never use."""
    visit = obstacle.visit
    if visit.means not in ("cloudpickle", "carried"):
        return None
    for part in visit.trail.upwards():
        holder = part.parent.obj if part.parent else None
        name = own_name(holder)
        if name and module_name(holder) == "__main__" and name.isidentifier() and look_up("__main__", name) is holder:
            is_global = part.step == "name" and notebook().get(str(part.key)) is part.obj
            is_machinery = (
                part is not visit.trail and type(part.obj) not in CONTAINERS and not is_from_notebook(part.obj)
            )
            return holder if not visit.used or (is_machinery and not is_global) else None
    return None


def outermost_known(culprit: Trail) -> Trail | None:
    """The outermost known kind explains best: a queue, rather than the lock inside it."""
    for step in culprit.downwards():
        kind = kinds.kind_of(step.obj)
        if kind and (step is culprit or (kind is not kinds.MODULE and not is_users_own(step.obj))):
            return step
    return None
