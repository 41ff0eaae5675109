"""Objects that stay in a pool's workers, though no task may name them. What they read goes with every task."""

from __future__ import annotations

import operator
from types import CellType, FunctionType

from nbsafe.graphs import reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.hooks.weak import WeakKeys, WeakValues
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.sending.inspection import reads_of
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.sending.submission import Carrier, Submission, Work


class _Handed(ProcessState):
    """By pool: the portable code that its workers were handed as they started."""

    def __init__(self) -> None:
        self.code: WeakKeys[tuple[object, ...]] = WeakKeys()


def keep_current(pool: object, *objects: object, initializer: object = None, local: bool = True) -> None:
    """For as long as `pool` lives. The classes that the initializer reaches count too, as it may make their objects."""
    with surviving("noting what stays in workers", "objects that stay in workers may not see later changes"):
        reached = reachable(search([initializer]).definitions, lambda each: search(reads_of(each).values()).definitions)
        given = search(objects)
        if local and (code := (*(each.obj for each in given.definitions), *map(_emptied, given.functions))):
            _Handed.here().code[pool] = code
        staying = [*given.definitions, *(each for each in reached if each.kind == "class")]
        for origin in kernels():
            _, found = origin.residents[pool] = origin.residents.get(pool) or (local, WeakValues())
            for definition in staying:
                if definition.owner is origin and definition.recipe.serial not in found:
                    found[definition.recipe.serial] = definition
                    origin.revision += 1


def _emptied(function: FunctionType) -> FunctionType:
    """It reads the same globals, and has none of the data that the workers were given so as not to send it again."""
    cells = tuple(CellType(None) for _ in function.__code__.co_freevars)
    return FunctionType(function.__code__, function.__globals__, "<lambda>", None, cells)


def of(pool: object | None) -> tuple[object, ...]:
    return () if pool is None else _Handed.here().code.get(pool) or ()


def carry_along(submission: Submission, work: Work) -> Work:
    """For a task with nothing portable in it. It may be a library's, and call what the initializer has stored."""
    code = of(submission.route.pool)
    if not code or not submission.capture(*code):
        return work
    return Carrier(work[0], submission, OnLoad(operator.getitem, (code, work[0]), 1)), work[1], work[2]
