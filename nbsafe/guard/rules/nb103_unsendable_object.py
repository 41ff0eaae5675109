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
from nbsafe.guard.objects import is_users_own, variable_of
from nbsafe.guard.rules.advice import advice_to_bring_setup
from nbsafe.guard.rules.culprits import culprits_of, outermost_known
from nbsafe.guard.rules.kinds import Kind, is_in_memory, kind_of, noun_for, reason_for
from nbsafe.guard.rules.reopening import advice_for
from nbsafe.guard.walk.paths import Visit
from nbsafe.guard.walk.walker import MADE_FOR_FORK

_IN_MEMORY = "a worker that connects to a database in memory finds it empty"


def check(call: CheckedCall) -> Iterator[Problem]:
    """Words a problem for each object.

    The message names what the user knows, such as `session`; the path goes on to the lock inside it. Below, those two
    are `shown` and `culprit`.
    """
    for obstacle in culprits_of(call, "NB103"):
        culprit = outermost_known(obstacle.visit)
        shown = _library_object_around(culprit)
        name, kind, noun = shown.words()[-1], kind_of(shown.obj), noun_for(shown.obj)
        reason = reason_for(kind) if shown is culprit else f"{noun_for(culprit.obj)} in it belongs to one process"
        notes = [obstacle.reason or reason]
        if kind is Kind.DATABASE and (in_memory := is_in_memory(shown.obj)) is not False:
            notes.append(_IN_MEMORY)
            kind, noun = (Kind.MEMORY_DATABASE, Kind.MEMORY_DATABASE.noun) if in_memory else (kind, noun)
        advice, cautions = advice_for(call, shown, kind)
        if obstacle.reason == MADE_FOR_FORK:
            advice = 'make it from the same context as the workers, as in `multiprocessing.get_context("spawn").Lock()`'
        elif kind is Kind.SHARED and call.route.call.startswith(("Pool.", "ProcessPoolExecutor.")):
            advice = _advice_for_initargs(call, shown)
        message = f"`{name}` is {noun}, which cannot be sent to workers"
        places = {name: call.sources.binding_of(name)} if shown.is_global else {}
        # The items of one list are one subject. The noun is no part of it: a pool's thread cannot look into a database.
        subject, when_loading = re.sub(r"\[[\d…]+\]", "", name), obstacle.stage == "loading"
        yield Problem("NB103", message, culprit.words(), notes + cautions, advice, places, when_loading, [subject])


def _advice_for_initargs(call: CheckedCall, shared: Visit) -> str:
    """Help that hands a lock, queue or shared value to each worker as it starts, through the pool's initializer.

    A manager's proxy would do too, but it is slow, and its `Value` has no `get_lock`.
    """
    name = variable_of(shared.obj) or "shared"
    # A pool has one initializer, so it must hand over all of them.
    names = sorted({name, *(read.key for read in call.found.reads if kind_of(read.obj) is Kind.SHARED)})
    listed, function = ", ".join(names), f"share_{'_and_'.join(names)}"
    first = "" if shared.is_global else f"have the task read the global `{name}` instead of being given it, and "
    given = "*values" if len(names) > 1 else "value"
    block = code_block([f"def {function}({given}):", f"    global {listed}", f"    {listed} = {given.lstrip('*')}"])
    last = f"then make the pool with `initializer={function}, initargs=({listed},)`"
    last += "" if call.is_forked else advice_to_bring_setup(call)  # the task must share that function's globals
    return f"hand it to each worker as it starts: {first}define this in a `%%portable` cell{block}{last}"


def _library_object_around(culprit: Visit) -> Visit:
    """The library's object that has the culprit in a private attribute, which the user can do nothing about.

    If there is none, it is the culprit itself.
    """
    found = culprit
    for visit in culprit.upwards():
        if visit.parent is None or visit.step == "name" or is_users_own(visit.holder):
            break
        if visit.step == "attribute" and visit.key.startswith("_"):
            found = visit.parent
    return found
