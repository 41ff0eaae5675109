"""Sorts the obstacles that the walk found by their remedy, and so by their code, NB101 to NB104.

One obstacle may call for different remedies. A lock is NB103 when the task uses it. But if cloudpickle sends it only
because an unused method mentions it, making the class portable mends the call, and that is NB101.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import (
    CONTAINERS,
    is_a,
    is_from_notebook,
    is_users_own,
    look_up,
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.rules import kinds
from nbsafe.guard.walk import picklers
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers.assignments import effects_on_variable
from nbsafe.snapshot.pickling.reducers import ANNOTATED
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection

_MOST_WORDED = 50


class Culprit(NamedTuple):
    """An obstacle, with the code under which it is to be reported."""

    code: str
    obstacle: Obstacle
    definition: object = None  # the function or class at fault, for NB101 and NB104
    reason: str = ""  # why workers cannot load it, for NB101


def culprits_of(call: CheckedCall, code: str) -> list[Culprit]:
    """The call's obstacles that belong under this code, but for those that do no harm.

    Only NB101 includes what will matter once something else has been made portable.
    """
    found = (_culprit(call, each) for each in call.found.obstacles[:_MOST_WORDED])
    return [
        each
        for each in found
        if each.code == code
        and (code == "NB101" or not each.obstacle.visit.if_marked)
        and not _is_harmless(call, each.obstacle)
    ]


def by_name_only(route: Route) -> str:
    return f"{route.call} sends only its name, and workers do not have that cell"


def outermost_known(path: ObjectPath) -> ObjectPath | None:
    """The first object on the path that is of a kind in `kinds.py`, or None.

    It explains best: a queue, not the lock inside it. A module, or an instance of the user's own class, counts only at
    the end of the path.
    """
    for step in path.downwards():
        kind = kinds.kind_of(step.obj)
        if kind and (step is path or (kind is not kinds.MODULE and not is_users_own(step.obj))):
            return step
    return None


def _culprit(call: CheckedCall, obstacle: Obstacle) -> Culprit:
    """Chooses the code. What is inside a connection or the like is that object's matter, whatever its own cause."""
    path, library = obstacle.path, call.route.call
    obj, holder, known = path.obj, (path.parent or path).obj, outermost_known(path)
    if obstacle.cause != "notebook" and known and known is not path:
        return Culprit("NB103", obstacle)
    match obstacle.cause:
        case "notebook":
            return _unloadable(obstacle, obj, by_name_only(call.route))
        case "left_behind":
            reason = f"{library} sends it without `{path.key}`, which it reads from the notebook"
            return _unloadable(obstacle, holder, reason)
        case "overload":
            reason = f"compiled code needs it to call `{call.namer.name(holder)}`, and it is not sent"
            return _unloadable(obstacle, obj, reason)
        case "numba":
            definition = compiled.defining_object(obj)
            if any(map(is_from_notebook, [definition, *compiled.python_functions(definition)])):
                return _unloadable(obstacle, definition, obstacle.detail)
            return Culprit("NB103", obstacle)
        case "superseded" if module_name(obj) == "__main__" and not call.is_forked:
            return _unloadable(obstacle, obj, by_name_only(call.route))  # making it again would only lead to this
        case "superseded":
            return Culprit("NB104", obstacle, obj)
        case "nameless":
            return Culprit("NB102", obstacle)
    if owner := _owner_that_marking_frees(call, obstacle):
        held = (kinds.kind_of(obj) or kinds.unknown_kind(obj)).noun
        return _unloadable(obstacle, owner, f"{library} tries to copy all of it, and that includes {held}")
    return Culprit("NB103", obstacle)


def _unloadable(obstacle: Obstacle, definition: object, reason: str) -> Culprit:
    """Blames a definition that workers cannot load.

    That is NB101, unless its name has since been given to a portable definition. Then it is NB104, since the object
    should be made again from that one.
    """
    newer = notebook().get(own_name(definition) or "")
    is_superseded = newer is not definition and registry.is_portable(newer)
    return Culprit("NB104" if is_superseded else "NB101", obstacle, definition, reason)


def _owner_that_marking_frees(call: CheckedCall, obstacle: Obstacle) -> object | None:
    """The unmarked definition that cannot be copied only because of a part that a portable one would not send.

    That is a part which the task never uses, a decorator's machinery, or an object that a worker would import:

        class Model:
            def fit(self, x): ...             # all that the task calls
            def save(self): DB.commit()       # cloudpickle sends this too, and fails on `DB`

    Only the nearest top-level definition on the path is considered. None if marking that would not help.
    """
    visit = obstacle.visit
    if visit.way not in ("cloudpickle", "snapshot"):
        return None
    for part in visit.path.upwards():
        holder = part.parent.obj if part.parent else None
        name = own_name(holder)
        if name and module_name(holder) == "__main__" and name.isidentifier() and look_up("__main__", name) is holder:
            if part.is_global:
                is_spared = visit.way == "cloudpickle" and _is_as_imported(call, str(part.key))
            else:
                is_spared = (
                    part is not visit.path and type(part.obj) not in CONTAINERS and not is_from_notebook(part.obj)
                )
            return holder if is_spared or not visit.used else None
    return None


def _is_harmless(call: CheckedCall, obstacle: Obstacle) -> bool:
    """Whether the task will work all the same, because the worker has an object of its own or nbsafe can send it."""
    path, name, initializer = obstacle.path, obstacle.visit.in_global, call.pool.initializer
    if obstacle.cause == "left_behind":
        return path.key in initializer.assigns
    if name is None:  # the library's own pickler has it, and `evidence.py` asks that
        return False
    # From here on it is part of a global of portable code, which becomes a placeholder if it cannot travel. So it
    # does harm only if the task uses it, and the worker has none of its own.
    if any(type(step.obj) is ANNOTATED for step in path.upwards()):
        return True  # the alias goes, with a placeholder among its metadata
    if any(name in global_use(code).assigned_first for code in call.found.codes):
        return True
    only_at_start = picklers.travels_only_at_start(path.obj)
    if name in initializer.assigns or (name in initializer.reads and only_at_start):
        return obstacle.cause != "fork_lock"
    if _is_as_imported(call, name) or (path.parent and inspection.is_made_by_import(path.parent.obj, path.obj)):
        return True
    if call.is_forked and not (outermost_known(path) or path).is_global:
        return True  # the rest of the value goes; the worker has inherited this part, or says so if it is used
    return not only_at_start and _nbsafe_can_send(obstacle, name)


def _is_as_imported(call: CheckedCall, name: str) -> bool:
    """Whether the global is an imported object that no cell has changed. A worker's own is then as good."""
    return inspection.is_imported(name) and not any(
        each.effect.changed for each in effects_on_variable(call.sources, name)
    )


def _nbsafe_can_send(obstacle: Obstacle, name: str) -> bool:
    """Whether this part of a portable task's global will travel after all.

    The walk knows only cloudpickle's ways, so nbsafe's pickler is asked: about the part, and then the whole global.
    """
    steps = obstacle.path.upwards()
    if is_a(obstacle.path.obj, weakref.ref) and any(str(step.key).startswith("_") for step in steps):
        return True  # a library's bookkeeping, as in pint's registry, which does as well with a placeholder
    if obstacle.cause not in ("unpicklable", "nameless", "superseded") or picklers.is_handed_over(obstacle.path.obj):
        return False
    return not inspection.why_not_sendable(obstacle.path.obj) or (
        name in notebook() and not inspection.why_not_sendable(notebook()[name])
    )
