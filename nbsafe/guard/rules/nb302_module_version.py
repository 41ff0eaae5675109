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

from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    ATOMS,
    MISSING,
    attributes,
    is_user_module,
    notebook,
    own_name,
)
from nbsafe.guard.rules.advice import marking, restart_advice
from nbsafe.guard.rules.problem import Problem, cell_name
from nbsafe.guard.workers import main_file, module_files
from nbsafe.guard.workers.fingerprints import fingerprint, of_code
from nbsafe.guard.workers.pools import ModuleVersion


def check(case: Case) -> Iterator[Problem]:
    workers = case.pool.oldest()
    if workers is None and case.route.start_method == "cluster":  # its workers were there before the first call
        case.pool.add_worker(None, None)
        workers = case.pool.oldest()
    for name, trail in case.survey.modules.items():
        if not is_user_module(module := sys.modules.get(name)):
            continue
        version = case.pool.latest_modules[name] = ModuleVersion(module)
        for group in case.pool.groups:
            group.modules.setdefault(name, version)
        theirs = workers.modules[name] if workers else version
        if version.was_edited_since(theirs):
            note = "the kernel has its new code, but the workers that this call uses again still have the old"
            message = f"workers have an older version of the module `{name}`"
            yield Problem("NB302", (name,), message, case.path_to_module(trail, name), (note,), restart_advice(case))
        elif theirs.file_time == version.file_time > case.sources.began and _file_has_moved_on(case, module):
            note = "its file was edited after the kernel imported it, and workers import the file as it is now"
            message = f"workers will have a newer version of the module `{name}` than the kernel"
            advice = f"run `import importlib, {name}; importlib.reload({name})`, then any `from {name} import` again"
            yield Problem("NB302", (name,), message, case.path_to_module(trail, name), (note,), advice)


def _file_has_moved_on(case: Case, module: ModuleType) -> bool:
    """Whether a function or constant that the task uses is no longer what the module's file says."""
    contents = attributes(module)
    if case.route.start_method in ("fork", "cluster") or type(contents.get("__loader__")) is not SourceFileLoader:
        return False
    file = module_files.read(module)
    if file is None:
        return False
    for function, visit in case.survey.functions:
        code = function.__code__
        if visit.means == "imported" and code.co_filename == contents["__file__"] and of_code(code) not in file.code:
            return True
    for name in case.survey.names & file.literals.keys() - file.reassigned:
        value = contents.get(name, MISSING)
        differs = type(value) in ATOMS and fingerprint(value) != fingerprint(file.literals[name])
        if differs and not any(
            name in cell.raw and name in cell.stored_attributes for cell in list(case.sources.cells)
        ):
            return True
    return False


def unsaved_edit(case: Case) -> Iterator[Problem]:
    """An editor runs a script's cells as they are on the screen, and workers run the script as it was saved."""
    for trail in case.survey.from_main_file:
        name, place = (own_name(trail.obj) or "").partition(".")[0], case.place_of(trail.obj)
        ours, theirs = place and main_file.last_definition(place.cell.tree, name), main_file.definition_of(name)
        if ours and theirs and ast.dump(ours) != ast.dump(theirs):
            remedy, file = marking(case, [(trail.obj, trail)]), os.path.basename(notebook()["__file__"])
            message = f"workers will have another version of `{name}` than the kernel"
            note = f"they take it from the saved `{file}`, which differs from {cell_name(place, 'the cell')}"
            advice = f"save the file and start new workers, or {remedy.help}"
            yield Problem("NB302", (name,), message, case.namer.parts(trail), (note,), advice, remedy.places, remedy)
