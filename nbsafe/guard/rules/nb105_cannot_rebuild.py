"""NB105: a worker cannot rebuild an object.

## What it does
Finds a module of the task's that workers cannot import. It also explains any other task that a real worker has failed
to load.

## Why is this bad?
The error happens in the worker before the task starts, so the library loses the task or the whole pool.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FunctionType

from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import class_attribute, is_user_module, is_users_own
from nbsafe.guard.rules.advice import advice_for_new_pool
from nbsafe.guard.walk.findings import PICKLED
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers.pools import path_of_new_worker

_CYTHON_CELL = "_cython_magic_"  # how the name of a `%%cython` cell's module begins
# The methods that run while an object is loaded, each with what usually mends it.
_HINTS = {
    "__setstate__": "make it work in a new process, or send plain data instead",
    "__reduce__": "make what it returns work in a new process",
    "__getattr__": 'begin it with `if name.startswith("__"): raise AttributeError(name)`',
    "__new__": "give the class a `__getnewargs__` method that returns a tuple of its arguments",
    "__init__": "give the class a `__reduce__` method that returns `type(self)` and a tuple of its arguments",
    "__hash__": "hold those objects in a list instead of a set or dict",
}


def not_importable(call: CheckedCall) -> Iterator[Problem]:
    """Finds the user's modules that the task needs, and that are not on the `sys.path` that the workers have.

    Either the folder was added after the workers had started, and new ones would find it; or it is not on the path at
    all, as for the module of a `%%cython` cell.
    """
    if call.route.start_method in ("fork", "cluster"):  # these workers have other ways to get a module
        return
    # A portable task takes the kernel's path along, and the workers keep it.
    taken_along = [os.path.abspath(entry) for entry in map(str, sys.path)] if call.found.has_portable else []
    workers = call.pool.oldest()
    if workers:
        workers.path.update(dict.fromkeys(taken_along))
    for name, visit in call.found.imports.items():
        if not (is_user_module(sys.modules.get(name)) or name.startswith(_CYTHON_CELL)):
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
        else:
            note = "it was loaded from a folder that workers do not search"
            advice = f"add the folder that holds `{name.partition('.')[0]}` with `sys.path.append(...)`, "
            advice += "giving its full path, before any workers start"
        message, path = f"workers cannot import the module `{name}`", call.path_to_module(visit.path, name)
        # A global of portable code becomes a placeholder, and fails only the task that uses it.
        yield Problem("NB105", (name,), message, path, (note,), advice, when_loading=visit.way != "snapshot")


def _is_found(module: str, path: list[str]) -> bool:
    """Whether a process with this `sys.path` would find the module's top-level package. It does not import that."""
    package = module.partition(".")[0]
    finders = [finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, path if finder is PathFinder else None) for finder in finders)


def explain(call: CheckedCall, raised: str) -> Problem:
    """For a task that a real worker could not load, though it has all the names and modules that it needs.

    The likeliest cause is a class of the user's that takes part in its own loading, so the first such is named.
    """
    path = call.namer.parts(ObjectPath(call.objects["task"], "root", "task")) if "task" in call.objects else ["task"]
    notes = [f"loading it raised `{raised}`, before the task began"]
    advice = "see the worker's traceback below; `%portable check NAME` tries the task or one argument by itself"
    own = [visit for visit in call.found.instances if visit.way in PICKLED and is_users_own(visit.obj)]
    if suspects := [(visit, method) for visit in own for method in _HINTS if _takes_part(visit.obj, method)]:
        names = [f"{type(visit.obj).__name__}.{method}" for visit, method in suspects]
        notes.append(f"a worker rebuilds objects with your own code in {quoted(names)}")
        first, method = suspects[0]
        path = call.namer.parts(first.path)
        advice = f"if the traceback is about `{names[0]}`, {_HINTS[method]}"
    return Problem("NB105", (("unforeseen", raised),), "a worker could not load this task", path, tuple(notes), advice)


def _takes_part(obj: object, method: str) -> bool:
    """Whether the object's class has this method in Python, and pickle calls it. Most objects skip `__init__`."""
    if method == "__init__" and not issubclass(type(obj), BaseException | dict | set):
        return False
    return type(class_attribute(type(obj), method)) in (FunctionType, staticmethod)
