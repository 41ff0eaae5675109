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
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from types import FunctionType

from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import class_attribute, is_user_module, is_users_own
from nbsafe.guard.rules.advice import advice_for_new_pool
from nbsafe.guard.walk.paths import PICKLED, Visit
from nbsafe.guard.workers.pools import path_of_new_worker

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
    own = [name for name in call.found.imports if is_user_module(name) or name.startswith("_cython_magic_")]
    # A portable task takes the kernel's path along, and the workers keep it.
    taken_along = [os.path.abspath(entry) for entry in map(str, sys.path)] if call.found.has_portable else []
    if workers := call.pool.oldest():
        workers.path.update(taken_along)
    for name in own:
        package, new_path = name.partition(".")[0], [*path_of_new_worker(), *taken_along]
        if _is_found(package, workers.path if workers else new_path):
            continue
        note, advice = "its folder was added to `sys.path` after these workers had started", advice_for_new_pool(call)
        if not _is_found(package, new_path):
            top = vars(sys.modules[package])
            folder = os.path.dirname(os.path.abspath(next(iter(top.get("__path__") or [top["__file__"]]))))
            note, then = "it was loaded from a folder that workers do not search", f"; then {advice}"
            advice = f"run `import sys; sys.path.append({folder!r})`{'' if call.found.has_portable else then}"
        visit, message = call.found.imports[name], f"workers cannot import the module `{name}`"
        # A global of portable code becomes a placeholder, and fails only the task that uses it.
        yield Problem("NB105", message, visit.words(name), [note], advice, when_loading=visit.way != "snapshot")


def _is_found(package: str, path: Iterable[str]) -> bool:
    """Whether a process with this `sys.path` would find a top-level package. It does not import that."""
    finders = [finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec")]
    return any(finder.find_spec(package, list(path) if finder is PathFinder else None) for finder in finders)


def explain(call: CheckedCall, raised: str) -> Problem:
    """For a task that a real worker could not load, though it has all the names and modules that it needs.

    The likeliest cause is a class of the user's that takes part in its own loading, so the first such is named.
    """
    culprit = Visit(call.objects.get("task"), "task")
    notes = [f"loading it raised `{raised}`, before the task began"]
    advice = "see the worker's traceback below; `%portable check NAME` tries the task or one argument by itself"
    own = [visit for visit in call.found.instances if visit.way in PICKLED and is_users_own(visit.obj)]
    if suspects := [(visit, method) for visit in own for method in _HINTS if _takes_part(visit.obj, method)]:
        names = [f"{type(visit.obj).__name__}.{method}" for visit, method in suspects]
        notes.append(f"a worker rebuilds objects with your own code in {quoted(names)}")
        culprit, method = suspects[0]
        advice = f"if the traceback is about `{names[0]}`, {_HINTS[method]}"
    return Problem("NB105", "a worker could not load this task", culprit.words(), notes, advice, subjects=[raised])


def _takes_part(obj: object, method: str) -> bool:
    """Whether the object's class has this method in Python, and pickle calls it. Most objects skip `__init__`."""
    is_called = method != "__init__" or issubclass(type(obj), BaseException | dict | set)
    return is_called and type(class_attribute(type(obj), method)) in (FunctionType, staticmethod)
