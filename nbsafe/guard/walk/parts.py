"""Lists the parts of one object, each as a visit that knows the step to it.

Numbers and short strings are left out, since nothing can be wrong with them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice, repeat
from typing import Any, NamedTuple

from nbsafe.definitions.parts import ATOMS, own_variables
from nbsafe.guard.objects import class_attribute, is_a
from nbsafe.guard.walk.paths import Visit

LARGE_BYTES = 100_000
_MANY = 100


class WalkLimits(NamedTuple):
    """How far a walk may go. What lies beyond a limit is skipped in silence."""

    objects: int  # in the whole walk
    items: int  # of any one container
    alike: int  # of a long one whose items are all instances of one class


def _matters(value: Any) -> bool:
    """Whether a value is worth a visit. Of the atoms only a long string or bytes is, for its size (NB402)."""
    return type(value) not in ATOMS or (type(value) in (str, bytes) and len(value) > LARGE_BYTES)


def of_items(visit: Visit, values: Iterable[Any], keys: Iterable[object], limits: WalkLimits) -> list[Visit]:
    """A container's first values. Of a long one that is only a few, if they are plain data or all alike."""
    sample = list(islice(values, limits.items))
    if len(sample) >= _MANY and ((classes := set(map(type, sample))) <= ATOMS or len(classes) == 1):
        sample = sample[: limits.alike]
    return [visit.to(value, "item", key) for value, key in zip(sample, keys, strict=False) if _matters(value)]


def of_container(visit: Visit, limits: WalkLimits) -> list[Visit]:
    """For a built-in container. A set's members and a dict's keys have no subscript."""
    container = visit.obj
    values = of_items(visit, container.values(), container, limits) if type(container) is dict else []
    return values + of_items(visit, container, count() if type(container) in (list, tuple) else repeat(None), limits)


def of_attributes(visit: Visit, values: Mapping[Any, Any]) -> Iterator[Visit]:
    for name, value in list(values.items()):
        if _matters(value):
            yield visit.to(value, "attribute" if type(name) is str and name.isidentifier() else "item", name)


def of_reduction(visit: Visit, reduction: tuple[Any, ...], limits: WalkLimits) -> Iterator[Visit]:
    """The parts of what `__reduce__` returned, under the names that the object has for them.

    That is a tuple of two to six: a callable, its arguments, the state, a list's items, a dict's items, and a function
    that sets the state. An argument that is also an attribute or a named tuple's field gets that name, if there are
    several arguments. The other arguments are hidden steps.
    """
    obj = visit.obj
    padded: tuple[Any, ...] = (*reduction, None, None, None, None)
    maker, arguments, state, values, pairs, state_setter = padded[:6]
    names = {id(value): name for name, value in own_variables(obj).items()} if len(arguments) > 1 else {}
    if is_a(obj, tuple):
        names.update(zip(map(id, tuple.__iter__(obj)), class_attribute(type(obj), "_fields") or (), strict=False))
    for part in filter(_matters, [maker, *arguments[: limits.items], state_setter]):
        yield visit.to(part, "attribute", names[id(part)]) if id(part) in names else visit.to(part)

    # An object with `__slots__` gives its state as a pair: its `__dict__` or None, and a dict of its slots.
    has_slots = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    for piece in filter(_matters, state if has_slots else [state]):
        yield from of_attributes(visit, piece) if type(piece) is dict else [visit.to(piece)]
    yield from of_items(visit, values or (), count(), limits)
    entries = list(islice(pairs or (), limits.items))
    yield from of_items(visit, (value for _, value in entries), (key for key, _ in entries), limits)
    yield from of_items(visit, (key for key, _ in entries), repeat(None), limits)


def of_function(visit: Visit) -> list[Visit]:
    """Its closure, defaults and attributes; not its globals."""
    function, code = visit.obj, visit.obj.__code__
    named = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    named |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            named[name] = cell.cell_contents
    held = [visit.to(value, "name", name) for name, value in named.items() if _matters(value)]
    return [*held, *of_attributes(visit, vars(function))]


def wrapped_functions(visit: Visit) -> list[Visit]:
    """What a property, a static or class method, or a decorator runs."""
    obj = visit.obj
    inner = [own_variables(obj).get("__wrapped__"), own_variables(obj).get("func")]
    if is_a(obj, property):
        inner = [obj.fget, obj.fset]
    elif is_a(obj, staticmethod) or is_a(obj, classmethod):
        inner = [obj.__func__]
    return [visit.to(function) for function in inner if function is not None]
