"""Objects that stay in a pool's workers, though no task may name them. What they read goes with every task."""

from __future__ import annotations

from nbsafe.analysis.graphs import reachable
from nbsafe.runtime.faults import surviving
from nbsafe.runtime.weak import WeakValues
from nbsafe.sending.inspection import reads_of
from nbsafe.sending.origin import kernels
from nbsafe.sending.search import search


def keep_current(pool: object, *objects: object, initializer: object = None, local: bool = True) -> None:
    """For as long as `pool` lives. The classes that the initializer reaches count too, as it may make their objects."""
    with surviving("noting what stays in workers", "objects that stay in workers may not see later changes"):
        reached = reachable(search([initializer]).definitions, lambda each: search(reads_of(each).values()).definitions)
        staying = [*search(objects).definitions, *(each for each in reached if each.kind == "class")]
        for origin in kernels():
            _, found = origin.residents[pool] = origin.residents.get(pool) or (local, WeakValues())
            for definition in staying:
                if definition.owner is origin and definition.recipe.serial not in found:
                    found[definition.recipe.serial] = definition
                    origin.revision += 1
