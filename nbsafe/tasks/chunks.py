"""The shapes in which libraries pack several of the user's items into one task.

These are private to each library. A chunk of another shape runs as it is, and its failure names no item.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

SINGLE, MAP, STARMAP, EXECUTOR, JOBLIB = range(5)
Item = tuple[Any, Sequence[Any], dict[str, Any]]  # a function and its arguments
Chunk = tuple[int, Any, Sequence[Any], dict[str, Any]]  # a shape, and the function and arguments that the pool is given


def items_of(shape: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    if shape == SINGLE:
        return (args,)
    if shape == JOBLIB:
        batch = _joblib_batch(function, args)
        found: Sequence[Any] = kwargs["tasks"] if batch is None else batch.items
    else:
        found = args[0] if shape == EXECUTOR else args[0][1]
    return found


def item_at(position: int, shape: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Item:
    item = items_of(shape, function, args, kwargs)[position]
    if shape == SINGLE:
        return function, args, kwargs
    if shape == JOBLIB:
        return item[0], item[1], item[2]
    if shape == EXECUTOR:
        return function.args[0], item, {}
    return args[0][0], item if shape == STARMAP else (item,), {}


def with_own_arguments(shape: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Item:
    """Takes apart the `partial` that a chunk arrives as, if its arguments share objects with its task's globals."""
    if args or type(function) is not partial:
        return function, args, kwargs
    if shape == EXECUTOR:  # its function was a `partial` too, and the two have merged
        return partial(function.func, *function.args[:-1]), function.args[-1:], kwargs
    return function.func, function.args, dict(function.keywords)


def with_iterator(
    items: Iterator[Any], shape: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """The arguments with which the chunk draws from `items`. What is then left there shows which item failed."""
    if shape != JOBLIB:
        return (items,) if shape == EXECUTOR else ((args[0][0], items),)
    if (batch := _joblib_batch(function, args)) is None:
        kwargs["tasks"] = items
    else:
        batch.items = items
    return args


def _joblib_batch(function: Any, args: Sequence[Any]) -> Any:
    """For a `Pool`, it is inside a wrapper, or (before joblib 1.4) a wrapper's argument. Dask gets a list instead."""
    for candidate in (function, getattr(function, "func", None), *args[:1]):
        if type(candidate).__name__ == "BatchedCalls":
            return candidate
    return None
