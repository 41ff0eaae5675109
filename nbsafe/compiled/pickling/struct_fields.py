"""Making, reading and filling the struct behind a jitclass instance or a structref, without running its `__init__`.

numba leaves a field that was never set as zeros, and crashes if Python then reads an array or a string from it. Here a
field of zeros reads as None, and None leaves a field as zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils, types
from numba.core.extending import intrinsic
from numba.experimental import structref
from numba.experimental.jitclass import base

from nbsafe.compiled import numba_types


def fields_of(typ: Any) -> dict[str, Any]:
    return dict(typ.field_dict if isinstance(typ, types.StructRef) else typ.struct)


def allocate(typ: Any) -> Any:
    return _allocator(typ)(typ)


def read(obj: Any) -> tuple[object, ...]:
    return tuple(_reader(obj._numba_type_)(obj))


def write(obj: Any, values: tuple[object, ...]) -> None:
    """`obj` must be new, and the values of the fields' own types: nothing checks them."""
    _writer(obj._numba_type_)(obj, values)


def compile_ahead(typ: Any) -> None:
    """Leaves what the receiver will need in the compile cache."""
    _allocator(typ)
    _writer(typ)


# These are called by their entry points: choosing by the arguments would give Python's types, not the fields'.
@functools.cache
def _allocator(typ: Any) -> Callable[..., Any]:
    numba_types.lay_out_deferred(numba_types.parts_of(typ))
    return _allocate.compile((types.TypeRef(typ),))  # type: ignore[no-any-return]


@functools.cache
def _reader(typ: Any) -> Callable[..., Any]:
    return _read.compile((typ,))  # type: ignore[no-any-return]


@functools.cache
def _writer(typ: Any) -> Callable[..., Any]:
    return _write.compile((typ, _values_type(typ)))  # type: ignore[no-any-return]


def _values_type(typ: Any) -> Any:
    return types.Tuple([each if _may_be_none(each) else types.Optional(each) for each in fields_of(typ).values()])


def _may_be_none(typ: Any) -> bool:
    return isinstance(typ, types.Optional | types.NoneType)


def _struct(context: Any, builder: Any, typ: Any, value: Any) -> Any:
    if isinstance(typ, types.StructRef):
        return structref._Utils(context, builder, typ).get_data_struct(value)
    return context.make_data_helper(builder, typ.get_data_type(), ref=context.make_helper(builder, typ, value).data)


def _is_nonzero(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.Aggregate):
        members = [builder.extract_value(value, index) for index in range(len(value.type.elements))]
        return functools.reduce(builder.or_, [_is_nonzero(builder, each) for each in members], cgutils.false_bit)
    if isinstance(value.type, ir.IntType | ir.PointerType):
        return cgutils.is_not_null(builder, value)
    bits = ir.IntType(64 if isinstance(value.type, ir.DoubleType) else 32)  # -0.0 equals zero, but is not zeros
    return cgutils.is_not_null(builder, builder.bitcast(value, bits))


def _detach(context: Any, builder: Any, typ: Any, value: Any) -> Any:
    """A reflected list or set remembers, without owning it, the Python object that it was made from."""
    if isinstance(typ, types.List | types.Set | types.Optional):
        helper = context.make_helper(builder, typ, value)
        if isinstance(typ, types.Optional):
            helper.data = _detach(context, builder, typ.type, helper.data)
        else:
            helper.parent = cgutils.get_null_value(helper.parent.type)
        return helper._getvalue()
    if isinstance(typ, types.BaseTuple):
        for index, member in enumerate(typ):
            detached = _detach(context, builder, member, builder.extract_value(value, index))
            value = builder.insert_value(value, detached, index)
    return value


def _type_allocation(typing_context: Any, reference: Any) -> Any:
    typ = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        model = context.data_model_manager[typ.get_data_type()]
        layout = model.get_value_type() if isinstance(typ, types.StructRef) else model.get_data_type()
        size = context.get_constant(types.uintp, context.get_abi_sizeof(layout))
        made = context.make_helper(builder, typ)
        made.meminfo = context.nrt.meminfo_alloc_dtor(builder, size, base.imp_dtor(context, builder.module, typ))
        data = builder.bitcast(context.nrt.meminfo_data(builder, made.meminfo), layout.as_pointer())
        builder.store(cgutils.get_null_value(layout), data)
        if not isinstance(typ, types.StructRef):
            made.data = data
        return made._getvalue()

    return typ(reference), generate


def _type_reading(typing_context: Any, typ: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        struct, values = _struct(context, builder, typ, arguments[0]), []
        for index, field in enumerate(fields_of(typ).values()):
            value = _detach(context, builder, field, struct[index])
            if not _may_be_none(field):
                present = context.make_optional_value(builder, field, value)
                value = builder.select(_is_nonzero(builder, value), present, context.make_optional_none(builder, field))
            values.append(value)
        result = context.make_tuple(builder, signature.return_type, values)
        context.nrt.incref(builder, signature.return_type, result)
        return result

    return _values_type(typ)(typ), generate


def _type_writing(typing_context: Any, typ: Any, values_type: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        struct = _struct(context, builder, typ, arguments[0])
        for index, field in enumerate(fields_of(typ).values()):
            value, is_present = builder.extract_value(arguments[1], index), cgutils.true_bit
            if not _may_be_none(field):
                optional = context.make_helper(builder, values_type[index], value)
                value, is_present = optional.data, cgutils.as_bool_bit(builder, optional.valid)
            with builder.if_then(is_present):
                context.nrt.incref(builder, field, value)
                struct[index] = _detach(context, builder, field, value)
        return context.get_dummy_value()

    return types.none(typ, values_type), generate


_allocation, _reading, _writing = map(intrinsic, (_type_allocation, _type_reading, _type_writing))
_allocate = njit(lambda typ: _allocation(typ))
_read = njit(lambda obj: _reading(obj))
_write = njit(lambda obj, values: _writing(obj, values))
