"""Makes, reads and fills the struct behind a jitclass instance or a structref, for `instances`, in any process.

numba's own accessors will not do. It cannot make an instance without running `__init__`, and it leaves a field that was
never set as zeros, so that Python crashes on reading an array or a string from it:

    @jitclass([("values", float64[:])])
    class Sample:
        def __init__(self): pass

So the three operations are intrinsics, which work on the whole struct. A field of zeros reads as None, and None leaves
a field as zeros. They are compiled once for each type, and go into the compile cache.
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
from nbsafe.compiled.numba_types import fields_of


def allocate(typ: Any) -> Any:
    """A new object, all of whose fields are zeros."""
    return _allocator(typ)(typ)


def read(obj: Any) -> tuple[object, ...]:
    """The values of the fields, in order, with None for one that is all zeros.

    So a number that is 0 reads as None too. Writing that back leaves zeros, which is the same number.
    """
    return tuple(_reader(obj._numba_type_)(obj))


def write(obj: Any, values: tuple[object, ...]) -> None:
    """Sets every field. `obj` must be new, and the values of the fields' own types: nothing checks them."""
    _writer(obj._numba_type_)(obj, values)


def compile_ahead(typ: Any) -> None:
    """Leaves what the receiver will need in the compile cache."""
    _allocator(typ)
    _writer(typ)


# Each gives the compiled function itself. A dispatcher would choose by the arguments' types, which are not the fields'.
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
    """The tuple that is read and written, in which any field may be None."""
    return types.Tuple([each if _may_be_none(each) else types.Optional(each) for each in fields_of(typ).values()])


def _may_be_none(typ: Any) -> bool:
    return isinstance(typ, types.Optional | types.NoneType)


# The intrinsics. Each `_type_...` function gives numba a signature, and the function that generates its code.


def _struct(context: Any, builder: Any, typ: Any, value: Any) -> Any:
    """Generates access to the struct that holds an object's fields. The result is indexed by a field's position."""
    if isinstance(typ, types.StructRef):
        return structref._Utils(context, builder, typ).get_data_struct(value)
    return context.make_data_helper(builder, typ.get_data_type(), ref=context.make_helper(builder, typ, value).data)


def _is_nonzero(builder: Any, value: Any) -> Any:
    """Generates the test of whether any bit of `value` is set."""
    if isinstance(value.type, ir.Aggregate):
        members = [builder.extract_value(value, index) for index in range(len(value.type.elements))]
        return functools.reduce(builder.or_, [_is_nonzero(builder, each) for each in members], cgutils.false_bit)
    if isinstance(value.type, ir.IntType | ir.PointerType):
        return cgutils.is_not_null(builder, value)
    bits = ir.IntType(64 if isinstance(value.type, ir.DoubleType) else 32)  # -0.0 equals zero, but is not zeros
    return cgutils.is_not_null(builder, builder.bitcast(value, bits))


def _detach(context: Any, builder: Any, typ: Any, value: Any) -> Any:
    """Generates a copy of `value` in which no list or set has a parent.

    numba's reflected list remembers the Python list that it was made from, without owning it. A field outlives that
    list, and numba would write to freed memory when it next handed the field to Python.
    """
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
    """The intrinsic behind `allocate`: a block of zeros whose references numba counts, with the type's destructor."""
    typ = reference.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        model = context.data_model_manager[typ.get_data_type()]
        layout = model.get_value_type() if isinstance(typ, types.StructRef) else model.get_data_type()
        size = context.get_constant(types.uintp, context.get_abi_sizeof(layout))
        made = context.make_helper(builder, typ)
        destructor = base.imp_dtor(context, builder.module, typ)
        made.meminfo = context.nrt.meminfo_alloc_dtor(builder, size, destructor)
        data = builder.bitcast(context.nrt.meminfo_data(builder, made.meminfo), layout.as_pointer())
        builder.store(cgutils.get_null_value(layout), data)
        if not isinstance(typ, types.StructRef):
            made.data = data  # a jitclass instance has this pointer too
        return made._getvalue()

    return typ(reference), generate


def _type_reading(typing_context: Any, typ: Any) -> Any:
    """The intrinsic behind `read`: a tuple of the fields, which has its own reference to each."""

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
    """The intrinsic behind `write`. It does not release what a field held before, so the object must be new."""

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
