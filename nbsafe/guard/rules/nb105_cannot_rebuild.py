"""NB105: a worker cannot rebuild an object.

## What it does
Finds objects that pickle well but do not load: their module cannot be imported, or their class cannot start from an
empty instance. It also explains any other task that a real worker failed to load.

## Why is this bad?
The error happens in the worker before the task starts, so the library loses the task or the whole pool.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from nbsafe.diagnostics.wording import quoted, with_article
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import attributes, is_a, is_user_module, is_users_own
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.advice import advice_for_new_pool
from nbsafe.guard.rules.culprits import culprits_of
from nbsafe.guard.walk import rebuilding
from nbsafe.guard.walk.findings import PICKLED, Obstacle, Visit
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers.pools import path_of_new_worker

_CYTHON_CELL = "_cython_magic_"  # how the name of a `%%cython` cell's module begins


def check(call: CheckedCall) -> Iterator[Problem]:
    for culprit in culprits_of(call, "NB105"):
        visit = culprit.obstacle.visit
        name = type(visit.obj).__name__
        note, advice = _why_not_rebuilt(culprit.obstacle, name)
        if not is_users_own(visit.obj):  # the user cannot edit its class
            advice = kinds.unknown_kind(visit.obj).advice
        message, path = f"workers cannot rebuild {with_article(f'`{name}`')} object", call.namer.parts(visit.path)
        yield Problem("NB105", (name,), message, path, (note,), advice, when_loading=_stops_loading(visit))


def _stops_loading(visit: Visit) -> bool:
    """False for a global of portable code, which becomes a placeholder and fails only the task that uses it."""
    return visit.way != "snapshot"


def _why_not_rebuilt(obstacle: Obstacle, name: str) -> tuple[str, str]:
    """The note and the help."""
    if obstacle.cause == "hash":
        note = f"it is inside a set or dict of its own, so a worker calls `{name}.__hash__` before it is filled in"
        return note, "hold those objects in a list instead, or hold their names in place of the objects"
    if obstacle.cause == "getattr":
        note = f"a worker starts from an empty `{name}`, and `{name}.__getattr__` fails on that"
        return note, 'begin `__getattr__` with `if name.startswith("__"): raise AttributeError(name)`'
    if obstacle.detail == "__new__":
        note = f"`{name}.__new__` needs arguments that are not sent with the object"
        return note, f"give `{name}` a `__getnewargs__` method that returns a tuple of the arguments of `__new__`"
    if is_a(obstacle.path.obj, BaseException):
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        returns = "`type(self)` and a tuple of the arguments of `__init__`"
        return note, f"give `{name}` a `__reduce__` method that returns {returns}"
    note = f"`{name}.__init__` takes other arguments than those that are sent with the object"
    return note, "give each argument of `__init__` a default, and add `*args` after them"


def not_importable(call: CheckedCall) -> Iterator[Problem]:
    """Looks for each of the user's modules on the `sys.path` that the workers have."""
    if call.route.start_method in ("fork", "cluster"):  # these workers have other ways to get a module
        return
    # A portable task takes the kernel's path along, and the workers keep it.
    taken_along = [os.path.abspath(entry) for entry in map(str, sys.path)] if call.found.has_portable else []
    workers = call.pool.oldest()
    if workers:
        workers.path.update(dict.fromkeys(taken_along))
    for name, visit in call.found.imports.items():
        module = sys.modules.get(name)
        is_made_up = not attributes(module).get("__spec__") and "." not in name and call.namer.variable(module)
        if not (is_user_module(module) or is_made_up or name.startswith(_CYTHON_CELL)):
            continue
        new_path = [*path_of_new_worker(), *taken_along]
        if _is_found(name, list(workers.path) if workers else new_path):
            continue
        if _is_found(name, new_path):
            note, advice = (
                "its folder was added to `sys.path` after these workers had started",
                advice_for_new_pool(call),
            )
        elif name.startswith(_CYTHON_CELL):
            note = "a `%%cython` cell compiled it into a folder that workers do not search"
            folder = 'IPython.paths.get_ipython_cache_dir() + "/cython"'
            advice = f"run `import sys, IPython.paths; sys.path.append({folder})`"
            advice += "" if call.found.has_portable else f"; then {advice_for_new_pool(call)}"
        elif is_user_module(module):
            note = "it was loaded from a folder that workers do not search"
            advice = f"add the folder that holds `{name.partition('.')[0]}` with `sys.path.append(...)`, "
            advice += "giving its full path, before any workers start"
        else:
            note = "it was made in memory, and has no file"
            advice = "write its code to a `.py` file beside the notebook, or in a `%%portable` cell"
        message, path = f"workers cannot import the module `{name}`", call.path_to_module(visit.path, name)
        yield Problem("NB105", (name,), message, path, (note,), advice, when_loading=_stops_loading(visit))


def _is_found(module: str, path: list[str]) -> bool:
    package = module.partition(".")[0]
    finders = [finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, path if finder is PathFinder else None) for finder in finders)


def unforeseen(call: CheckedCall, raised: str) -> Problem:
    """Explains a task that a real worker could not load, though the walk finds nothing wrong with it.

    The likeliest cause is a class of the user's that takes charge of its own loading, so those are named.
    """
    path = call.namer.parts(ObjectPath(call.objects["task"], "root", "task")) if "task" in call.objects else ["task"]
    notes = [f"loading it raised `{raised}`, before the task began"]
    own = [visit for visit in call.found.instances if visit.way in PICKLED and is_users_own(visit.obj)]
    if suspects := [(visit, loader) for visit in own if (loader := rebuilding.own_loader(type(visit.obj)))]:
        names = [f"{type(visit.obj).__name__}.{loader}" for visit, loader in suspects]
        path = call.namer.parts(suspects[0][0].path)
        notes.append(f"a worker rebuilds objects with your own code in {quoted(names)}")
    advice = "see the worker's traceback below; `%portable check NAME` tries the task or one argument by itself"
    return Problem("NB105", (("unforeseen", raised),), "a worker could not load this task", path, tuple(notes), advice)
