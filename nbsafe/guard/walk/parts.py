"""Lists the parts of one object, each with the step that leads to it.

Numbers and short strings are left out, since nothing can be wrong with them.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.guard.objects import ATOMS, CONTAINERS, attributes, class_attribute, is_a
from nbsafe.guard.walk.paths import ObjectPath

LARGE_BYTES = 100_000
_CLASS_MACHINERY = frozenset({"__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__module__"})
_MANY = 100


class WalkLimits(NamedTuple):
    """How far a walk may go.

    `objects` bounds the visits of the whole walk, `all_items` the items of all its built-in containers together, and
    `depth` the steps from a root. What lies beyond a limit is skipped in silence.
    """

    objects: int
    items: int  # of any one container
    alike: int  # of a long one whose items are all instances of one class
    all_items: int
    depth: int


def _matters(value: Any) -> bool:
    """Whether a value is worth a visit. Of the atoms only a long string or bytes is, for its size (NB402)."""
    cls = type(value)
    return cls not in ATOMS or (cls in (str, bytes, bytearray) and len(value) > LARGE_BYTES)


def _worth_walking(values: list[Any], limits: WalkLimits) -> int:
    """How many of a container's first values to look at.

    Of a long one that is none if it is plain data, and a few if all its values are of one class. The loops here run in
    C, so a long container takes no step of Python for each value.
    """
    if len(values) < _MANY:
        return len(values)
    classes = set(map(type, values))
    if classes <= ATOMS:
        return 0
    if classes <= CONTAINERS:  # a table, if its rows hold only numbers and strings
        is_table = max(map(len, values)) < _MANY and ATOMS.issuperset(map(type, gc.get_referents(*values)))
        return 0 if is_table else len(values)
    return limits.alike if len(classes) == 1 else len(values)


def items(path: ObjectPath, values: Iterable[Any], limits: WalkLimits) -> Iterator[ObjectPath]:
    sample = list(islice(values, limits.items))
    for index, value in enumerate(sample[: _worth_walking(sample, limits)]):
        if _matters(value):
            yield path.to(value, "item", index)


def entries(path: ObjectPath, pairs: Iterable[tuple[Any, Any]], limits: WalkLimits) -> Iterator[ObjectPath]:
    sample = list(islice(pairs, limits.items))
    keys, values = [key for key, _ in sample], [value for _, value in sample]
    for key, value in sample[: max(_worth_walking(keys, limits), _worth_walking(values, limits))]:
        if type(key) not in ATOMS:
            yield path.to(key, "key")
        if _matters(value):
            yield path.to(value, "item", key)


def of_container(path: ObjectPath, limits: WalkLimits) -> Iterator[ObjectPath]:
    container = path.obj
    if type(container) is dict:
        return entries(path, container.items(), limits)
    if type(container) in (set, frozenset):
        return (part._replace(step="key", key=None) for part in items(path, container, limits))
    return items(path, container, limits)


def of_attributes(path: ObjectPath, values: dict[Any, Any]) -> Iterator[ObjectPath]:
    for name, value in list(values.items()):
        if _matters(value):
            is_name = type(name) is str and name.isidentifier()
            yield path.to(value, "attribute" if is_name else "item", name)


def of_partial(path: ObjectPath) -> Iterator[ObjectPath]:
    partial: functools.partial[Any] = path.obj
    yield path.to(partial.func, "hidden")
    yield from of_attributes(path, {"args": partial.args, "keywords": partial.keywords, **attributes(partial)})


def of_reduction(path: ObjectPath, reduction: tuple[Any, ...], limits: WalkLimits) -> Iterator[ObjectPath]:
    """The parts of what `__reduce__` returned, under the names that the object has for them.

    That is a tuple of two to six: a callable, its arguments, the state, a list's items, a dict's items, and a function
    that sets the state. An argument that is also an attribute or a named tuple's field gets that name, if there are
    several arguments. The other arguments are hidden steps.
    """
    padded: tuple[Any, ...] = (*reduction, None, None, None, None)
    maker, arguments, state, values, pairs, state_setter = padded[:6]
    yield path.to(maker, "hidden")

    obj = path.obj
    names = {id(value): name for name, value in attributes(obj).items()} if len(arguments) > 1 else {}
    if is_a(obj, tuple) and type(fields := class_attribute(type(obj), "_fields")) is tuple:  # a named tuple
        names |= dict(zip(map(id, tuple.__iter__(obj)), fields, strict=False))
    for argument in filter(_matters, arguments[: limits.items]):
        name = names.get(id(argument))
        yield path.to(argument, "attribute" if name else "hidden", name)

    # An object with `__slots__` gives its state as a pair: its `__dict__` or None, and a dict of its slots.
    has_slots = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    for piece in (*(state if has_slots else [state]), state_setter):
        if type(piece) is dict:
            yield from of_attributes(path, piece)
        elif _matters(piece):
            yield path.to(piece, "hidden")
    yield from items(path, values or (), limits)
    yield from entries(path, pairs or (), limits)


def of_function(path: ObjectPath) -> Iterator[ObjectPath]:
    """Its closure, defaults and attributes; not its globals."""
    function: FunctionType = path.obj
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    named = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    named |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            named[name] = cell.cell_contents
    yield from (path.to(value, "name", name) for name, value in named.items() if _matters(value))
    yield from of_attributes(path, vars(function))


def of_annotations(path: ObjectPath) -> Iterator[ObjectPath]:
    with contextlib.suppress(Exception):  # from Python 3.14 they are evaluated only when asked for
        yield from (path.to(value, "hidden") for value in path.obj.__annotations__.values() if _matters(value))


def of_class(path: ObjectPath) -> Iterator[ObjectPath]:
    return of_attributes(path, {name: value for name, value in vars(path.obj).items() if name not in _CLASS_MACHINERY})


def wrapped_functions(path: ObjectPath) -> Iterator[ObjectPath]:
    """What a property or a decorator runs."""
    obj = path.obj
    if is_a(obj, property):
        inner: list[object] = [obj.fget, obj.fset]
    elif is_a(obj, staticmethod) or is_a(obj, classmethod):
        inner = [obj.__func__]
    else:
        inner = [value for name, value in attributes(obj).items() if name in ("__wrapped__", "func")]
    return (path.to(function, "hidden") for function in inner if function is not None)
