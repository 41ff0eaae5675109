"""Chooses how numba's functions, instances, containers and types are pickled, in whichever process sends them.

A portable function is found through the tag in its `__module__`. numba's objects have reducers of their own, which
never look at that, so these take their place in `copyreg`'s table. Every pickler consults that table. Each reducer ends
in one of four ways:

    a reference to the definition    if a portable statement made the object
    `by_value`                       if a portable factory made it
    `instances`                      if it lives in numba's memory
    as without nbsafe                otherwise, and whenever `_is_active` is false
"""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.core import ccallback, serialize, types
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc import parallel

from nbsafe.compiled import kinds, numba_types, patching
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.pickling import by_value
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot.pickling.references import is_packing, reduce_reference

Reducer = Callable[[Any], Any]
_FUNCTIONS = (Kind.FUNCTION, Kind.UFUNC, Kind.GUFUNC, Kind.CFUNC, Kind.STENCIL, Kind.INTRINSIC)


def install(patches: Patches) -> None:
    table = copyreg.dispatch_table

    def reduce_with(module: str, name: str, reducer: Reducer) -> None:
        patches.when_imported(module, lambda loaded: patches.set_item(table, getattr(loaded, name), reducer))

    def hook_structrefs(module: Any) -> None:
        # `copyreg` goes by the exact class, and each structref has a subclass of its own.
        patches.set_attribute(module.StructRefProxy, "__reduce_ex__", _reduce_structref)

    for (module, name), kind in kinds.CLASSES.items():
        if kind in _FUNCTIONS:
            reduce_with(module, name, partial(_reduce_function, _as_before))
        elif kind in kinds.CONTAINERS:
            reduce_with(module, name, _reduce_container)
        elif kind is Kind.STRUCTREF:
            patches.when_imported(module, hook_structrefs)
    patches.set_item(table, np.ufunc, partial(_reduce_function, table.get(np.ufunc, _as_before)))
    reduce_with(*kinds.LOW_LEVEL_CALLABLE, _reduce_low_level_callable)
    _install_for_types(patches)
    _track_ufuncs(patches)
    _track_cfuncs(patches)


def _is_active() -> bool:
    """Whether nbsafe's reducers apply. What numba pickles or copies as it compiles is left alone."""
    return registry.any_portable() and not patching.is_compiling()


def _as_before(obj: Any) -> Any:
    """Reduces `obj` by its own method, as pickle does when `copyreg` has nothing for its class."""
    return obj.__reduce_ex__(4)


# Functions


def _reduce_function(before: Reducer, obj: Any) -> Any:
    """Pickles any of numba's kinds of function, or a bare NumPy ufunc. `before` is the reducer that this replaced."""
    if not _is_active():
        return before(obj)
    kind = kinds.kind_of(obj)
    if kind is None:  # a bare ufunc: NumPy's own, or the one inside a numba ufunc
        wrapper = kinds.wrapper_of(obj)
        return before(obj) if wrapper is None else (getattr, (wrapper, "ufunc"))
    if (reference := reduce_reference(obj)) is not None:
        return reference
    if kind is Kind.FUNCTION:
        return before(obj) if is_importable(obj) else by_value.reduce_dispatcher(obj)
    if kind is not Kind.INTRINSIC and kinds.has_portable_code(kinds.function_of(obj)):
        return by_value.reduce_by_value(obj)
    return before(obj)


def _reduce_pointer(pointer: Any) -> Any:
    """Pickles `a_cfunc.ctypes`, which is an address in this process, as that attribute of the receiver's cfunc."""
    cfunc = _portable_cfunc_behind(pointer)
    if cfunc is None or type(pointer) is not type(cfunc.ctypes):  # the latter after a `ctypes.cast`
        return _as_before(pointer)
    return getattr, (cfunc, "ctypes")


def _reduce_low_level_callable(callback: Any) -> Any:
    """Pickles SciPy's `LowLevelCallable(a_cfunc.ctypes)` so that it is made anew: its capsule holds the address too."""
    if _portable_cfunc_behind(callback) is None:
        return _as_before(callback)
    return reduce_reference(callback) or (type(callback), (callback.function, callback.user_data, callback.signature))


def _portable_cfunc_behind(pointer: object) -> Any:
    cfunc = kinds.cfunc_behind(pointer) if _is_active() else None
    if cfunc is not None and (registry.is_portable(cfunc) or kinds.has_portable_code(kinds.function_of(cfunc))):
        return cfunc
    return None


def _track_ufuncs(patches: Patches) -> None:
    """Records what made each bare ufunc, for `kinds.builder_of` and `kinds.wrapper_of`."""

    def note_builder(ufunc: object, builder: object, /, *args: object, **kwargs: object) -> None:
        kinds.Makers.here().ufunc_builders[id(ufunc)] = (ufunc, builder)

    def note_wrapper(definition: registry.Definition) -> None:
        if kinds.kind_of(definition.obj) in kinds.UFUNCS:
            kinds.Makers.here().wrappers.add(definition.obj)

    for builder_class in (parallel.ParallelUFuncBuilder, parallel.ParallelGUFuncBuilder):
        patching.after(patches, builder_class, "build_ufunc")(note_builder)
    patches.add(registry.observers, note_wrapper)


def _track_cfuncs(patches: Patches) -> None:
    """Records each cfunc's address, for `kinds.cfunc_behind`. ctypes makes a class of pointers for each signature."""

    def register_pointer_class(cfunc: Any) -> None:
        with contextlib.suppress(TypeError):  # ctypes has no name for one of its argument types
            if type(cfunc.ctypes) not in copyreg.dispatch_table:
                patches.set_item(copyreg.dispatch_table, type(cfunc.ctypes), _reduce_pointer)

    @patching.after(patches, ccallback.CFunc, "compile")
    def note_cfunc(result: object, cfunc: Any, /, *args: object, **kwargs: object) -> None:
        kinds.Makers.here().cfuncs[cfunc.address] = cfunc
        register_pointer_class(cfunc)

    for cfunc in kinds.Makers.here().cfuncs.values():  # from before a `%reload_ext`
        register_pointer_class(cfunc)


# What lives in numba's memory


def reduce_instance(obj: Any) -> Any:
    """Pickles a jitclass instance, if a worker can get its class. `box_classes` registers this for each box."""
    return _reduce_native(obj) if _is_active() and kinds.can_travel(obj._numba_type_.class_type) else _as_before(obj)


def _reduce_container(obj: Any) -> Any:
    return _reduce_native(obj) if _is_active() and kinds.has_native_items(obj) else _as_before(obj)


def _reduce_structref(obj: Any, protocol: int) -> Any:
    """Stands as `StructRefProxy.__reduce_ex__`. A class that has its own `__reduce__` or `__setstate__` keeps those."""
    cls = type(obj)
    has_own_way = any("__reduce__" in vars(base) for base in cls.__mro__[:-1]) or hasattr(cls, "__setstate__")
    if has_own_way or not (_is_active() and (registry.is_portable(cls) or is_importable(cls))):
        return object.__reduce_ex__(obj, protocol)
    python_attributes = getattr(obj, "__dict__", None) or None
    return (*_reduce_native(obj), python_attributes)


def _reduce_native(obj: Any) -> Any:
    from nbsafe.compiled.pickling import instances  # most workers never need it

    return instances.reduce_native(obj)


# jitclasses and types
#
# numba pickles a type by its attributes. For `Particle.class_type.instance_type` that makes a second type, with copies
# of the methods, and no function that was compiled for the receiver's `Particle` accepts it. Here each such type goes
# as an attribute of its class, and the class goes as any definition does.


def _install_for_types(patches: Patches) -> None:
    patches.set_item(copyreg.dispatch_table, JitClassType, _reduce_jitclass)
    patches.set_item(copyreg.dispatch_table, types.ClassType, _reduce_class_type)
    patches.set_item(copyreg.dispatch_table, types.ClassInstanceType, _reduce_instance_type)
    patches.set_item(copyreg.dispatch_table, types.DeferredType, _reduce_deferred_type)
    _leave_classes_to_copyreg(patches)

    # `copyreg` goes by the exact class, and these two have subclasses without number.
    @patching.after(patches, types.Type, "__reduce__")
    def copy_state(reduction: Any, /, *args: object, **kwargs: object) -> Any:
        """Gives each visit its own copy of the state.

        A type that holds itself through a deferred type is met again while its state is being saved. pickle would
        refer to the same dict, which is still empty when the receiver builds the inner type from it.
        """
        rebuild, (reconstructor, arguments, state) = reduction
        return (rebuild, (reconstructor, arguments, dict(state))) if type(state) is dict and _is_active() else None

    @patching.after(patches, types.StructRef, "__reduce__")
    def leave_out_name(reduction: Any, typ: Any, /, *args: object, **kwargs: object) -> Any:
        return numba_types.reduce_structref_type(typ) if _is_active() else None


def _reduce_jitclass(cls: Any) -> Any:
    """Pickles a jitclass by its name if it has one that a worker can find, and by value if a factory made it."""
    has_name = registry.is_portable(cls) or is_importable(cls)
    if has_name or not (_is_active() and kinds.can_travel(cls.class_type)):
        return cls.__qualname__  # pickle saves it by name, as it does any class
    return by_value.reduce_by_value(cls)


def _reduce_class_type(class_type: Any) -> Any:
    if not (_is_active() and kinds.can_travel(class_type)):
        return class_type.__reduce__()
    jitclass = kinds.jitclass_of(class_type)
    goes_as_itself = is_packing() or is_importable(jitclass)
    return getattr, (jitclass if goes_as_itself else _HiddenClass(jitclass), "class_type")


class _HiddenClass:
    """Unpickles to a portable jitclass. Shown the class itself, dill would try to copy it."""

    def __init__(self, jitclass: object) -> None:
        self._jitclass = jitclass

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_reference(self._jitclass) or by_value.reduce_by_value(self._jitclass)


def _reduce_instance_type(typ: Any) -> Any:
    if not (_is_active() and kinds.can_travel(typ.class_type)):
        return typ.__reduce__()
    return getattr, (typ.class_type, "instance_type")


def _reduce_deferred_type(typ: Any) -> Any:
    if not _is_active():
        return typ.__reduce__()
    return reduce_reference(typ) or by_value.reduce_deferred_type(typ)


def _leave_classes_to_copyreg(patches: Patches) -> None:
    """Keeps cloudpickle from copying a box or a factory's jitclass, and numba's own pickler from refusing one.

    Both see a class in `reducer_override`, before pickle consults `copyreg`. NotImplemented lets pickle go on.
    """

    def pass_over(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        obj = args[-1]  # after `self`, in the pickler's method
        kind = kinds.kind_of(obj)
        has_reducer = kind is Kind.BOX or (kind is Kind.JITCLASS and _is_active() and kinds.can_travel(obj.class_type))
        return NotImplemented if has_reducer else original(*args, **kwargs)

    def hook_cloudpickle(module: Any) -> None:
        if "_class_reduce" in vars(module):
            patching.instead(patches, module, "_class_reduce")(pass_over)

    for package in ("cloudpickle", "joblib.externals.cloudpickle"):
        for module in ("cloudpickle", "cloudpickle_fast"):  # the function moved in version 3
            patches.when_imported(f"{package}.{module}", hook_cloudpickle)
    patching.instead(patches, serialize.NumbaPickler, "reducer_override")(pass_over)
