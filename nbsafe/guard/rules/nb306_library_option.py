"""NB306: a library option was set in the kernel alone.

## What it does
Finds an option that changes results, of a library that the task uses, when a cell has moved it from its default and it
does not follow the task. It also finds an environment variable that the task reads, and that Dask's workers lack.

## Why is this bad?
Each worker starts with the defaults, and gives another type or precision than the kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.definitions.source.effects import environment_reads
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.rules.advice import advice_for_new_pool, advice_to_move, advice_to_take_settings
from nbsafe.guard.workers import options
from nbsafe.tasks.settings import GROUPS, is_same
from nbsafe.tasks.settings.comparing import KernelSettings


def check(call: CheckedCall) -> Iterator[Problem]:
    at_fork = call.pool.at_fork()
    if call.settings_follow or (call.is_forked and at_fork is None):
        return
    libraries = {name.partition(".")[0]: path for name, path in reversed(call.found.modules.items())}
    ours, theirs = options.changed_options(libraries), at_fork.options if at_fork else {}
    for group in [*ours, *(theirs.keys() - ours.keys())]:
        library = GROUPS[group].module
        if library not in libraries or is_same(ours.get(group), theirs.get(group)):
            continue
        # Without such a line it was an import that set it, and workers will import that too.
        lines = [(word, place) for word, place in options.lines_that_set(call.sources, group) if call.has_run(place)]
        if not lines or _workers_set_it(call, library, lines[-1][0]):
            continue
        word, place = lines[-1]
        keys = quoted(map(str, ours.get(group) or theirs[group]))
        message = f"workers will not have the kernel's {keys} in {group}"
        if call.is_forked:
            note, advice = f"it was set in {place}, after these workers had started", advice_for_new_pool(call)
        else:
            note = f"it was set in {place}, but each worker starts with the defaults of `{library}`"
            advice = advice_to_move(call)
        path = [*call.namer.parts(libraries[library]), word]
        yield Problem("NB306", (group,), message, path, (note,), advice_to_take_settings(call) or advice, {word: place})


def _workers_set_it(call: CheckedCall, library: str, word: str) -> bool:
    """Whether a set-up cell, the initializer, the task or the library itself sets it in the workers."""
    if library == "sklearn" and "sklearn.utils.parallel" in call.found.modules:
        return True  # scikit-learn's own `Parallel` hands its configuration to each task
    return word in call.found.names or word in call.pool.initializer.mentions or word in call.setup_source


def environment_stays(call: CheckedCall) -> Iterator[Problem]:
    """On Dask, the environment follows only a portable task, and only to workers on this machine."""
    if call.route.pickler != "dask" or call.route.pool is None:
        return
    reads = {name: visit for visit in call.found.functions for name in environment_reads(visit.obj.__code__)}
    if not reads:
        return
    from nbsafe.libraries.dask import client, environment  # they need Dask

    is_local = client.is_on_this_machine(call.route.pool)
    if is_local and call.settings_follow:
        return
    for name in sorted(reads.keys() & KernelSettings.here().changed_variables()):
        have_it = name in call.setup_source or environment.workers_have(call.route.pool, name)
        if have_it or (have_it is None and is_local):
            continue
        note = "the environment holds passwords, so it goes only to a `LocalCluster` on the loopback address"
        advice = "pass the value to the task as an argument, or set the variable where the workers start"
        if is_local:
            note, advice = "it was changed after these workers had started", advice_to_take_settings(call) or advice
        message = f"workers will not have the kernel's value of the environment variable `{name}`"
        path = [*call.namer.parts(reads[name].path), f'os.environ["{name}"]']
        yield Problem("NB306", (name,), message, path, (note,), advice)
