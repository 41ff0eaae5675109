"""In the kernel: keeps current the objects that stay in a pool's workers, though no task may name them.

    pool = Pool(4, initializer=keep, initargs=[Model()])    # or a Dask actor, plugin or scattered object
    THRESHOLD = 0.9                                         # which `Model.predict` reads
    pool.map(predict_with_kept_model, rows)

The search cannot see that the task will reach `Model`. So the definitions of such *residents* go with every task to
that kind of worker, and with them what they read.
"""

from __future__ import annotations

import operator
from types import CellType, FunctionType
from typing import Any

from nbsafe.graphs import reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.hooks.weak import WeakKeys, WeakValues
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.sending.inspection import reads_of
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.search import search


class _Handed(ProcessState):
    """By pool: the portable code that its workers were handed as they started."""

    def __init__(self) -> None:
        self.code: WeakKeys[tuple[object, ...]] = WeakKeys()


def keep_current(pool: object, *objects: object, initializer: object = None, local: bool = True) -> None:
    """Make residents of these objects, for as long as `pool` lives.

    The classes that the initializer reaches count too, as it may make their instances. With `local`, the workers are on
    this machine. A resident goes with the tasks for every pool of its kind, local or not, and not only with this one's.
    """
    with surviving("noting what stays in workers", "objects that stay in workers may not see later changes"):
        reached = reachable(search([initializer]).definitions, lambda each: search(reads_of(each).values()).definitions)
        given = search(objects)
        code = (*(each.obj for each in given.definitions), *map(_without_data, given.functions))
        if local and code:
            _Handed.here().code[pool] = code
        staying = [*given.definitions, *(each for each in reached if each.kind == "class")]
        for origin in kernels():
            _, residents = origin.residents[pool] = origin.residents.get(pool) or (local, WeakValues())
            for definition in staying:
                if definition.owner is origin and definition.recipe.serial not in residents:
                    residents[definition.recipe.serial] = definition
                    origin.revision += 1


def _without_data(function: FunctionType) -> FunctionType:
    """Make a function that reads the same globals. Its closure was handed over once so as not to be sent again."""
    cells = tuple(CellType(None) for _ in function.__code__.co_freevars)
    return FunctionType(function.__code__, function.__globals__, "<lambda>", None, cells)


def of(pool: object | None) -> tuple[object, ...]:
    """Return the portable code that a pool's workers were handed."""
    return () if pool is None else _Handed.here().code.get(pool) or ()


def carried_with(call: Any, work: object) -> object:
    """Return what unpickles to `work`, and brings the residents' values on the way.

    This is for a task with nothing portable in it. A library's own may call what the initializer has stored.
    """
    code = of(call.route.pool)
    return OnLoad(operator.getitem, (code, work), 1) if code and call.take_values(*code) else work
