"""NB303: a module's attribute was changed in the kernel alone.

## What it does
Finds assignments to an imported module or class, and changes to the environment, that the task reads.

## Why is this bad?
Each worker imports modules for itself, and computes with the value that the notebook replaced.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from nbsafe.definitions.source.effects import ENVIRONMENT, changes, environment_reads
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    MISSING,
    is_user_module,
)
from nbsafe.guard.rules.advice import advice_for_new_pool, advice_for_setup, advice_to_take_settings, restart_advice
from nbsafe.guard.rules.problem import Problem, line_name
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers import module_files
from nbsafe.guard.workers.assignments import PASSED_ON, Change, Target, changes_in
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks.settings import Environment

_ACCUMULATES = re.compile(r"[-+*/%]=|\.(?:append|appendleft|extend|insert)\(")


def check(case: Case) -> Iterator[Problem]:
    if not case.survey.functions or PASSED_ON.issuperset(case.survey.modules):
        return
    relevant = [change for change in changes_in(case.sources, case.survey.modules) if _trail_to(case, change.target)]
    latest = {change.target: change for change in relevant if case.has_run(change.place)}
    for target, change in latest.items():
        trail = _trail_to(case, target)
        differs = trail and _workers_differ(case, change) and not _workers_assign(case, change, relevant)
        if trail and differs and not inspection.goes_with(target.value(), [each for each, _ in case.survey.functions]):
            name = f"{target.module}.{target.attribute}"
            forked = case.route.start_method == "fork"
            why = (
                "after these workers had started" if forked else f"but each worker imports `{target.module}` for itself"
            )
            path = case.path_to_module(trail, target.module)
            yield Problem(
                "NB303",
                (name,),
                f"workers will not see the change to `{name}`",
                [*(part for part in path[:-1] if part != target.attribute), name],
                (f"it was changed in {line_name(change.place)}, {why}", *([] if forked else _cautions(change))),
                advice_for_new_pool(case) if forked else advice_for_setup(case),
                {name: change.place},
            )


def _cautions(change: Change) -> list[str]:
    """About a line that does more than assign, before the user moves it to a set-up cell."""
    if change.assignment.how == "call":
        name = ".".join(change.assignment.names)
        return [f"every worker would run all of `{name}`; if that also writes or deletes, assign the value instead"]
    if _ACCUMULATES.search(change.place.cell.lines[change.place.line - 1]):
        return ["running that line again would repeat the change in the kernel, so assign the whole value instead"]
    return []


def _trail_to(case: Case, target: Target) -> Trail | None:
    if target in case.survey.module_reads:
        return case.survey.module_reads[target]
    owner, _, member = target.attribute.rpartition(".")
    if member not in case.survey.names:
        return None
    # A notebook function that reads `RATE`, after `from settings import RATE`, is sent with the kernel's value.
    if not owner and any(read.name == member for read in case.survey.reads):
        return None
    reached = (trail for name, trail in case.survey.modules.items() if f"{target.module}.".startswith(f"{name}."))
    return next(reached, None)


def _workers_differ(case: Case, change: Change) -> bool:
    target = change.target
    if (value := target.value()) is MISSING:
        return False
    if case.route.start_method == "fork":
        workers = case.pool.oldest()
        if not workers or workers.inherited is None:
            return False
        version = workers.modules.get(target.module)
        inherited = workers.inherited.get(target, version and version.data.get(target.attribute))
        return inherited != fingerprint(value)
    module = sys.modules.get(target.module)
    file = module_files.read(module) if is_user_module(module) else None
    if file is None or target.attribute not in file.literals:
        return change.assignment.is_certain
    return fingerprint(file.literals[target.attribute]) != fingerprint(value)


def _workers_assign(case: Case, change: Change, others: list[Change]) -> bool:
    """Whether a set-up cell, the initializer or the task itself makes the change too."""
    target, member = change.target, change.target.attribute.rpartition(".")[2]
    words = {member, change.assignment.names[-1]}
    if words & case.pool.initializer_mentions:
        return True
    in_functions = [other.place for other in others if other.target == target and other.assignment.in_function]
    for function, _ in case.survey.functions:
        code = function.__code__
        if function.__globals__.get("__name__") == target.module and member in changes(code).changed:
            return True
        if place := case.sources.place_of_code(code):
            last = place.line + max(line for _, _, line in code.co_lines() if line) - code.co_firstlineno
            if any(cell is place.cell and place.line <= line <= last for cell, line in in_functions):
                return True
    setups = inspection.setup_sources() if case.survey.has_portable else []
    return any(words & set(re.findall(r"\w+", source)) for source in setups)


def environment_changed(case: Case) -> Iterator[Problem]:
    workers = case.pool.oldest()
    if workers is None or case.route.start_method == "cluster" or not case.survey.names & ENVIRONMENT:
        return
    setups = "\n".join(inspection.setup_sources()) if case.survey.has_portable else ""
    for function, visit in case.survey.functions:
        for name in environment_reads(function.__code__):
            can_follow = not Environment.limits_threads(name)
            if can_follow and case.settings_follow:
                continue
            is_stale = os.environ.get(name) != workers.environment.get(name)
            if is_stale and name not in case.pool.initializer_mentions and name not in setups:
                yield Problem(
                    "NB303",
                    (name,),
                    f"workers will not see the change to the environment variable `{name}`",
                    [*case.namer.parts(visit.trail), f'os.environ["{name}"]'],
                    ("it was changed after these workers had started",),
                    (advice_to_take_settings(case) if can_follow else None) or restart_advice(case),
                )
