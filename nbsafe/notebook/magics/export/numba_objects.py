"""numba's objects that are no definition, reduced to calls that need only numba."""

from __future__ import annotations

import operator
import pkgutil
from typing import Any

import numba

from nbsafe.compiled import inspection
from nbsafe.compiled.kinds import Kind, kind_of
from nbsafe.definitions.parts import is_importable
from nbsafe.notebook.magics.export import copied


def reduce_numba_object(obj: Any, instances: dict[int, object]) -> tuple[Any, ...] | None:
    """None leaves it to numba. `instances` has those of jitclasses that this pickle holds already."""
    match kind_of(obj):
        case Kind.INSTANCE:
            return _reduce_instance(obj, instances)
        case Kind.LIST | Kind.DICT if not obj._typed:
            return type(obj), ()
        case Kind.LIST:
            return type(obj).empty_list, (numba.typeof(obj).item_type,), list(obj), None, None, copied._append_each
        case Kind.DICT:
            kind = numba.typeof(obj)
            return type(obj).empty, (kind.key_type, kind.value_type), None, None, iter(list(obj.items()))
        case Kind.TYPE if isinstance(obj, numba.types.ClassType):
            return getattr, (inspection.defining_object(obj), "class_type")
        case Kind.FUNCTION if is_importable(obj):
            return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
        case Kind.FUNCTION:
            # numba's own pickle holds bytecode, which only this version of Python could read.
            signatures = None if obj._can_compile else obj.nopython_signatures
            return copied._jitted, (obj.py_func, signatures, {**obj.targetoptions, "locals": obj.locals})
    return None


def _reduce_instance(instance: Any, instances: dict[int, object]) -> tuple[Any, ...]:
    from numba.experimental.jitclass._box import box_get_dataptr

    first = instances.setdefault(box_get_dataptr(instance), instance)  # each read of a field makes a new wrapper
    if first is not instance:
        return operator.getitem, ([first], 0)
    fields = {name: getattr(instance, name) for name in numba.typeof(instance).struct}
    return copied._empty_instance, (inspection.defining_object(instance),), fields, None, None, copied._set_attributes
