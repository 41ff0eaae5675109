"""NB303: a module's attribute was changed in the kernel alone.

## What it does
Finds assignments to an imported module or class, and changes to the environment, that the task reads.

    import settings
    settings.RATE = 2             # a spawned worker imports `settings`, and has the rate in its file
    pool.map(settings.cost, data)

## Why is this bad?
Each worker imports modules for itself, and computes with the value that the notebook replaced.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from nbsafe.definitions.source.effects import changes, environment_reads
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import MISSING, is_user_module
from nbsafe.guard.rules.advice import advice_for_new_pool, advice_to_move, advice_to_take_settings
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers import files
from nbsafe.guard.workers.assignments import PASSED_ON, ModuleAttribute, ModuleChange, changes_in
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks.settings import Environment

_ACCUMULATES = re.compile(r"[-+*/%]=|\.(?:append|appendleft|extend|insert)\(")


def check(call: CheckedCall) -> Iterator[Problem]:
    """Reports each attribute that a cell has changed, that the task reads, and that workers will have otherwise.

    It judges the latest change to each attribute, so that one which has been put back is not reported.
    """
    if not call.found.functions or PASSED_ON.issuperset(call.found.modules):
        return
    relevant = [change for change in changes_in(call.sources, call.found.modules) if _path_to(call, change.target)]
    latest = {change.target: change for change in relevant if call.has_run(change.place)}
    for target, change in latest.items():
        path = _path_to(call, target)
        if path is None or not _workers_differ(call, change) or _workers_make_it_too(call, change, relevant):
            continue
        if inspection.goes_with(target.value(), [visit.obj for visit in call.found.functions]):
            continue
        if call.is_forked:
            notes = [f"it was changed in {change.place}, after these workers had started"]
            advice = advice_for_new_pool(call)
        else:
            notes = [f"it was changed in {change.place}, but each worker imports `{target.module}` for itself"]
            notes += _cautions(change)
            advice = advice_to_move(call)
        name = f"{target.module}.{target.attribute}"
        parts = [part for part in call.path_to_module(path, target.module)[:-1] if part != target.attribute]
        message = f"workers will not see the change to `{name}`"
        yield Problem("NB303", (name,), message, [*parts, name], tuple(notes), advice, {name: change.place})


def _cautions(change: ModuleChange) -> list[str]:
    """Notes about a line that does more than assign, before the user moves it to a set-up cell."""
    effect = change.cause.effect
    if effect.changed is None:
        name = ".".join(effect.names)
        return [f"every worker would run all of `{name}`; if that also writes or deletes, assign the value instead"]
    if _ACCUMULATES.search(change.place.cell.lines[change.place.line - 1]):
        return ["running that line again would repeat the change in the kernel, so assign the whole value instead"]
    return []


def _path_to(call: CheckedCall, target: ModuleAttribute) -> ObjectPath | None:
    """How the task comes to read this attribute, or None if it does not."""
    if target in call.found.module_reads:
        return call.found.module_reads[target]
    owner, _, member = target.attribute.rpartition(".")
    if member not in call.found.names:
        return None
    # A notebook function that reads `RATE`, after `from settings import RATE`, is sent with the kernel's value.
    if not owner and any(read.name == member for read in call.found.reads):
        return None
    reached = (path for name, path in call.found.modules.items() if f"{target.module}.".startswith(f"{name}."))
    return next(reached, None)


def _workers_differ(call: CheckedCall, change: ModuleChange) -> bool:
    """Whether workers have another value: compares the kernel's with what they inherited, or what the file says.

    If the file gives no plain literal for it, they are taken to differ when the change is certain to have run.
    """
    target = change.target
    if (value := target.value()) is MISSING:
        return False
    if call.is_forked:
        workers = call.pool.oldest()
        if not workers or not workers.at_fork:
            return False
        version = workers.modules.get(target.module)
        inherited = workers.at_fork.module_attributes.get(target, version and version.data.get(target.attribute))
        return inherited != fingerprint(value)
    module = sys.modules.get(target.module)
    file = files.file_of(module) if is_user_module(module) else None
    if file is None or target.attribute not in file.literals:
        return change.cause.is_certain
    return fingerprint(file.literals[target.attribute]) != fingerprint(value)


def _workers_make_it_too(call: CheckedCall, change: ModuleChange, others: list[ModuleChange]) -> bool:
    """Whether a set-up cell, the initializer or the task itself makes the same change in each worker."""
    target, effect = change.target, change.cause.effect
    member = target.attribute.rpartition(".")[2]
    words = {member, (effect.changed or effect.names)[-1]}
    if words & (call.pool.initializer.mentions | set(re.findall(r"\w+", call.setup_source))):
        return True
    # The task makes it if it runs a function of that module that writes the global, or a function of the notebook
    # whose lines include such a change.
    in_functions = [other.place for other in others if other.target == target and other.cause.in_function]
    for visit in call.found.functions:
        code = visit.obj.__code__
        if visit.obj.__globals__.get("__name__") == target.module and member in changes(code).changed:
            return True
        if first := call.sources.place_of_code(code):
            length = max(line for _, _, line in code.co_lines() if line) - code.co_firstlineno
            if any(cell is first.cell and first.line <= line <= first.line + length for cell, line in in_functions):
                return True
    return False


def environment_changed(call: CheckedCall) -> Iterator[Problem]:
    """Finds the environment variables that the task reads, and that have changed since its workers started.

    Running workers keep the environment that they started with, but for what a portable task brings.
    """
    workers = call.pool.oldest()
    if workers is None or call.route.start_method == "cluster":
        return
    for visit in call.found.functions:
        for name in environment_reads(visit.obj.__code__):
            can_follow = not Environment.limits_threads(name)
            if (can_follow and call.settings_follow) or os.environ.get(name) == workers.environment.get(name):
                continue
            if name not in call.pool.initializer.mentions and name not in call.setup_source:
                message = f"workers will not see the change to the environment variable `{name}`"
                path = [*call.namer.parts(visit.path), f'os.environ["{name}"]']
                advice = (advice_to_take_settings(call) if can_follow else None) or advice_for_new_pool(call)
                yield Problem(
                    "NB303", (name,), message, path, ("it was changed after these workers had started",), advice
                )
