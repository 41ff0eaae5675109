"""What the guard needs to know about numba's objects. Importing this does not import numba."""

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
    """The object whose cell has to be portable for `obj` to travel."""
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
    return [function for function in _extending(source) if function is not source]


def unmarked_problem(obj: Any) -> str | None:
    """Why workers cannot load or use `obj`; None if they can.

    For a plain function the answer holds when compiled code calls it: from Python, its overloads are not needed.
    """
    source: Any = defining_object(obj)
    kind = kinds.kind_of(source)
    if kind in kinds.CONTAINERS:
        can_travel = registry.any_portable() or not obj._typed
        return None if can_travel else "it lives in this process's memory, which pickle cannot read"
    if kind is None:
        return _class_problem(obj) if kinds.kind_of(obj) is Kind.STRUCTREF else _overload_problem(obj)
    if kind is Kind.JITCLASS:
        return _class_problem(obj) if kinds.kind_of(obj) is Kind.INSTANCE else _jitclass_problem(source)
    if registry.is_portable(source) or kinds.has_portable_code(kinds.function_of(source)):
        return None
    if kind is Kind.PARALLEL_UFUNC and _pickled_module(obj) in ("__main__", "__mp_main__"):
        return 'with target="parallel" only its name is sent, and workers do not have that name'
    if kind is Kind.CFUNC:
        return "it holds an address, which is valid in this process alone"
    if kind is Kind.STENCIL:
        return "it holds numba's compiler, which cannot be pickled"
    if kind is Kind.GUFUNC and obj.gufunc_builder.cache and _is_unmarked(kinds.function_of(obj)):
        return "with cache=True it needs its source file, which workers do not have"
    return None


def frozen_changes(*objects: object) -> list[str]:
    """The globals that have changed since numba compiled them into these, or into a function that they call."""
    found = map(defining_object, objects)
    if not (sources := [each for each in found if kinds.kind_of(each) is Kind.JITCLASS or kinds.function_of(each)]):
        return []
    from nbsafe.compiled.cache import frozen_values

    return frozen_values.frozen_changes(*sources)


def _class_problem(instance: Any) -> str | None:
    cls: Any = defining_object(instance)
    is_portable = kinds.is_portable_jitclass(cls.class_type) if kinds.kind_of(cls) else registry.is_portable(cls)
    if is_portable or (registry.any_portable() and is_importable(cls)):
        return None
    return "its fields live in this process's memory, which pickle cannot read"


def _jitclass_problem(cls: Any) -> str | None:
    if kinds.is_portable_jitclass(cls.class_type) or is_importable(cls):
        return None
    return "numba makes it in this process, and it cannot be pickled"


def _overload_problem(obj: object) -> str | None:
    if any(_is_unmarked(function) for function in _extending(obj)):
        return "compiled code needs what the notebook registered for it with numba, and that stays in this process"
    return None


def _extending(obj: object) -> list[FunctionType]:
    if "numba" not in sys.modules or not callable(obj):
        return []
    from nbsafe.compiled.cache.extensions import Extensions

    extensions = Extensions.here()
    extensions.update()
    return list(dict.fromkeys(function for extension in extensions.of(obj) for function in extension.functions))


def _is_unmarked(function: Any) -> bool:
    return kinds.is_from_the_notebook(function) and not kinds.has_portable_code(function)


def _pickled_module(ufunc: Any) -> str:
    return str(pickle.whichmodule(ufunc, ufunc.__name__))  # type: ignore[attr-defined]
