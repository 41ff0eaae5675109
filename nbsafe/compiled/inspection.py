"""Answers what the guard, the magics and export ask about numba's objects, in the kernel. It does not import numba.

    describe           what is this called in a warning?
    defining_object    which object's cell must be marked for it to travel?
    python_functions   which Python code is behind it, whose globals a worker will need?
    unmarked_problem   would sending it fail, and why?
    frozen_changes     has a global changed since numba compiled it in?

Each takes any object at all, so a caller need not know whether it is numba's.
"""

from __future__ import annotations

import pickle
import sys
from types import FunctionType
from typing import Any

from nbsafe.compiled import kinds
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable


def describe(obj: object) -> str | None:
    """What users call this kind of object; None if it is not numba's."""
    kind = kinds.kind_of(obj) or kinds.kind_of(kinds.wrapper_of(obj))
    if kind is Kind.PARALLEL_UFUNC:
        kind = Kind.GUFUNC if hasattr(kinds.builder_of(obj), "signature") else Kind.UFUNC
    if kind is not None:
        return str(kind.value)
    if kinds.cfunc_behind(obj) is not None:
        return "pointer to a numba cfunc"
    return None


def defining_object(obj: Any) -> object:
    """The object whose cell has to be portable for `obj` to travel: an instance's class, say, or a pointer's cfunc.

    For anything that has no such object behind it, that is `obj` itself.
    """
    kind = kinds.kind_of(obj)
    if kind is Kind.STRUCTREF:
        return type(obj)
    if kind in (Kind.INSTANCE, Kind.BOX):
        obj = obj._numba_type_
    if kinds.kind_of(obj) is Kind.TYPE and type(obj).__name__ in ("ClassType", "ClassInstanceType"):
        return kinds.jitclass_of(getattr(obj, "class_type", obj))
    return kinds.cfunc_behind(obj) or kinds.wrapper_of(obj) or obj


def python_functions(obj: object) -> list[FunctionType]:
    """The code behind a numba object, or the overloads that have been registered for a function or class."""
    source: Any = defining_object(obj)
    if kinds.kind_of(source) is Kind.JITCLASS:
        return [method.py_func for method in kinds.methods_of(source.class_type).values()]
    function = kinds.function_of(source)
    if function is not None:
        return [function]
    return [function for function in _registered_for(source) if function is not source]


def unmarked_problem(obj: Any) -> str | None:
    """Why workers cannot load or use `obj`, as the end of a sentence; None if they can.

    For a plain function the answer holds when compiled code calls it: from Python, its overloads are not needed.
    """
    source: Any = defining_object(obj)
    if kinds.kind_of(obj) in (Kind.INSTANCE, Kind.STRUCTREF):
        if _is_portable_class(source) or (registry.any_portable() and is_importable(source)):
            return None
        return "its fields live in this process's memory, which pickle cannot read"
    match kinds.kind_of(source):
        case Kind.LIST | Kind.DICT | Kind.SET:
            if kinds.has_native_items(obj) and not registry.any_portable():
                return "it lives in this process's memory, which pickle cannot read"
        case Kind.JITCLASS:
            if not kinds.can_travel(source.class_type):
                return "numba makes it in this process, and it cannot be pickled"
        case None:
            if any(map(_is_unmarked, _registered_for(obj))):
                return (
                    "compiled code needs what the notebook registered for it with numba, and that stays in this process"
                )
        case _:
            if not (registry.is_portable(source) or kinds.has_portable_code(kinds.function_of(source))):
                return _unmarked_function_problem(source)
    return None


def _unmarked_function_problem(obj: Any) -> str | None:
    """Why a numba function from an unmarked cell cannot be sent. None for most kinds, which numba sends by value."""
    kind = kinds.kind_of(obj)
    if kind is Kind.PARALLEL_UFUNC and pickle.whichmodule(obj, obj.__name__) in ("__main__", "__mp_main__"):  # type: ignore[attr-defined]
        return 'with target="parallel" only its name is sent, and workers do not have that name'
    if kind is Kind.CFUNC:
        return "it holds an address, which is valid in this process alone"
    if kind is Kind.STENCIL:
        return "it holds numba's compiler, which cannot be pickled"
    if kind is Kind.GUFUNC and kinds.builder_of(obj).cache and _is_unmarked(kinds.function_of(obj)):
        return "with cache=True it needs its source file, which workers do not have"
    return None


def frozen_changes(*objects: object) -> list[str]:
    """The globals that have changed since numba compiled them into these, or into a function that they call."""
    sources = map(defining_object, objects)
    compiled = [each for each in sources if kinds.kind_of(each) is Kind.JITCLASS or kinds.function_of(each)]
    if not compiled:
        return []
    from nbsafe.compiled.cache import frozen_values

    return frozen_values.frozen_changes(*compiled)


def _registered_for(obj: object) -> list[FunctionType]:
    """The functions that extend numba for this function or class, such as its `@overload`s."""
    if "numba" not in sys.modules or not callable(obj):
        return []
    from nbsafe.compiled.cache.extensions import Extensions

    extensions = Extensions.here()
    extensions.update()
    return list(dict.fromkeys(function for extension in extensions.of(obj) for function in extension.functions))


def _is_portable_class(cls: Any) -> bool:
    is_jitclass = kinds.kind_of(cls) is Kind.JITCLASS
    return kinds.is_portable_jitclass(cls.class_type) if is_jitclass else registry.is_portable(cls)


def _is_unmarked(function: Any) -> bool:
    return kinds.is_from_the_notebook(function) and not kinds.has_portable_code(function)
