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

from nbsafe.definitions.parts import ATOMS
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import MISSING, is_user_module
from nbsafe.guard.rules.advice import advice_for_new_pool
from nbsafe.guard.workers import files
from nbsafe.guard.workers.assignments import module_changes
from nbsafe.guard.workers.fingerprints import fingerprint, of_code
from nbsafe.guard.workers.pools import ModuleVersion


def check(call: CheckedCall) -> Iterator[Problem]:
    """Compares each of the user's modules that the task uses with the workers' version, and with its file.

    It also notes each module's version for the pool, since a worker imports it with the first task that uses it.
    """
    if call.pool.oldest() is None and call.route.start_method == "cluster":
        call.pool.add_worker()  # a cluster's workers were there before the first call
    for name in filter(is_user_module, call.found.modules):
        ours = call.pool.latest_modules[name] = ModuleVersion(name)
        theirs = next(iter([group.modules.setdefault(name, ours) for group in call.pool.groups]), ours)  # the oldest
        if ours.was_edited_since(theirs):
            message, advice = f"workers have an older version of the module `{name}`", advice_for_new_pool(call)
            note = "the kernel has its new code, but the workers that this call uses again still have the old"
        # The workers import the file as it is now, and it has been saved since nbsafe was loaded.
        elif theirs.file_time == ours.file_time > call.sources.began and _file_has_moved_on(call, name):
            message = f"workers will have a newer version of the module `{name}` than the kernel"
            note = "its file was edited after the kernel imported it, and workers import the file as it is now"
            advice = f"run `import importlib, {name}; importlib.reload({name})`, then any `from {name} import` again"
        else:
            continue
        yield Problem("NB302", message, call.found.modules[name].words(name), [note], advice)


def _file_has_moved_on(call: CheckedCall, module: str) -> bool:
    """Whether a function or constant that the task uses is no longer what the module's file says.

    A constant that a cell has assigned is NB303's.
    """
    contents, is_imported_anew = vars(sys.modules[module]), call.route.start_method in ("spawn", "forkserver")
    file = files.file_of(module) if is_imported_anew and type(contents.get("__loader__")) is SourceFileLoader else None
    if file is None:
        return False
    imported = [visit.obj.__code__ for visit in call.found.functions if visit.way == "imported"]
    assigned = file.reassigned | {target.attribute for target, _ in module_changes(call.sources, ())}
    constants = [
        name
        for name in call.found.names & file.literals.keys() - assigned
        if type(contents.get(name, MISSING)) in ATOMS
    ]
    has_other_code = any(
        code.co_filename == contents["__file__"] and of_code(code) not in file.functions for code in imported
    )
    return has_other_code or any(fingerprint(contents[name]) != fingerprint(file.literals[name]) for name in constants)
