"""In the kernel: keeps current the objects that stay in a pool's workers, though no task may name them.

    pool = Pool(4, initializer=keep, initargs=[Model()])    # or a Dask actor, plugin or scattered object
    THRESHOLD = 0.9                                         # which `Model.predict` reads
    pool.map(predict_with_kept_model, rows)

The search cannot see that the task will reach `Model`. So the definitions of such *residents* go with every task to
that kind of worker, and with them what they read.
"""

from __future__ import annotations

from types import CellType, FunctionType

from nbsafe.definitions.registry import Definition
from nbsafe.graphs import reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.weak import WeakValues
from nbsafe.snapshot.sending.inspection import reads_of
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.search import Findings, search


class Residents:
    """What stays in one pool's workers. `is_local` says that they are on this machine."""

    def __init__(self, is_local: bool) -> None:
        self.is_local = is_local
        self.definitions: WeakValues[int, Definition] = WeakValues()  # by serial
        self.code: tuple[object, ...] = ()  # the portable code that local workers were handed as they started


def keep_current(pool: object, *objects: object, initializer: object = None, local: bool = True) -> None:
    """Make residents of these objects, for as long as `pool` lives.

    The classes that the initializer reaches count too, as it may make their instances. A resident goes with the tasks
    for every pool of its kind, local or not, and not only with this one's.
    """
    with surviving("noting what stays in workers", "objects that stay in workers may not see later changes"):
        reached = reachable(search([initializer]).definitions, lambda each: search(reads_of(each).values()).definitions)
        given = search(objects)
        for origin in kernels():
            residents = origin.residents[pool] = origin.residents.get(pool) or Residents(local)
            if local:
                residents.code = code_in(given)
            for definition in [*given.definitions, *(each for each in reached if each.kind == "class")]:
                if definition.owner is origin and definition.recipe.serial not in residents.definitions:
                    residents.definitions[definition.recipe.serial] = definition
                    origin.revision += 1


def code_in(found: Findings) -> tuple[object, ...]:
    """Give objects whose pickles bring the same definitions and globals as those that were searched, and no more."""
    return (*(each.obj for each in found.definitions), *map(_without_data, found.functions))


def _without_data(function: FunctionType) -> FunctionType:
    """Make a function that reads the same globals. Its closure was handed over once so as not to be sent again."""
    cells = tuple(CellType(None) for _ in function.__code__.co_freevars)
    return FunctionType(function.__code__, function.__globals__, "<lambda>", None, cells)


def of(pool: object | None) -> tuple[object, ...]:
    """Return the portable code that a pool's workers were handed."""
    return next((residents.code for origin in kernels() if (residents := origin.residents.get(pool))), ())
