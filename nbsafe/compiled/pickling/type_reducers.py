"""Pickles jitclasses and numba's types, in whichever process sends them, so that they mean the receiver's own class.

numba pickles a type by its attributes. For `Particle.class_type.instance_type` that makes a second type, with copies of
the methods, and no function that was compiled for the receiver's `Particle` accepts it. Here each such type goes as an
attribute of its class, and the class goes as any definition does.
"""

from __future__ import annotations

import copyreg
from typing import Any

from numba.core import serialize, types
from numba.experimental.jitclass.base import JitClassType

from nbsafe.compiled import kinds, numba_types, patching
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.pickling import by_value
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot.pickling import references


def is_active() -> bool:
    """Whether nbsafe's reducers apply. What numba pickles or copies as it compiles is left alone."""
    return registry.any_portable() and not patching.is_compiling()


def install(patches: Patches) -> None:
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
        return (rebuild, (reconstructor, arguments, dict(state))) if type(state) is dict and is_active() else None

    @patching.after(patches, types.StructRef, "__reduce__")
    def leave_out_name(reduction: Any, typ: Any, /, *args: object, **kwargs: object) -> Any:
        return numba_types.reduce_structref_type(typ) if is_active() else None


def _reduce_jitclass(cls: Any) -> Any:
    has_name = registry.is_portable(cls) or is_importable(cls)
    if has_name or not (is_active() and kinds.can_travel(cls.class_type)):
        return cls.__qualname__  # pickle saves it by name, as it does any class
    return by_value.reduce_by_value(cls)


def _reduce_class_type(class_type: Any) -> Any:
    if not (is_active() and kinds.can_travel(class_type)):
        return class_type.__reduce__()
    jitclass = kinds.jitclass_of(class_type)
    goes_as_itself = references.is_packing() or is_importable(jitclass)
    return getattr, (jitclass if goes_as_itself else _HiddenClass(jitclass), "class_type")


class _HiddenClass:
    """Unpickles to a portable jitclass. Shown the class itself, dill would try to copy it."""

    def __init__(self, jitclass: object) -> None:
        self._jitclass = jitclass

    def __reduce__(self) -> tuple[Any, ...]:
        return references.reduce_reference(self._jitclass) or by_value.reduce_by_value(self._jitclass)


def _reduce_instance_type(typ: Any) -> Any:
    if not (is_active() and kinds.can_travel(typ.class_type)):
        return typ.__reduce__()
    return getattr, (typ.class_type, "instance_type")


def _reduce_deferred_type(typ: Any) -> Any:
    if not is_active():
        return typ.__reduce__()
    return references.reduce_reference(typ) or by_value.reduce_deferred_type(typ)


def _leave_classes_to_copyreg(patches: Patches) -> None:
    """Keeps cloudpickle from copying a box or a factory's jitclass, and numba's own pickler from refusing one.

    Both see a class in `reducer_override`, before pickle consults `copyreg`. NotImplemented lets pickle go on.
    """

    def pass_over(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        obj = args[-1]  # after `self`, in the pickler's method
        kind = kinds.kind_of(obj)
        has_reducer = kind is Kind.BOX or (kind is Kind.JITCLASS and is_active() and kinds.can_travel(obj.class_type))
        return NotImplemented if has_reducer else original(*args, **kwargs)

    def hook_cloudpickle(module: Any) -> None:
        if "_class_reduce" in vars(module):
            patching.instead(patches, module, "_class_reduce")(pass_over)

    for package in ("cloudpickle", "joblib.externals.cloudpickle"):
        for module in ("cloudpickle", "cloudpickle_fast"):  # the function moved in version 3
            patches.when_imported(f"{package}.{module}", hook_cloudpickle)
    patching.instead(patches, serialize.NumbaPickler, "reducer_override")(pass_over)
