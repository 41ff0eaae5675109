"""NB312: a worker's copy of a global behaves differently.

## What it does
Finds a portable task that writes through memory which the kernel's array shares, or reads an attribute that pandas or
PyTorch leaves out of a pickle.

## Why is this bad?
The worker's copy has lost that, so the task gives another result, and nothing fails.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.source.bytecode import chains_of
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.case import Case
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import INITIALIZERS, Read
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending.inspection import is_made_by_setup


def check(case: Case) -> Iterator[Problem]:
    if case.route.start_method == "fork":  # its workers have the kernel's very objects, until those change
        return
    reads = [
        read
        for read in case.survey.reads
        if read.means in ("replayed", "carried")
        and read.name not in case.pool.initialized
        and not is_made_by_setup(read.trail.obj)
    ]
    views = [read for read in reads if arrays.is_array(read.trail.obj)]
    for read in reads:
        reader: Any = read.reader
        if reader is None:
            continue
        if not arrays.is_array(read.trail.obj):
            yield from _lost_attributes(case, read, reader)
        elif read.name in changes(reader.__code__).changed and read.trail.root not in INITIALIZERS:
            yield from _lost_sharing(case, read, reader, views)


def _lost_sharing(case: Case, read: Read, writer: FunctionType, views: list[Read]) -> Iterator[Problem]:
    array, name = read.trail.obj, case.namer.name(writer)
    if arrays.shares_memory(array):
        if arrays.reduce_mapped_file(array) is None:
            message = f"`{name}` writes to `{read.name}`, which is in shared memory only in the kernel"
            advice = f"keep the shared buffer in a global, and make the array from it inside `{name}`"
            yield _problem(case, read, message, f"each worker gets a private copy of `{read.name}`", advice)
        return
    for other in views:
        if other.trail.obj is not array and overlap(array, other.trail.obj):
            message = f"in a worker, `{other.name}` will not show what `{name}` writes to `{read.name}`"
            note = "they are views of one array, and arrive as separate arrays"
            yield _problem(
                case, read, message, note, "keep one of them in a global, and take the other from it in the task"
            )


def overlap(first: Any, second: Any) -> bool:
    try:
        return bool(sys.modules["numpy"].shares_memory(first, second, max_work=10_000))
    except RuntimeError:  # NumPy gave up, on arrays whose bounds do overlap
        return True


def _lost_attributes(case: Case, read: Read, reader: FunctionType) -> Iterator[Problem]:
    lost = left_out_of_pickle(read.trail.obj)
    chains = chains_of(reader.__code__) if lost else ()
    used = {chain.path[1] for chain in chains if chain.is_global and chain.path[0] == read.name and chain.path[1:]}
    for attribute in sorted(lost & used - changes(reader.__code__).attributes):
        message = f"`{case.namer.name(reader)}` reads `{read.name}.{attribute}`, which will not reach workers"
        note = f"a pickle of a {type(read.trail.obj).__name__} leaves it out"
        yield _problem(case, read, message, note, "keep it in a variable of its own, and read that instead")


def left_out_of_pickle(value: Any) -> set[str]:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        return {name for name in own_variables(value) if not name.startswith("_")}
    if package == "torch" and issubclass(kind, sys.modules["torch"].Tensor):
        return {"grad"} if value.is_leaf and value.grad is not None else set()
    return set()


def _problem(case: Case, read: Read, message: str, note: str, advice: str) -> Problem:
    return Problem("NB312", (read.name,), message, case.namer.parts(read.trail), (note,), advice)
