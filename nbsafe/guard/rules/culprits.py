"""Sorts the obstacles that the walk found by their remedy, and so by their code, NB101 to NB104.

One obstacle may call for different remedies. A lock is NB103 when the task uses it. But if cloudpickle sends it only
because an unused method mentions it, making the class portable mends the call, and that is NB101. Some obstacles do no
harm at all, since the worker has an object of its own.
"""

from __future__ import annotations

from nbsafe.definitions import registry
from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.objects import CONTAINERS, has_class, is_from_notebook, is_users_own, module_name, notebook, own_name
from nbsafe.guard.rules.kinds import Kind, kind_of, noun_for
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.walk.paths import Visit
from nbsafe.guard.workers.assignments import effects_on_variable
from nbsafe.snapshot.pickling.reducers import ANNOTATED
from nbsafe.snapshot.sending import inspection


def culprits_of(call: CheckedCall, code: str) -> list[Obstacle]:
    """The call's obstacles that belong under this code, but for those that do no harm."""
    found = (_with_best_code(call, each) for each in call.found.obstacles)
    return [each for each in found if each.code == code and not _is_harmless(call, each)]


def outermost_known(visit: Visit) -> Visit:
    """The first object on the path that is of a kind in `kinds.py`, or else the last one.

    It explains best: a queue, not the lock inside it. A module, or an instance of the user's own class, counts only at
    the end of the path.
    """
    others = (Kind.OTHER, Kind.MODULE)
    known = [each for each in visit.upwards() if kind_of(each.obj) not in others and not is_users_own(each.obj)]
    return known[-1] if known else visit


def _with_best_code(call: CheckedCall, obstacle: Obstacle) -> Obstacle:
    """Gives the obstacle under the code whose remedy will work."""
    code, visit, definition = obstacle.code, obstacle.visit, obstacle.definition
    if code != "NB101" and outermost_known(visit) is not visit:  # it is inside a connection or the like
        return obstacle._replace(code="NB103")
    if code == "NB103" and not obstacle.reason and (owner := _owner_that_marking_frees(call, visit)):
        reason = f"{call.route.call} tries to copy all of it, and that includes {noun_for(visit.obj)}"
        return obstacle._replace(code="NB101", reason=reason, definition=owner)
    newer = notebook().get(own_name(definition))
    if code in ("NB101", "NB104") and newer is not definition and registry.is_portable(newer):
        return obstacle._replace(code="NB104")  # the object should be made again from the portable definition
    if code == "NB104" and module_name(definition) == "__main__" and not call.is_forked:
        # Making the object again would not help, as a spawned worker lacks the new definition too.
        return obstacle._replace(code="NB101", reason=walker.BY_NAME_ONLY.format(call.route.call))
    return obstacle


def _owner_that_marking_frees(call: CheckedCall, visit: Visit) -> object | None:
    """The unmarked definition that cannot be copied only because of a part that a portable one would not send.

    That is a part which the task never uses, a decorator's machinery, or an object that a worker would import:

        class Model:
            def fit(self, x): ...             # all that the task calls
            def save(self): DB.commit()       # cloudpickle sends this too, and fails on `DB`

    Only the nearest top-level definition on the path is considered. None if marking that would not help.
    """
    for part in visit.upwards() if visit.way in ("cloudpickle", "snapshot") else ():
        owner: object = part.holder
        if module_name(owner) == "__main__" and notebook().get(own_name(owner)) is owner:
            if part.is_global:
                is_spared = visit.way == "cloudpickle" and _is_as_imported(call, part.key)
            else:
                is_spared = part is not visit and type(part.obj) not in CONTAINERS and not is_from_notebook(part.obj)
            return owner if is_spared or not visit.used else None
    return None


def _is_harmless(call: CheckedCall, obstacle: Obstacle) -> bool:
    """Whether the task will work all the same, because the worker has an object of its own or nbsafe can send it.

    That can be so only inside a global of portable code. There, what cannot travel becomes a placeholder.
    """
    visit, name, initializer = obstacle.visit, obstacle.visit.in_global, call.pool.initializer
    if not name:  # the library's own pickler has it, and `evidence.py` asks that
        return False
    path, only_at_start = list(visit.upwards()), walker.travels_only_at_start(visit.obj)
    if name in initializer.assigns or (name in initializer.mentions and only_at_start):
        return obstacle.reason != walker.MADE_FOR_FORK
    return (
        name in call.found.assigned_first
        or _is_as_imported(call, name)
        or inspection.is_made_by_import(visit.holder, visit.obj)
        # An alias goes, with a placeholder among its metadata.
        or any(type(each.obj) is ANNOTATED for each in path)
        # The rest of the value goes; a forked worker has inherited this part, or says so if it is used.
        or (call.is_forked and not outermost_known(visit).is_global)
        # A library's bookkeeping, as in pint's registry, does as well with a placeholder.
        or (has_class(visit.obj, r"weakref\.ReferenceType") and any(str(each.key).startswith("_") for each in path))
        # nbsafe may have a way of its own to send the object around this one.
        or not (only_at_start or obstacle.reason or inspection.why_not_sendable(notebook().get(name, visit.obj)))
    )


def _is_as_imported(call: CheckedCall, name: str) -> bool:
    """Whether the global is an imported object that no cell has changed. A worker's own is then as good."""
    changes = (each.effect.changed for each in effects_on_variable(call.sources, name))
    return inspection.is_imported(name) and not any(changes)
