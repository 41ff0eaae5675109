"""Has an unmarked task share its globals with the portable helpers that it calls, under joblib and Dask.

    def run(slope):        # unmarked
        model.fit(slope)
        return evaluate()  # portable, and it reads `model` too

cloudpickle gives `run` a copy of `model`, and `evaluate` gets the replica's: it would score the kernel's old fit. So
within a call that holds portable code, cloudpickle is made to give the notebook's functions the replica's namespace.
Any other pickle is left alone. This runs in the kernel, and in a Dask scheduler, which pickles each task again.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from nbsafe.definitions.parts import is_notebook_function
from nbsafe.hooks import upcalls
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import entry_points, references
from nbsafe.snapshot.records import FORMAT, Snapshot

_REDUCER = "_dynamic_function_reduce"  # private: the method that reduces a function by value
_SUBMODULES = "_cloudpickle_submodules"  # private: in its result, the submodules that the function uses


class RelayedNamespace(dict[str, Any]):
    """Such a function's globals on a Dask scheduler. They go on as they came, and are loaded only if it is called."""

    def __init__(self, session: str, snapshot: Snapshot, load: Callable[[], dict[str, Any]]) -> None:
        super().__init__(__name__="__main__", __builtins__=builtins)
        self.arguments = FORMAT, session, tuple(snapshot)  # of `restore_namespace`
        self.submodules: list[ModuleType] = []
        self._load = functools.cache(load)

    def __missing__(self, name: str) -> Any:
        return self._load()[name]


def install(patches: Patches) -> None:
    """Patch cloudpickle, and joblib's copy of it, as each is imported."""
    for name in ("cloudpickle", "joblib.externals.cloudpickle"):
        patches.when_imported(name, lambda package: _extend(patches, package.CloudPickler))


def _extend(patches: Patches, pickler_class: type) -> None:
    """Wrap the method with which this copy of cloudpickle reduces a function by value."""
    original = getattr(pickler_class, _REDUCER)

    @functools.wraps(original)
    def reduce(pickler: object, function: FunctionType) -> Any:
        reduced = original(pickler, function)
        if type(function.__globals__) is RelayedNamespace or _is_in_portable_call(function):
            with surviving(
                "sharing a function's globals", "an unmarked task and its helpers may have two sets of them"
            ):
                return references.reduce_reference(function) or _with_shared_globals(function, reduced)
        return reduced

    patches.set_attribute(pickler_class, _REDUCER, reduce)


def _is_in_portable_call(function: FunctionType) -> bool:
    """Whether it is a function of the notebook's, in a task that holds portable code and whose library copies globals.

    One inside a snapshot's own value does not count: `reducing.py` gives that the namespace.
    """
    call = current.purpose().call
    is_shared = call is not None and call.is_portable and call.route.copies_globals
    return is_shared and not references.is_packing() and is_notebook_function(function)


def _with_shared_globals(function: FunctionType, reduced: Any) -> tuple[Any, ...]:
    """Take the copied globals out of what cloudpickle has made of a function, and put the namespace in their place."""
    make, (code, _, *other_arguments), (variables, attributes), *rest = reduced
    names: Any = function.__globals__
    if type(names) is RelayedNamespace:
        arguments, submodules = names.arguments, names.submodules
    else:
        arguments, submodules = upcalls.refer_to_namespace(function), attributes[_SUBMODULES]
    namespace = OnLoad(_with_submodules, OnLoad(entry_points.restore_namespace, *arguments), submodules)
    return make, (code, namespace, *other_arguments), (variables, {**attributes, "__globals__": {}}), *rest


def _with_submodules(namespace: dict[str, Any], submodules: list[ModuleType]) -> dict[str, Any]:
    """As the function is loaded: return its globals, and on a scheduler note the submodules that must go on with it.

    cloudpickle finds those of `import xml.dom` through the globals, which a scheduler has not loaded.
    """
    if isinstance(namespace, RelayedNamespace):
        namespace.submodules = submodules
    return namespace
