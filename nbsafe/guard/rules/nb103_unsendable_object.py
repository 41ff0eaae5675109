"""NB103: an object cannot be sent.

## What it does
Finds generators, locks, open files, connections and the like in what a task holds or reads.

## Why is this bad?
They belong to one process. The library's own error names only a type, and not where the object is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbsafe.diagnostics.wording import code_block
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import is_users_own
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.advice import advice_to_bring_setup
from nbsafe.guard.rules.culprits import culprits_of, outermost_known
from nbsafe.guard.rules.kinds import ObjectKind
from nbsafe.guard.rules.reopening import Reopening
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.walk.paths import ObjectPath


def check(call: CheckedCall) -> Iterator[Problem]:
    for culprit in culprits_of(call, "NB103"):
        yield _unsendable(call, culprit.obstacle)


def _unsendable(call: CheckedCall, obstacle: Obstacle) -> Problem:
    """Words the problem for one object.

    The message names what the user knows, such as `session`; the path goes on to the lock inside it. Below, those two
    are `shown` and `culprit`.
    """
    culprit = outermost_known(obstacle.path) or obstacle.path
    shown = _library_object_around(culprit) or culprit
    name, variable = call.namer.parts(shown)[-1], call.namer.variable(shown.obj)
    place = call.sources.binding_of(variable) if variable else None
    kind = _kind(shown.obj)
    # A pool's thread may not be able to look into a database, and must not report it again under another noun.
    subject = (kind.noun, re.sub(r"\[[\d…]+\]", "", name))
    if kind is kinds.DATABASE:
        kind = kinds.of_database(shown.obj, place.cell.lines[place.line - 1] if place else "")

    reason = kind.reason
    advice, cautions = advice_for(call, shown, kind)
    if obstacle.cause == "fork_lock":
        reason = "it was made for forked workers, and these workers are spawned"
        advice = 'make it from the same context as the workers, as in `multiprocessing.get_context("spawn").Lock()`'
    elif obstacle.cause == "numba" and kinds.kind_of(shown.obj) is None:
        reason, advice = (
            obstacle.detail,
            "send its contents as a plain list, dict or array, and make it inside the task",
        )
    elif shown is not culprit:
        reason = f"it holds {_kind(culprit.obj).noun}; {_kind(culprit.obj).reason}"
    elif kind is kinds.SHARED and call.route.call.startswith(("Pool.", "ProcessPoolExecutor.")):
        advice = _advice_for_initargs(call, variable or "shared", shown)
    message = f"`{name}` is {kind.noun}, which cannot be sent to workers"
    places = {variable: place} if variable and place and shown.is_global else {}
    path, notes = call.namer.parts(culprit), (reason, *cautions)
    return Problem("NB103", (subject,), message, path, notes, advice, places, when_loading=obstacle.when_loading)


def _kind(obj: object) -> ObjectKind:
    return kinds.kind_of(obj) or kinds.unknown_kind(obj)


def advice_for(call: CheckedCall, path: ObjectPath, kind: ObjectKind) -> tuple[str, list[str]]:
    """The help for an object of this kind, which depends on what holds it; and notes to read beforehand.

    An attribute of the user's own object is to be taken off it. For a global that each worker can open for itself, the
    help shows the notebook's lines that open it. Anything else gets the kind's general advice.
    """
    holder = next((step for step in path.upwards() if step.step not in ("item", "key", "hidden")), path)
    if holder.step == "attribute" and holder.parent and is_users_own(holder.parent.obj):
        return f"take it off the object; {kind.advice}", []
    if holder.is_global and kind.can_reopen and (reopening := Reopening(call, str(holder.key))):
        return reopening.advice(), reopening.notes()
    return kind.advice, []


def _advice_for_initargs(call: CheckedCall, name: str, path: ObjectPath) -> str:
    """Help that hands a lock, queue or shared value to each worker as it starts, through the pool's initializer.

    A manager's proxy would do too, but it is slow, and its `Value` has no `get_lock`.
    """
    step = "define this in a `%%portable` cell"
    if not path.is_global:
        step = f"have the task read the global `{name}` instead of being given it, and {step}"
    block = code_block([f"def share_{name}(value):", f"    global {name}", f"    {name} = value"])
    options = f"initializer=share_{name}, initargs=({name},)"
    mark = "" if call.is_forked else advice_to_bring_setup(call)  # the task must share that function's globals
    return f"hand it to each worker as it starts: {step}{block}then make the pool with `{options}`{mark}"


def _library_object_around(culprit: ObjectPath) -> ObjectPath | None:
    """The library's object that has the culprit in a private attribute, which the user can do nothing about."""
    found = None
    for step in culprit.upwards():
        if step.parent is None or step.step == "name" or is_users_own(step.parent.obj):
            break
        if step.step == "attribute" and str(step.key).startswith("_"):
            found = step.parent
    return found
