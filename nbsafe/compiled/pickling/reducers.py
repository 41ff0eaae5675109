"""How numba's objects are pickled once something is portable. Every pickler honours `copyreg`'s table."""

from __future__ import annotations

import contextlib
import copyreg
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import ccallback
from numba.np.ufunc import parallel

from nbsafe.compiled import kinds
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.pickling import by_value, type_reducers
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot.pickling.references import reduce_reference

_FUNCTIONS = (Kind.FUNCTION, Kind.UFUNC, Kind.GUFUNC, Kind.CFUNC, Kind.STENCIL, Kind.INTRINSIC)


def _as_before(obj: Any) -> Any:
    return obj.__reduce_ex__(4)


def _reduce_function(before: Callable[[Any], Any], obj: Any) -> Any:
    kind = kinds.kind_of(obj)
    if not type_reducers.is_active():
        return before(obj)
    if kind is None:
        wrapper = kinds.wrapper_of(obj)
        return before(obj) if wrapper is None else (getattr, (wrapper, "ufunc"))
    if (reference := reduce_reference(obj)) is not None:
        return reference
    if kind not in (Kind.FUNCTION, Kind.INTRINSIC) and kinds.has_portable_code(kinds.function_of(obj)):
        return by_value.reduce_by_value(obj)
    if kind is Kind.FUNCTION and not is_importable(obj):
        return by_value.reduce_dispatcher(obj)
    return before(obj)


def _travelling_cfunc(pointer: object) -> Any:
    cfunc = kinds.cfunc_behind(pointer) if type_reducers.is_active() else None
    if cfunc is not None and (registry.is_portable(cfunc) or kinds.has_portable_code(cfunc._pyfunc)):
        return cfunc
    return None


def _reduce_pointer(pointer: Any) -> Any:
    cfunc = _travelling_cfunc(pointer)
    if cfunc is None or type(pointer) is not type(cfunc.ctypes):
        return _as_before(pointer)
    return getattr, (cfunc, "ctypes")


def _reduce_low_level_callable(callback: Any) -> Any:
    if _travelling_cfunc(callback) is None:
        return _as_before(callback)
    return reduce_reference(callback) or (type(callback), (callback.function, callback.user_data, callback.signature))


def reduce_instance(obj: Any) -> Any:
    if not (type_reducers.is_active() and type_reducers.can_travel(obj._numba_type_.class_type)):
        return _as_before(obj)
    return _reduce_native(obj)


def _reduce_container(obj: Any) -> Any:
    return _reduce_native(obj) if type_reducers.is_active() and obj._typed else _as_before(obj)


def _reduce_native(obj: Any) -> Any:
    from nbsafe.compiled.pickling import instances

    return instances.reduce_native(obj)


def _reduce_structref(obj: Any, protocol: int) -> Any:
    cls = type(obj)
    has_own_way = any("__reduce__" in vars(base) for base in cls.__mro__[:-1]) or hasattr(cls, "__setstate__")
    if has_own_way or not (type_reducers.is_active() and (registry.is_portable(cls) or is_importable(cls))):
        return object.__reduce_ex__(obj, protocol)
    return (*_reduce_native(obj), getattr(obj, "__dict__", None) or None)


def _track_wrapper(definition: registry.Definition) -> None:
    if kinds.kind_of(definition.obj) in (Kind.UFUNC, Kind.GUFUNC):
        kinds.Sources.here().wrappers.add(definition.obj)


def _track_ufuncs(patches: Patches, builder_class: Any) -> None:
    build = builder_class.build_ufunc

    @functools.wraps(build)
    def build_ufunc(builder: Any) -> Any:
        ufunc = build(builder)
        kinds.Sources.here().ufunc_builders[id(ufunc)] = (ufunc, builder)
        return ufunc

    patches.set_attribute(builder_class, "build_ufunc", build_ufunc)


def _track_cfuncs(patches: Patches) -> None:
    def register_pointer(cfunc: Any) -> None:
        with contextlib.suppress(TypeError):  # ctypes has no name for one of its types
            if type(cfunc.ctypes) not in copyreg.dispatch_table:
                patches.set_item(copyreg.dispatch_table, type(cfunc.ctypes), _reduce_pointer)

    compile_cfunc = ccallback.CFunc.compile

    @functools.wraps(compile_cfunc)
    def compile_and_track(cfunc: Any) -> None:
        compile_cfunc(cfunc)
        with surviving("tracking a cfunc"):
            kinds.Sources.here().cfuncs[cfunc.address] = cfunc
            register_pointer(cfunc)

    for cfunc in kinds.Sources.here().cfuncs.values():
        register_pointer(cfunc)
    patches.set_attribute(ccallback.CFunc, "compile", compile_and_track)


def install(patches: Patches) -> None:
    table = copyreg.dispatch_table

    def reduce_with(module: str, name: str, reducer: Callable[[Any], Any]) -> None:
        patches.when_imported(module, lambda loaded: patches.set_item(table, getattr(loaded, name), reducer))

    for (module, name), kind in kinds.CLASSES.items():
        if kind in _FUNCTIONS:
            reduce_with(module, name, functools.partial(_reduce_function, _as_before))
        elif kind in kinds.CONTAINERS:
            reduce_with(module, name, _reduce_container)
    patches.set_item(table, np.ufunc, functools.partial(_reduce_function, table.get(np.ufunc, _as_before)))
    reduce_with("scipy._lib._ccallback", "LowLevelCallable", _reduce_low_level_callable)
    patches.when_imported(
        "numba.experimental.structref",
        lambda module: patches.set_attribute(module.StructRefProxy, "__reduce_ex__", _reduce_structref),
    )
    _track_ufuncs(patches, parallel.ParallelUFuncBuilder)
    _track_ufuncs(patches, parallel.ParallelGUFuncBuilder)
    _track_cfuncs(patches)
    patches.add(registry.observers, _track_wrapper)
