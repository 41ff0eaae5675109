"""Pickling numba's types so that they mean the receiver's own jitclass, and not a copy of the sender's."""

from __future__ import annotations

import copyreg
from collections.abc import Iterator
from typing import Any

from numba.core import serialize, types
from numba.core.compiler_lock import global_compiler_lock

from nbsafe.compiled import kinds, remaking
from nbsafe.compiled.kinds import Kind
from nbsafe.transport import registry
from nbsafe.transport.patches import Patches


def is_active() -> bool:
    """numba pickles and copies things as it compiles, and for its own cache. That is left as it was."""
    return registry.any_portable() and not global_compiler_lock.is_locked()


def can_travel(class_type: Any) -> bool:
    return kinds.is_portable_jitclass(class_type) or kinds.is_importable(kinds.jitclass_of(class_type))


def has_name(jitclass: Any) -> bool:
    return registry.is_portable(jitclass) or kinds.is_importable(jitclass)


def parts_of(typ: Any) -> Iterator[Any]:
    """`typ` and every type inside it."""
    pending, seen = [typ], set()
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += part
        elif isinstance(part, types.Type) and part not in seen:
            seen.add(part)
            yield part
            if isinstance(part, types.ClassInstanceType):
                pending += part.struct.values()
            elif isinstance(part, types.DeferredType):
                pending.append(part._define)
            else:
                pending.append(part._fields if isinstance(part, types.StructRef) else part.key)


def _reduce_class_type(class_type: Any) -> Any:
    if not (is_active() and can_travel(class_type)):
        return class_type.__reduce__()
    jitclass = kinds.jitclass_of(class_type)
    return getattr, (jitclass if has_name(jitclass) else remaking.Remade(jitclass), "class_type")


def _reduce_instance_type(typ: Any) -> Any:
    if not (is_active() and can_travel(typ.class_type)):
        return typ.__reduce__()
    return getattr, (typ.class_type, "instance_type")


def _reduce_deferred_type(typ: Any) -> Any:
    if not is_active():
        return typ.__reduce__()
    from nbsafe.transport.references import reduce_reference

    return reduce_reference(typ) or remaking.reduce_deferred_type(typ)


def reduce_structref_type(typ: Any) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(typ).items() if name not in ("name", "_code")}
    return _structref_type, (type(typ), state)


def _structref_type(cls: Any, state: dict[str, Any]) -> Any:
    """It is compared by its name, which holds the address of any jitclass among its fields."""
    typ = object.__new__(cls)
    vars(typ).update(state, name=f"numba.{state['_typename']}{state['_fields']}")
    return cls._intern(typ)


def install(patches: Patches) -> None:
    patches.set_item(copyreg.dispatch_table, types.ClassType, _reduce_class_type)
    patches.set_item(copyreg.dispatch_table, types.ClassInstanceType, _reduce_instance_type)
    patches.set_item(copyreg.dispatch_table, types.DeferredType, _reduce_deferred_type)

    def reduce_structref(typ: Any) -> Any:
        return reduce_structref_type(typ) if is_active() else types.Type.__reduce__(typ)

    patches.set_attribute(types.StructRef, "__reduce__", reduce_structref)
    override = serialize.NumbaPickler.reducer_override

    def reducer_override(pickler: Any, obj: Any) -> Any:
        """numba sends a function's globals with this pickler, which refuses every jitclass."""
        if kinds.kind_of(obj) is Kind.JITCLASS and is_active() and can_travel(obj.class_type):
            return NotImplemented if has_name(obj) else remaking.reduce_by_value(obj)
        return override(pickler, obj)

    patches.set_attribute(serialize.NumbaPickler, "reducer_override", reducer_override)
