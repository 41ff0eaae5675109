"""NB105: a worker cannot rebuild an object.

## What it does
Finds objects that pickle well but do not load: their module cannot be imported, or their class cannot start from an
empty instance.

## Why is this bad?
The error happens in the worker before the task starts, so the library loses the task or the whole pool.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from nbsafe.diagnostics.wording import quoted, with_article
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    attributes,
    is_a,
    is_user_module,
    is_users_own,
)
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.advice import restart_advice
from nbsafe.guard.rules.blame import blamed_for
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import Obstacle
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers.pools import path_of_new_worker

_CYTHON_CELL = "_cython_magic_"  # how the name of such a cell's module begins


def check(case: Case) -> Iterator[Problem]:
    for blame in blamed_for(case, "NB105"):
        yield _not_rebuilt(case, blame.obstacle)


def _not_rebuilt(case: Case, obstacle: Obstacle) -> Problem:
    trail, method = obstacle.visit.trail, obstacle.detail
    name = type(trail.obj).__name__
    if obstacle.cause == "hash":
        note = f"it is inside a set or dict of its own, so a worker calls `{name}.__hash__` before it is filled in"
        advice = "hold those objects in a list instead, or hold their names in place of the objects"
    elif obstacle.cause == "getattr":
        note = f"a worker starts from an empty `{name}`, and `{name}.__getattr__` fails on that"
        advice = 'begin `__getattr__` with `if name.startswith("__"): raise AttributeError(name)`'
    elif method == "__new__":
        note = f"`{name}.__new__` needs arguments that are not sent with the object"
        advice = f"give `{name}` a `__getnewargs__` method that returns a tuple of the arguments of `__new__`"
    elif not is_a(trail.obj, BaseException):
        note = f"`{name}.__init__` takes other arguments than those that are sent with the object"
        advice = "give each argument of `__init__` a default, and add `*args` after them"
    else:
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        advice = (
            f"give `{name}` a `__reduce__` method that returns `type(self)` and a tuple of the arguments of `__init__`"
        )
    if not is_users_own(trail.obj):
        advice = kinds.unknown_kind(trail.obj).advice
    message = f"workers cannot rebuild {with_article(f'`{name}`')} object"
    when_loading = obstacle.visit.means != "carried"  # there it becomes a stand-in, which fails only the task
    return Problem("NB105", (name,), message, case.namer.parts(trail), (note,), advice, when_loading=when_loading)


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
        is_from_cell = name.startswith(_CYTHON_CELL)
        if not (is_user_module(module) or is_made_up or is_from_cell):
            continue
        new_path = [*path_of_new_worker(), *taken_along]
        if _is_found(name, list(workers.path) if workers else new_path):
            continue
        if _is_found(name, new_path):
            note = "its folder was added to `sys.path` after these workers had started"
            advice = restart_advice(case)
        elif is_from_cell:
            note = "a `%%cython` cell compiled it into a folder that workers do not search"
            folder = 'IPython.paths.get_ipython_cache_dir() + "/cython"'
            advice = f"run `import sys, IPython.paths; sys.path.append({folder})`"
            advice += "" if case.survey.has_portable else f"; then {restart_advice(case)}"
        elif is_user_module(module):
            note = "it was loaded from a folder that workers do not search"
            advice = (
                f"add the folder that holds `{name.partition('.')[0]}` with `sys.path.append(...)`, "
                "giving its full path, before any workers start"
            )
        else:
            note = "it was made in memory, and has no file"
            advice = "write its code to a `.py` file beside the notebook, or in a `%%portable` cell"
        message, path = f"workers cannot import the module `{name}`", case.path_to_module(visit.trail, name)
        yield Problem("NB105", (name,), message, path, (note,), advice, when_loading=visit.means != "carried")


def _is_found(module: str, path: list[str]) -> bool:
    package = module.partition(".")[0]
    finders = [finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, path if finder is PathFinder else None) for finder in finders)


def unforeseen(case: Case, raised: str) -> Problem:
    """For a task that a real worker could not load, though the walk finds nothing wrong with it."""
    path = case.namer.parts(Trail(case.objects["task"], "root", "task")) if "task" in case.objects else ["task"]
    notes = [f"loading it raised `{raised}`, before the task began"]
    advice = "see the worker's traceback below; `%portable check NAME` tries the task or one argument by itself"
    if suspects := case.survey.own_loading:
        names = [f"{type(each.obj).__name__}.{method}" for each, method in suspects]
        path = case.namer.parts(suspects[0][0])
        notes.append(f"a worker rebuilds objects with your own code in {quoted(names)}")
    return Problem("NB105", (("unforeseen", raised),), "a worker could not load this task", path, tuple(notes), advice)
