"""NB306: a library option was set in the kernel alone.

## What it does
Finds a known option, of a library that the task uses, that a cell has moved from its default, and that does
not follow the task; and an environment variable that the task reads, and that Dask's workers have at another value.

## Why is this bad?
Each worker starts with the defaults, and gives another type or precision than the kernel.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import ENVIRONMENT, environment_reads
from nbsafe.guard.case import Case
from nbsafe.guard.rules.advice import advice_for_new_pool, advice_for_setup, advice_to_take_settings
from nbsafe.guard.rules.problem import Problem, line_name
from nbsafe.guard.sources import Place
from nbsafe.guard.workers import options
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks.kernel.host import Host
from nbsafe.tasks.settings import GROUPS, Environment


def check(case: Case) -> Iterator[Problem]:
    libraries = {name.partition(".")[0]: trail for name, trail in reversed(case.survey.modules.items())}
    for setter in options.SETTERS:
        can_follow = any(group.module == setter.library for group in GROUPS.values())
        if can_follow and case.settings_follow:
            continue
        if setter.library not in libraries or not _workers_differ(case, setter):
            continue
        uses = [use for cell in list(case.sources.cells) for use in _uses(cell, setter.pattern) if case.has_run(use[1])]
        if not uses or _workers_set(case, setter, uses[-1][0]):
            continue
        name, place = uses[-1]
        forked = case.route.start_method == "fork"
        why = (
            "after these workers had started"
            if forked
            else f"but each worker starts with the defaults of `{setter.library}`"
        )
        advice = advice_to_take_settings(case) if can_follow else None
        yield Problem(
            "NB306",
            (setter.library,),
            f"workers will not have the `{setter.library}` option that `{name}` set",
            [*case.namer.parts(libraries[setter.library]), name],
            (f"it was set in {line_name(place)}, {why}",),
            advice or (advice_for_new_pool(case) if forked else advice_for_setup(case)),
            {name: place},
        )


def environment_stays(case: Case) -> Iterator[Problem]:
    if case.route.pickler != "dask" or case.route.pool is None or not case.survey.names & ENVIRONMENT:
        return
    from nbsafe.libraries.dask import client, environment

    is_local = client.is_on_this_machine(case.route.pool)
    part = Host.here().reader.read().get(Environment.name)
    if part is None or (is_local and case.settings_follow):
        return
    setups = "\n".join(inspection.setup_sources()) if case.survey.has_portable else ""
    reads = {name: visit for each, visit in case.survey.functions for name in environment_reads(each.__code__)}
    for name, visit in reads.items():
        if part.values.get(name) == part.defaults.get(name) or name in setups:
            continue
        have_it = environment.workers_have(case.route.pool, name)
        if have_it or (have_it is None and is_local):
            continue
        why = "the environment holds passwords, so it goes only to a `LocalCluster` on the loopback address"
        yield Problem(
            "NB306",
            (name,),
            f"workers will not have the kernel's value of the environment variable `{name}`",
            [*case.namer.parts(visit.trail), f'os.environ["{name}"]'],
            ("it was changed after these workers had started" if is_local else why,),
            (advice_to_take_settings(case) if is_local else None)
            or "pass the value to the task as an argument, or set the variable where the workers start",
        )


@functools.lru_cache(maxsize=10_000)
def _uses(cell: Cell, pattern: str) -> list[tuple[str, Place]]:
    if not re.search(pattern, cell.raw):
        return []
    matches = ((re.search(pattern, line.partition("#")[0]), number) for number, line in enumerate(cell.lines, 1))
    return [(next(filter(None, match.groups())), Place(cell, number)) for match, number in matches if match]


def _workers_differ(case: Case, setter: options.Setter) -> bool:
    if case.route.start_method != "fork":
        return bool(options.changed(setter))
    workers = case.pool.oldest()
    inherited = workers and workers.inherited and workers.inherited["options", setter.library]
    return bool(inherited) and inherited != fingerprint(options.changed(setter))


def _workers_set(case: Case, setter: options.Setter, name: str) -> bool:
    """Whether a set-up cell, the initializer, the task or the library itself sets it in the workers."""
    mentioned = case.survey.names | case.pool.initializer_mentions
    if re.findall(r"\w+", name)[-1] in mentioned:
        return True
    if setter.library == "sklearn" and "sklearn.utils.parallel" in case.survey.modules:
        return True  # scikit-learn's own `Parallel` hands its configuration to each task
    setups = inspection.setup_sources() if case.survey.has_portable else []
    return any(re.search(setter.pattern, source) for source in setups)
