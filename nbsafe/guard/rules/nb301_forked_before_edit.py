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

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import variables
from nbsafe.guard.rules.advice import advice_for_new_pool, marking
from nbsafe.guard.walk.findings import GlobalRead
from nbsafe.guard.workers.fingerprints import of_attributes
from nbsafe.guard.workers.pools import KernelAtFork


def check(call: CheckedCall) -> Iterator[Problem]:
    """Gives one problem for all the stale names. A name that pickle sends, and workers lack, makes loading fail."""
    at_fork = call.pool.at_fork()
    stale = _stale_reads(call, at_fork) if at_fork else []
    if at_fork is None or not stale:
        return
    first, names = stale[0], [read.name for read in stale]
    if first.name in at_fork.variables:
        message, since = f"the running workers have an older `{first.name}`", "changed since"
    else:
        message, since = f"the running workers do not have `{first.name}`", "been defined since"
    notes = [f"they are copies of the kernel from when they started, and `{first.name}` has {since}"]
    if names[1:]:
        notes.append(f"the same goes for {quoted(names[1:])}")

    # Once the definitions that pickle sends by name are portable, all that they read follows.
    on_the_way = {id(step.obj) for read in stale for step in read.path.upwards()}
    named = [read.path for read in call.found.reads if read.reader is None and id(read.path.obj) in on_the_way]
    remedy = marking(call, [(path.obj, path) for path in named])
    can_mark = bool(remedy.places) and not any(place.cell.portable for place in remedy.places.values())
    yield Problem(
        "NB301",
        tuple(names),
        message,
        call.namer.parts(first.path),
        tuple(notes),
        advice_for_new_pool(call) + (f", or {remedy.help}" if can_mark else ""),
        remedy.places,
        remedy if can_mark else None,
        when_loading=any(read.reader is None and read.name not in at_fork.variables for read in stale),
    )


def _stale_reads(call: CheckedCall, at_fork: KernelAtFork) -> list[GlobalRead]:
    """The first read of each global that the workers have at an older value, or not at all."""
    first_reads: dict[str, GlobalRead] = {}
    for read in call.found.reads:
        if read.way == "inherited":
            first_reads.setdefault(read.name, read)
    workers_own = call.pool.initializer.assigns.union(*(global_use(code).assigned_first for code in call.found.codes))
    names = (first_reads.keys() & variables().keys()) - workers_own
    differing = [read for name, read in first_reads.items() if name in names and not at_fork.has_current(name)]
    return [read for read in differing if read.name not in at_fork.variables or not _is_cache(call, read, at_fork)]


def _is_cache(call: CheckedCall, read: GlobalRead, at_fork: KernelAtFork) -> bool:
    """Whether only what the task itself writes has changed, as in `CACHE[x] = ...` or `self.calls += 1`.

    Trying such a task in the kernel changes the global, but no result.
    """
    written = [changes(code) for code in call.found.codes]
    now, then = of_attributes(variables()[read.name]), at_fork.attributes[read.name]
    differing = {attribute for attribute in now if now[attribute] != then.get(attribute)}
    has_only_those = bool(differing) and not differing.difference(*(each.attributes for each in written))
    return has_only_those or any(read.name in each.changed for each in written)
