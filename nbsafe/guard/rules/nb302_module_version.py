"""NB302: workers have another version of a module.

## What it does
Finds the user's modules that were reloaded after workers imported them, or edited and not reloaded.

## Why is this bad?
The kernel and the workers run different code, and nothing fails.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType

from nbsafe.definitions.source.cell import outside_functions
from nbsafe.definitions.source.statements import SCOPES
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import ATOMS, MISSING, attributes, is_user_module, notebook, own_name
from nbsafe.guard.rules.advice import advice_for_new_pool, cell_name, marking
from nbsafe.guard.workers import files
from nbsafe.guard.workers.assignments import changes_in
from nbsafe.guard.workers.fingerprints import fingerprint, of_code
from nbsafe.guard.workers.pools import ModuleVersion


def check(call: CheckedCall) -> Iterator[Problem]:
    """Also notes each module's version for the pool, since a worker imports it with the first task that uses it."""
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


def unsaved_edit(call: CheckedCall) -> Iterator[Problem]:
    """An editor runs a script's cells as they are on the screen, and spawned workers run the script as it was saved."""
    for path in call.found.from_main_file:
        name = (own_name(path.obj) or "").partition(".")[0]
        place, file = call.place_of(path.obj), files.main_file()
        ours = place and _last_definition(place.cell.tree, name)
        theirs = file and _last_definition(file.tree, name)
        if ours and theirs and ours != theirs:
            remedy, filename = marking(call, [(path.obj, path)]), os.path.basename(notebook()["__file__"])
            message = f"workers will have another version of `{name}` than the kernel"
            note = f"they take it from the saved `{filename}`, which differs from {cell_name(place, 'the cell')}"
            advice = f"save the file and start new workers, or {remedy.help}"
            yield Problem("NB302", (name,), message, call.namer.parts(path), (note,), advice, remedy.places, remedy)


def _last_definition(tree: ast.Module, name: str) -> str | None:
    """The last `def` or `class` statement for this name, in a form that ignores comments and layout."""
    found = [node for node in outside_functions(tree) if isinstance(node, SCOPES) and node.name == name]
    return ast.dump(found[-1]) if found else None
