"""NB301: a pool was started before an edit.

## What it does
Compares the notebook's names that an unmarked task reads with what they were when the pool's workers were forked.

    pool = multiprocessing.get_context("fork").Pool()
    SCALE = 20                    # it was 10 at the fork
    pool.map(scaled, data)        # the workers still use 10

## Why is this bad?
The workers go on with the old code and values, and give an answer that looks right.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.definitions.registry import is_portable_code
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Marking, Problem
from nbsafe.guard.objects import is_notebook_function, variables
from nbsafe.guard.rules.advice import advice_for_new_pool, marking
from nbsafe.guard.walk.paths import Visit
from nbsafe.guard.workers.pools import KernelAtFork


def check(call: CheckedCall) -> Iterator[Problem]:
    """Gives one problem for all the stale names. A name that pickle sends, and workers lack, makes loading fail."""
    at_fork, looked_up = call.pool.at_fork(), call.found.looked_up
    if at_fork is None:
        return
    reads = dict(looked_up)
    for read in call.found.reads:
        if read.way == "inherited" and not (call.route.inherited and _is_through_portable_code(read)):
            reads.setdefault(read.key, read)
    shared = variables().keys() - call.pool.initializer.assigns - call.found.assigned_first
    stale = [name for name in reads if name in shared and _is_stale(call, name, at_fork)]
    if not stale:
        return
    message = f"the running workers {'have an older' if stale[0] in at_fork.variables else 'do not have'} `{stale[0]}`"
    note = f"they are copies of the kernel from when they started, and lack the present {quoted(stale)}"

    # Once the definitions that pickle sends by name are portable, all that they read follows.
    on_the_way = {id(visit.obj) for name in stale for visit in reads[name].upwards()}
    remedy = marking(call, [visit for visit in looked_up.values() if id(visit.obj) in on_the_way])
    advice: str | Marking = advice_for_new_pool(call)
    if remedy.places and not any(place.cell.portable for place in remedy.places.values()):
        advice = remedy._replace(text=f"{advice}, or {remedy.text}")
    when_loading = any(name in looked_up and name not in at_fork.variables for name in stale)
    yield Problem("NB301", message, reads[stale[0]].words(), [note], advice, {}, when_loading, stale)


def _is_through_portable_code(read: Visit) -> bool:
    """Workers that inherited their code, as a persistent `DataLoader`'s have, are still sent what that reads."""
    readers = (each.obj for each in read.upwards() if each is not read)
    return any(is_notebook_function(each) and is_portable_code(each.__code__) for each in readers)


def _is_stale(call: CheckedCall, name: str, at_fork: KernelAtFork) -> bool:
    """Whether the workers have this global at an older value, or not at all.

    What the task itself writes does not count, as in `CACHE[x] = ...` or `self.calls += 1`. Trying such a task in the
    kernel changes the global, but no result.
    """
    if name not in at_fork.variables or at_fork.has_current(name):
        return name not in at_fork.variables
    written, differing = call.found.writes(), at_fork.changed_attributes(name)
    return name not in written.changed and not (differing and differing <= written.attributes)
