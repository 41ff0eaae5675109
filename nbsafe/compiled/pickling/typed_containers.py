"""Making, reading and filling a typed List, Dict or Set.

Their own methods would do, but those compile afresh in every process, and take microseconds for each item.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import from_dtype, njit, typed, types
from numba.np.numpy_support import as_dtype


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


_OPERATIONS = {  # make, list the columns, add one, add arrays of numbers
    "ListType": (_new_list, _items, _append, _append_all),
    "SetType": (_new_set, _keys, _add, _add_all),
    "DictType": (_new_dict, _keys_and_values, _store, _store_all),
}


@functools.cache
def _entry_point(function: Any, *argument_types: Any) -> Any:
    """Choosing by the arguments would give Python's types, not those of the container's items."""
    return _dispatcher(function).compile(argument_types)


_dispatcher = functools.cache(njit)


def columns_of(typ: Any) -> tuple[Any, ...]:
    """The type of its items, or of its keys and its values."""
    if isinstance(typ, types.DictType):
        return typ.key_type, typ.value_type
    return (typ.item_type if isinstance(typ, types.ListType) else typ.key_type,)


def _holds_numbers(typ: Any) -> bool:
    return all(isinstance(column, types.Number | types.Boolean) for column in columns_of(typ))


def _maker(typ: Any) -> Any:
    return _entry_point(_OPERATIONS[type(typ).__name__][0], *map(types.TypeRef, columns_of(typ)))


def _filler(typ: Any) -> Any:
    _, _, add_one, add_all = _OPERATIONS[type(typ).__name__]
    if _holds_numbers(typ):
        return _entry_point(add_all, typ, *(from_dtype(as_dtype(column))[:] for column in columns_of(typ)))
    return _entry_point(add_one, typ, *columns_of(typ))


def allocate(typ: Any) -> Any:
    return _maker(typ)(*columns_of(typ))


def read(container: Any) -> tuple[Any, ...]:
    typ = container._numba_type_
    length, columns = _entry_point(_OPERATIONS[type(typ).__name__][1], typ)(container)
    return tuple((_as_array if _holds_numbers(typ) else _as_list)(column, length) for column in columns)


def _as_array(column: Any, length: int) -> Any:
    array = np.empty(length, as_dtype(column._numba_type_.item_type))
    _entry_point(_copy, column._numba_type_, from_dtype(array.dtype)[:])(column, array)
    return array


def _as_list(column: Any, length: int) -> list[Any]:
    item = _entry_point(_item, column._numba_type_, types.intp)
    return [item(column, index) for index in range(length)]


def write(container: Any, columns: tuple[Any, ...]) -> None:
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
