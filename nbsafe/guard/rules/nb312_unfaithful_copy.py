"""NB312: a worker's copy of a global behaves differently.

## What it does
Finds a portable task that writes through memory which the kernel's array shares, or reads an attribute that pandas or
PyTorch leaves out of a pickle.

    ROW = GRID[0]                 # in a worker, a write to `ROW` does not show in `GRID`
    TABLE.units = "m"             # in a worker, the DataFrame has no `units`

## Why is this bad?
The worker's copy has lost that, so the task gives another result, and nothing fails.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nbsafe.definitions.source.bytecode import lookups_of
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import attributes
from nbsafe.guard.walk.findings import BY_NBSAFE, INITIALIZERS, GlobalRead
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending.inspection import is_made_by_setup


def check(call: CheckedCall) -> Iterator[Problem]:
    if call.is_forked:  # its workers have the kernel's very objects, until those change
        return
    copied = [
        read
        for read in call.found.reads
        if read.way in BY_NBSAFE
        and read.name not in call.pool.initializer.setters
        and not is_made_by_setup(read.path.obj)
    ]
    views = [read for read in copied if arrays.is_array(read.path.obj)]
    for read in copied:
        reader: Any = read.reader
        if reader is None:
            continue
        if not arrays.is_array(read.path.obj):
            yield from _lost_attributes(call, read, reader)
        elif read.name in changes(reader.__code__).changed and read.path.root not in INITIALIZERS:
            yield from _lost_sharing(call, read, call.namer.name(reader), views)


def _lost_sharing(call: CheckedCall, read: GlobalRead, writer: str, views: list[GlobalRead]) -> Iterator[Problem]:
    """Reports an array that the task writes to, if it is in shared memory or overlaps another that the task reads.

    Each array is pickled by itself, so its copy shares memory with nothing.
    """
    array = read.path.obj
    if arrays.shares_memory(array):
        if arrays.reduce_mapped_file(array) is None:  # a mapped file does stay shared
            message = f"`{writer}` writes to `{read.name}`, which is in shared memory only in the kernel"
            advice = f"keep the shared buffer in a global, and make the array from it inside `{writer}`"
            yield _problem(call, read, message, f"each worker gets a private copy of `{read.name}`", advice)
        return
    for other in views:
        if other.path.obj is not array and overlap(array, other.path.obj):
            message = f"in a worker, `{other.name}` will not show what `{writer}` writes to `{read.name}`"
            note = "they are views of one array, and arrive as separate arrays"
            advice = "keep one of them in a global, and take the other from it in the task"
            yield _problem(call, read, message, note, advice)


def overlap(first: Any, second: Any) -> bool:
    """Whether two arrays have an element in common."""
    try:
        return bool(sys.modules["numpy"].shares_memory(first, second, max_work=10_000))
    except RuntimeError:  # NumPy gave up, on arrays whose bounds do overlap
        return True


def _lost_attributes(call: CheckedCall, read: GlobalRead, reader: FunctionType) -> Iterator[Problem]:
    """Reports each attribute that the global's pickle leaves out, and that `reader` reads and does not set."""
    for attribute in sorted(left_out_of_pickle(read.path.obj)):
        is_read = any(lookup.path[:2] == (read.name, attribute) for lookup in lookups_of(reader.__code__))
        if is_read and attribute not in changes(reader.__code__).attributes:
            message = f"`{call.namer.name(reader)}` reads `{read.name}.{attribute}`, which will not reach workers"
            note = f"a pickle of a {type(read.path.obj).__name__} leaves it out"
            yield _problem(call, read, message, note, "keep it in a variable of its own, and read that instead")


def left_out_of_pickle(value: Any) -> set[str]:
    """The attributes that it has, and that its copy will not."""
    cls = type(value)
    package = str(cls.__module__).partition(".")[0]
    if package == "pandas" and cls.__name__ in ("DataFrame", "Series"):
        return {name for name in attributes(value) if not name.startswith("_")}
    if package == "torch" and issubclass(cls, sys.modules["torch"].Tensor):
        return {"grad"} if value.is_leaf and value.grad is not None else set()
    return set()


def _problem(call: CheckedCall, read: GlobalRead, message: str, note: str, advice: str) -> Problem:
    return Problem("NB312", (read.name,), message, call.namer.parts(read.path), (note,), advice)
