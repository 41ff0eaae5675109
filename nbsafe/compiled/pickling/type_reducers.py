"""Pickling numba's types so that they mean the receiver's own jitclass, and not a copy of the sender's."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

from numba.core import serialize, types
from numba.core.compiler_lock import global_compiler_lock
from numba.experimental.jitclass.base import JitClassType

from nbsafe.compiled import kinds, numba_types
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.pickling import by_value
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot.pickling import references


def is_active() -> bool:
    """numba pickles and copies things as it compiles, and for its own cache. That is left as it was."""
    return registry.any_portable() and not global_compiler_lock.is_locked()


def can_travel(class_type: Any) -> bool:
    return kinds.is_portable_jitclass(class_type) or is_importable(kinds.jitclass_of(class_type))


def _reduce_class_type(class_type: Any) -> Any:
    if not (is_active() and can_travel(class_type)):
        return class_type.__reduce__()
    jitclass = kinds.jitclass_of(class_type)
    goes_as_itself = references.is_packing() or is_importable(jitclass)
    return getattr, (jitclass if goes_as_itself else _Class(jitclass), "class_type")


class _Class:
    """Pickles as a portable jitclass. Shown the class itself, dill would try to copy it."""

    def __init__(self, jitclass: object) -> None:
        self._jitclass = jitclass

    def __reduce__(self) -> tuple[Any, ...]:
        return references.reduce_reference(self._jitclass) or by_value.reduce_by_value(self._jitclass)


def _reduce_instance_type(typ: Any) -> Any:
    if not (is_active() and can_travel(typ.class_type)):
        return typ.__reduce__()
    return getattr, (typ.class_type, "instance_type")


def _reduce_deferred_type(typ: Any) -> Any:
    if not is_active():
        return typ.__reduce__()
    return references.reduce_reference(typ) or by_value.reduce_deferred_type(typ)


def _reduce_jitclass(cls: Any) -> Any:
    has_name = registry.is_portable(cls) or is_importable(cls)
    if has_name or not (is_active() and can_travel(cls.class_type)):
        return cls.__qualname__
    return by_value.reduce_by_value(cls)


def _has_reducer(cls: Any) -> bool:
    kind = kinds.kind_of(cls)
    return kind is Kind.BOX or (kind is Kind.JITCLASS and is_active() and can_travel(cls.class_type))


def _hook_class_pickling(patches: Patches) -> None:
    """cloudpickle copies a class that it cannot find by name, without asking `copyreg`. numba's refuses jitclasses."""

    def deferring(reduce: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: NotImplemented if _has_reducer(args[-1]) else reduce(*args)

    def hook_cloudpickle(module: Any) -> None:
        if "_class_reduce" in vars(module):
            patches.set_attribute(module, "_class_reduce", deferring(module._class_reduce))

    for package in ("cloudpickle", "joblib.externals.cloudpickle"):
        for module in ("cloudpickle", "cloudpickle_fast"):  # it moved in version 3
            patches.when_imported(f"{package}.{module}", hook_cloudpickle)
    pickler = serialize.NumbaPickler
    patches.set_attribute(pickler, "reducer_override", deferring(pickler.reducer_override))
    patches.set_item(copyreg.dispatch_table, JitClassType, _reduce_jitclass)


def install(patches: Patches) -> None:
    patches.set_item(copyreg.dispatch_table, types.ClassType, _reduce_class_type)
    patches.set_item(copyreg.dispatch_table, types.ClassInstanceType, _reduce_instance_type)
    patches.set_item(copyreg.dispatch_table, types.DeferredType, _reduce_deferred_type)

    reduce_type = types.Type.__reduce__

    def reduce_with_own_state(typ: Any) -> Any:
        """A type that holds itself through a deferred one is met twice, and its first state is still empty then."""
        rebuild, (reconstructor, arguments, state) = reduce_type(typ)
        return rebuild, (reconstructor, arguments, dict(state) if type(state) is dict and is_active() else state)

    def reduce_structref(typ: Any) -> Any:
        return numba_types.reduce_structref_type(typ) if is_active() else types.Type.__reduce__(typ)

    patches.set_attribute(types.Type, "__reduce__", reduce_with_own_state)
    patches.set_attribute(types.StructRef, "__reduce__", reduce_structref)
    _hook_class_pickling(patches)
