"""Makes, reads and fills a typed List, Dict or Set, for `instances`, in any process.

Their own methods would do, but those compile afresh in every process, and take microseconds for each item. The
functions here go into the compile cache, and move numbers as whole arrays. A container is read as its *columns*: one
for the items of a List or a Set, and two for the keys and values of a Dict.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, njit, typed, types
from numba.np.numpy_support import as_dtype

# numba compiles these, for the types that `_compiled` is given.


def _new_list(item: Any) -> Any:
    return typed.List.empty_list(item)


def _new_dict(key: Any, value: Any) -> Any:
    return typed.Dict.empty(key, value)


def _new_set(key: Any) -> Any:
    return typed.Set.empty(key)


def _items(container: Any) -> Any:
    return len(container), (container,)


def _keys(container: Any) -> Any:
    keys = typed.List()
    for key in container:
        keys.append(key)
    return len(keys), (keys,)


def _keys_and_values(container: Any) -> Any:
    keys, values = typed.List(), typed.List()
    for key, value in container.items():
        keys.append(key)
        values.append(value)
    return len(keys), (keys, values)


def _item(items: Any, index: int) -> Any:
    return items[index]


def _copy(items: Any, array: Any) -> None:
    for index in range(len(array)):
        array[index] = items[index]


def _append(container: Any, item: Any) -> None:
    container.append(item)


def _add(container: Any, key: Any) -> None:
    container.add(key)


def _store(container: Any, key: Any, value: Any) -> None:
    container[key] = value


def _append_all(container: Any, items: Any) -> None:
    for item in items:
        container.append(item)


def _add_all(container: Any, keys: Any) -> None:
    for key in keys:
        container.add(key)


def _store_all(container: Any, keys: Any, values: Any) -> None:
    for index in range(len(keys)):
        container[keys[index]] = values[index]


class _Operations(NamedTuple):
    """The functions above that serve one kind of container."""

    make: Any
    columns: Any  # gives the length, and each column as a typed List
    add_one: Any
    add_arrays: Any


_OPERATIONS = {  # by the name of the type's class, since older releases of numba have no Set
    "ListType": _Operations(_new_list, _items, _append, _append_all),
    "SetType": _Operations(_new_set, _keys, _add, _add_all),
    "DictType": _Operations(_new_dict, _keys_and_values, _store, _store_all),
}


@functools.cache
def _compiled(function: Any, *argument_types: Any) -> Any:
    """Compiles `function` for exactly these types, and gives the compiled function itself.

    A dispatcher would choose by the types of the Python arguments, which are not the items': an int32 item is an int.
    """
    return _dispatcher(function).compile(argument_types)


_dispatcher = functools.cache(njit)


def _column_types(typ: Any) -> tuple[Any, ...]:
    """The type of its items, or of its keys and its values."""
    if isinstance(typ, types.DictType):
        return typ.key_type, typ.value_type
    return (typ.item_type if isinstance(typ, types.ListType) else typ.key_type,)


def _holds_numbers(typ: Any) -> bool:
    return all(isinstance(column, types.Number | types.Boolean) for column in _column_types(typ))


def _maker(typ: Any) -> Any:
    return _compiled(_OPERATIONS[type(typ).__name__].make, *map(types.TypeRef, _column_types(typ)))


def _filler(typ: Any) -> Any:
    """The compiled function that adds to a container: whole columns if it holds only numbers, and else one row."""
    operations = _OPERATIONS[type(typ).__name__]
    if _holds_numbers(typ):
        array_types = [from_dtype(as_dtype(column))[:] for column in _column_types(typ)]
        return _compiled(operations.add_arrays, typ, *array_types)
    return _compiled(operations.add_one, typ, *_column_types(typ))


def allocate(typ: Any) -> Any:
    return _maker(typ)(*_column_types(typ))


def read(container: Any) -> tuple[Any, ...]:
    """Its columns: arrays if it holds only numbers, and else lists."""
    typ = container._numba_type_
    length, columns = _compiled(_OPERATIONS[type(typ).__name__].columns, typ)(container)
    convert = _as_array if _holds_numbers(typ) else _as_list
    return tuple(convert(column, length) for column in columns)


def _as_array(column: Any, length: int) -> Any:
    array = np.empty(length, as_dtype(column._numba_type_.item_type))
    _compiled(_copy, column._numba_type_, from_dtype(array.dtype)[:])(column, array)
    return array


def _as_list(column: Any, length: int) -> list[Any]:
    item = _compiled(_item, column._numba_type_, types.intp)
    return [item(column, index) for index in range(length)]


def write(container: Any, columns: tuple[Any, ...]) -> None:
    """Adds to an empty container the columns that `read` gave."""
    typ = container._numba_type_
    fill = _filler(typ)
    if _holds_numbers(typ):
        fill(container, *columns)
    else:
        for row in zip(*columns, strict=True):
            fill(container, *row)


def compile_ahead(typ: Any) -> None:
    """Leaves what the receiver will need in the compile cache."""
    _maker(typ)
    _filler(typ)
