"""NB302: workers have another version of a module.

## What it does
Finds the user's modules that were reloaded after workers imported them, or edited and not reloaded.

## Why is this bad?
The kernel and the workers run different code, and nothing fails.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import ATOMS, MISSING, attributes, is_user_module
from nbsafe.guard.rules.advice import advice_for_new_pool
from nbsafe.guard.workers import files
from nbsafe.guard.workers.assignments import changes_in
from nbsafe.guard.workers.fingerprints import fingerprint, of_code
from nbsafe.guard.workers.pools import ModuleVersion


def check(call: CheckedCall) -> Iterator[Problem]:
    """Compares each of the user's modules that the task uses with the workers' version, and with its file.

    It also notes each module's version for the pool, since a worker imports it with the first task that uses it.
    """
    if call.pool.oldest() is None and call.route.start_method == "cluster":
        call.pool.add_worker()  # a cluster's workers were there before the first call
    workers = call.pool.oldest()
    for name, path in call.found.modules.items():
        if not is_user_module(module := sys.modules.get(name)):
            continue
        ours = call.pool.latest_modules[name] = ModuleVersion(module)
        for group in call.pool.groups:
            group.modules.setdefault(name, ours)
        theirs = workers.modules[name] if workers else ours
        if ours.was_edited_since(theirs):
            message = f"workers have an older version of the module `{name}`"
            note = "the kernel has its new code, but the workers that this call uses again still have the old"
            advice = advice_for_new_pool(call)
        # The workers import the file as it is now, and it has been saved since nbsafe was loaded.
        elif theirs.file_time == ours.file_time > call.sources.began and _file_has_moved_on(call, module):
            message = f"workers will have a newer version of the module `{name}` than the kernel"
            note = "its file was edited after the kernel imported it, and workers import the file as it is now"
            advice = f"run `import importlib, {name}; importlib.reload({name})`, then any `from {name} import` again"
        else:
            continue
        yield Problem("NB302", (name,), message, call.path_to_module(path, name), (note,), advice)


def _file_has_moved_on(call: CheckedCall, module: ModuleType) -> bool:
    """Whether a function or constant that the task uses is no longer what the module's file says."""
    contents = attributes(module)
    if call.route.start_method in ("fork", "cluster") or type(contents.get("__loader__")) is not SourceFileLoader:
        return False
    if (file := files.file_of(module)) is None:
        return False
    imported = [visit.obj.__code__ for visit in call.found.functions if visit.way == "imported"]
    if any(code.co_filename == contents["__file__"] and of_code(code) not in file.functions for code in imported):
        return True
    constants = (call.found.names & file.literals.keys()) - file.reassigned
    differing = {
        name
        for name in constants
        if type(value := contents.get(name, MISSING)) in ATOMS
        and fingerprint(value) != fingerprint(file.literals[name])
    }
    # One that a cell has assigned is NB303's.
    return bool(differing and differing - {change.target.attribute for change in changes_in(call.sources, ())})
