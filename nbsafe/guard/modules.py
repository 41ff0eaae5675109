"""Modules that workers cannot import (NB105), or have in another version than the kernel (NB302)."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType

from nbsafe.guard import module_files
from nbsafe.guard.fingerprints import fingerprint, of_code
from nbsafe.guard.marking import advice_for_new_pool
from nbsafe.guard.objects import ATOMS, MISSING, attributes, is_user_module
from nbsafe.guard.pools import ModuleVersion, path_of_new_worker
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.survey import Way
from nbsafe.guard.trail import Trail


def not_importable(case: Case) -> Iterator[Problem]:
    if case.route.start_method in ("fork", "cluster"):  # these workers have other ways to get a module
        return
    # A portable task takes the kernel's path along, and the workers keep it.
    taken_along = [os.path.abspath(entry) for entry in map(str, sys.path)] if case.survey.has_portable else []
    workers = case.pool.oldest()
    if workers:
        workers.path.update(dict.fromkeys(taken_along))
    for name, visit in case.survey.imports.items():
        module = sys.modules.get(name)
        is_made_up = not attributes(module).get("__spec__") and "." not in name and case.namer.variable(module)
        if not (is_user_module(module) or is_made_up):
            continue
        new_path = [*path_of_new_worker(), *taken_along]
        if _is_found(name, list(workers.path) if workers else new_path):
            continue
        if _is_found(name, new_path):
            note = "its folder was added to `sys.path` after these workers had started"
            advice = restart_advice(case)
        elif is_user_module(module):
            note = "it was loaded from a folder that workers do not search"
            advice = (
                f"add the folder that holds `{name.partition('.')[0]}` with `sys.path.append(...)`, "
                "giving its full path, before any workers start"
            )
        else:
            note = "it was made in memory, and has no file"
            advice = "write its code to a `.py` file beside the notebook, or in a `%%portable` cell"
        message, path = f"workers cannot import the module `{name}`", path_to(case, visit.trail, name)
        yield Problem("NB105", (name,), message, path, (note,), advice, when_loading=visit.way is not Way.CARRIED)


def _is_found(module: str, path: list[str]) -> bool:
    package = module.partition(".")[0]
    finders = [finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, path if finder is PathFinder else None) for finder in finders)


def other_version(case: Case) -> Iterator[Problem]:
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
            yield Problem("NB302", (name,), message, path_to(case, trail, name), (note,), restart_advice(case))
        elif theirs.file_time == version.file_time > case.log.began and _file_has_moved_on(case, module):
            note = "its file was edited after the kernel imported it, and workers import the file as it is now"
            message = f"workers will have a newer version of the module `{name}` than the kernel"
            advice = f"run `import importlib, {name}; importlib.reload({name})`, then any `from {name} import` again"
            yield Problem("NB302", (name,), message, path_to(case, trail, name), (note,), advice)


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
        if visit.way is Way.IMPORTED and code.co_filename == contents["__file__"] and of_code(code) not in file.code:
            return True
    for name in case.survey.names & file.literals.keys() - file.reassigned:
        value = contents.get(name, MISSING)
        differs = type(value) in ATOMS and fingerprint(value) != fingerprint(file.literals[name])
        if differs and not any(name in cell.raw and name in cell.stored_attributes for cell in list(case.log.cells)):
            return True
    return False


def path_to(case: Case, trail: Trail, module: str) -> list[str]:
    path = case.namer.parts(trail)
    return path if path[-1] == module else [*path, module]


def restart_advice(case: Case) -> str:
    if case.route.start_method == "cluster":
        return "restart the workers with `client.restart()`"
    if case.route.call.startswith(("joblib", "loky")) and case.route.start_method == "spawn":
        return "stop the old workers with `from joblib.externals import loky; loky.get_reusable_executor().shutdown()`"
    return advice_for_new_pool(case)
