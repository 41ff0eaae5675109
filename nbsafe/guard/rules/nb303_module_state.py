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

import ast
import os
import re
from collections.abc import Iterator

from nbsafe.definitions.source.effects import changes, environment_reads
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import MISSING, is_user_module
from nbsafe.guard.rules.advice import advice_for_new_pool, advice_to_mark_task, advice_to_move
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import Visit
from nbsafe.guard.workers import files
from nbsafe.guard.workers.assignments import PASSED_ON, CellEffect, ModuleAttribute, module_changes
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks.settings import Environment

_CAUTION = "the line would run again, in the kernel and in every worker; if that is not safe, assign the value instead"


def check(call: CheckedCall) -> Iterator[Problem]:
    """Reports each attribute that a cell has changed, that the task reads, and that workers will have otherwise.

    It judges the latest change to each attribute, so that one which has been put back is not reported.
    """
    if not call.found.functions or PASSED_ON.issuperset(call.found.modules):
        return
    found = module_changes(call.sources, call.found.modules)
    for target, cause in {target: cause for target, cause in found if call.has_run(cause.place)}.items():
        visit = _read_of(call, target)
        if visit is None or not _workers_differ(call, target, cause):
            continue
        if _workers_make_it_too(call, target, cause, {each.place for other, each in found if other == target}):
            continue
        notes, advice = [f"it was changed in {cause.place}, after these workers had started"], advice_for_new_pool(call)
        if not call.is_forked:
            notes = [f"it was changed in {cause.place}, but each worker imports `{target.module}` for itself"]
            is_plain = cause.effect.kind != "call" and isinstance(cause.statement, ast.Assign)
            notes, advice = notes if is_plain else [*notes, _CAUTION], advice_to_move(call)
        name = ".".join(target)
        path = [part for part in visit.words() if part not in target]
        yield Problem(
            "NB303", f"workers will not see the change to `{name}`", [*path, name], notes, advice, {name: cause.place}
        )


def _read_of(call: CheckedCall, target: ModuleAttribute) -> Visit | None:
    """How the task comes to read this attribute, or None if it does not."""
    if target in call.found.module_reads:
        return call.found.module_reads[target]
    # A notebook function that reads `RATE`, after `from settings import RATE`, is sent with the kernel's value.
    is_sent = any(read.key == target.attribute for read in call.found.reads)
    if is_sent or target.attribute.rpartition(".")[2] not in call.found.names:
        return None
    return next(
        (visit for name, visit in call.found.modules.items() if f"{target.module}.".startswith(f"{name}.")), None
    )


def _workers_differ(call: CheckedCall, target: ModuleAttribute, cause: CellEffect) -> bool:
    """Whether workers have another value: compares the kernel's with what they inherited, or what the file says.

    If the file gives no plain literal for it, they are taken to differ when the change is certain to have run. That is
    when it is not under an `if`, in a loop or in a function.
    """
    value, workers = target.value(), call.pool.oldest()
    if value is MISSING or inspection.goes_with(value, [visit.obj for visit in call.found.functions]):
        return False
    if call.is_forked:
        if not (workers and workers.at_fork):
            return False
        version = workers.modules.get(target.module)
        inherited = workers.at_fork.module_attributes.get(target, version and version.data.get(target.attribute))
        return inherited != fingerprint(value)
    file = files.file_of(target.module) if is_user_module(target.module) else None
    if file is None or target.attribute not in file.literals:
        return not hasattr(cause.statement, "body") or isinstance(cause.statement, ast.With)
    return fingerprint(file.literals[target.attribute]) != fingerprint(value)


def _workers_make_it_too(call: CheckedCall, target: ModuleAttribute, cause: CellEffect, places: set[CellLine]) -> bool:
    """Whether a set-up cell, the initializer or the task itself makes the same change in each worker.

    The task does if it runs one of the `places` that make it, or a function of that module that writes the global.
    """
    member = target.attribute.rpartition(".")[2]
    words = {member, (cause.effect.changed or cause.effect.names)[-1]}
    in_setup = call.pool.initializer.mentions.union(re.findall(r"\w+", call.setup_source))
    numbers = {(code.co_filename, line) for code in call.found.codes for _, _, line in code.co_lines() if line}
    if words & in_setup or any(call.sources.line_of(*each) in places for each in numbers):
        return True
    in_module = [visit.obj for visit in call.found.functions if visit.obj.__globals__.get("__name__") == target.module]
    return any(member in changes(function.__code__).changed for function in in_module)


def environment_changed(call: CheckedCall) -> Iterator[Problem]:
    """Finds the environment variables that the task reads, and that have changed since its workers started.

    Running workers keep the environment that they started with, but for what a portable task brings.
    """
    workers = call.pool.oldest()
    if workers is None or call.route.start_method == "cluster":
        return
    for visit in call.found.functions:
        for name in environment_reads(visit.obj.__code__):
            can_follow = call.can_take_settings and not Environment.limits_threads(name)
            is_set = name in call.pool.initializer.mentions or name in call.setup_source
            if os.environ.get(name) != workers.environment.get(name) and not (
                is_set or (can_follow and call.settings_follow)
            ):
                message = f"workers will not see the change to the environment variable `{name}`"
                advice = (
                    f"a portable task takes it along: {advice_to_mark_task(call)}"
                    if can_follow
                    else advice_for_new_pool(call)
                )
                note = "it was changed after these workers had started"
                yield Problem("NB303", message, visit.words(f'os.environ["{name}"]'), [note], advice)
