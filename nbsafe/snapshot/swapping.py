"""Replaces some objects deep inside another, such as a task with its arguments, and leaves the original as it is.

Only the objects on the way to them are copied. Everything else is shared with the original, so a large argument costs
nothing. A Dask worker gives a task the functions of its own thread in this way.
"""

from __future__ import annotations

import contextlib
import copy
import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CellType, FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.graphs import reachable
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending.search import held_by_array


def leading_to(targets: Iterable[int], objects: dict[int, Any]) -> set[int]:
    """Return the ids of the targets and of those `objects` that hold one, at any depth. `objects` are by id.

    A class or a portable definition is never on the way: it is not made from what it holds.
    """
    ends = set(targets)
    kinds = set(map(type, objects.values()))
    classes = {kind for kind in kinds if issubclass(kind, type)}
    array_types = set(filter(arrays.is_array_type, kinds))
    holders: defaultdict[int, list[int]] = defaultdict(list)
    is_known = (objects.keys() | ends).__contains__  # most children are numbers and strings
    for identity in objects.keys() - ends - registry.portable_among(objects).keys():
        obj = objects[identity]
        if type(obj) not in classes:
            children = held_by_array(obj) if type(obj) in array_types else gc.get_referents(obj)
            for child in filter(is_known, map(id, children)):
                holders[child].append(identity)
    return set(reachable(ends, holders.__getitem__))


def swapped(
    whole: Any, objects: dict[int, Any], replacements: Mapping[int, Any], new_globals: Mapping[int, dict[str, Any]]
) -> Any:
    """Return `whole` with the `replacements` in it, and with `new_globals` for some of its functions.

    `objects` are all that it holds. Each table is by the id of the old object.
    """
    if not replacements and not new_globals:
        return whole
    on_the_way = leading_to([*replacements, *new_globals], objects)
    # `deepcopy` takes whatever is in its memo as copied already. By itself it would copy no function or cell.
    memo = {identity: obj for identity, obj in objects.items() if identity not in on_the_way} | dict(replacements)
    copied = [objects[identity] for identity in on_the_way - replacements.keys()]
    cells = [each for each in copied if type(each) is CellType]
    functions = [each for each in copied if type(each) is FunctionType]
    # Make all the cells and functions first, and fill them afterwards: a function may be in its own closure.
    memo.update({id(cell): CellType() for cell in cells})
    for function in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in function.__closure__ or ())
        memo[id(function)] = with_globals(function, new_globals.get(id(function), function.__globals__), closure)
    for cell in cells:
        with contextlib.suppress(ValueError):  # it is empty
            memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for function in functions:
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(memo[id(function)], name, copy.deepcopy(getattr(function, name), memo))
    return copy.deepcopy(whole, memo)


def with_globals(function: FunctionType, namespace: dict[str, Any], closure: Any) -> FunctionType:
    """Make the same function again, in another namespace."""
    made = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    for name in ("__qualname__", "__doc__", "__module__", "__kwdefaults__", "__dict__"):
        setattr(made, name, getattr(function, name))
    annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"  # lazy from 3.14
    setattr(made, annotations, getattr(function, annotations))
    return made
