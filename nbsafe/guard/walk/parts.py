"""The parts of one object, each with the step that leads to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType
from typing import Any

from nbsafe.guard.objects import ATOMS, attributes, class_attribute, is_a
from nbsafe.guard.walk.trail import Trail

LARGE_BYTES = 100_000
_CLASS_MACHINERY = frozenset({"__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__module__"})


def _matters(value: object) -> bool:
    cls = type(value)
    return cls not in ATOMS or (cls in (str, bytes, bytearray) and len(value) > LARGE_BYTES)  # type: ignore[arg-type]


def items(trail: Trail, values: Iterable[Any], limit: int) -> Iterator[Trail]:
    sample = list(islice(values, limit))
    if not ATOMS.issuperset(map(type, sample)) or len(sample) < 100:
        yield from (trail.to(value, "item", index) for index, value in enumerate(sample) if _matters(value))


def entries(trail: Trail, pairs: Iterable[tuple[Any, Any]], limit: int) -> Iterator[Trail]:
    for key, value in list(islice(pairs, limit)):
        if type(key) not in ATOMS:
            yield trail.to(key, "key")
        if _matters(value):
            yield trail.to(value, "item", key)


def of_container(trail: Trail, limit: int) -> Iterator[Trail]:
    container: Any = trail.obj
    if type(container) is dict:
        return entries(trail, container.items(), limit)
    if type(container) in (set, frozenset):
        return (part._replace(step="key", key=None) for part in items(trail, container, limit))
    return items(trail, container, limit)


def of_attributes(trail: Trail, values: dict[Any, Any]) -> Iterator[Trail]:
    for name, value in list(values.items()):
        if _matters(value):
            is_name = type(name) is str and name.isidentifier()
            yield trail.to(value, "attribute" if is_name else "item", name)


def of_partial(trail: Trail, partial: functools.partial[Any]) -> Iterator[Trail]:
    yield trail.to(partial.func, "hidden")
    yield from of_attributes(trail, {"args": partial.args, "keywords": partial.keywords, **attributes(partial)})


def of_reduction(trail: Trail, reduction: tuple[Any, ...], limit: int) -> Iterator[Trail]:
    """The parts of what `__reduce__` returned, under the names that the object has for them."""
    padded: tuple[Any, ...] = (*reduction, None, None, None, None)
    maker, arguments, state, values, pairs, setter = padded[:6]
    yield trail.to(maker, "hidden")
    obj = trail.obj
    known = {id(value): name for name, value in attributes(obj).items()} if len(arguments) > 1 else {}
    if is_a(obj, tuple):
        fields = class_attribute(type(obj), "_fields")
        known |= dict(zip(map(id, tuple.__iter__(obj)), fields if type(fields) is tuple else (), strict=False))
    for argument in filter(_matters, arguments[:limit]):
        name = known.get(id(argument))
        yield trail.to(argument, "attribute" if name else "hidden", name)
    has_slots = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    for piece in (*(state if has_slots else [state]), setter):
        if type(piece) is dict:
            yield from of_attributes(trail, piece)
        elif _matters(piece):
            yield trail.to(piece, "hidden")
    yield from items(trail, values or (), limit)
    yield from entries(trail, pairs or (), limit)


def of_function(trail: Trail, function: FunctionType) -> Iterator[Trail]:
    """Its closure, defaults and attributes; not its globals."""
    code = function.__code__
    named = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    named |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            named[name] = cell.cell_contents
    yield from (trail.to(value, "name", name) for name, value in named.items() if _matters(value))
    yield from of_attributes(trail, vars(function))


def of_annotations(trail: Trail, function: FunctionType) -> Iterator[Trail]:
    with contextlib.suppress(Exception):  # from Python 3.14 they are evaluated only now
        yield from (trail.to(value, "hidden") for value in function.__annotations__.values() if _matters(value))


def members(trail: Trail, cls: type) -> Iterator[Trail]:
    return of_attributes(trail, {name: value for name, value in vars(cls).items() if name not in _CLASS_MACHINERY})


def wrapped_functions(trail: Trail) -> Iterator[Trail]:
    """What a property or decorator runs."""
    obj = trail.obj
    if is_a(obj, property):
        inner: list[object] = [obj.fget, obj.fset]
    elif is_a(obj, staticmethod) or is_a(obj, classmethod):
        inner = [obj.__func__]
    else:
        inner = [value for name, value in attributes(obj).items() if name in ("__wrapped__", "func")]
    return (trail.to(function, "hidden") for function in inner if function is not None)
