"""The set-up cells that every worker runs, and the names for which workers therefore have their own values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from nbsafe.definitions.parts import ABSENT, is_code, is_plain_data
from nbsafe.definitions.registry import Definition
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.records import PLAIN


class Resource(NamedTuple):
    """A connection or the like, which cannot travel and which each worker has made for itself."""

    setup: Definition
    name: str

    def stand_in(self, notes: Any) -> OnLoad:
        from nbsafe.snapshot.pickling.loading import find_bound_by_needed  # not at `%load_ext`, which imports this file

        return OnLoad(find_bound_by_needed, notes.position_of(self.setup), self.name)


class Setups:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._cell_ids: dict[Definition, str | None] = {}  # in the order in which they ran
        self._values: dict[str, object] = {}
        self._resources: dict[str, Resource] = {}

    def __iter__(self) -> Iterator[Definition]:
        return iter(list(self._cell_ids))

    def add(self, setup: Definition, cell_id: str | None) -> None:
        """It replaces an earlier run of its cell: one with the same id or, where there are no ids, the same text."""
        self.remove_cell(cell_id)
        for old in [old for old, old_id in self._cell_ids.items() if not (cell_id and old_id)]:
            if old.source.strip() == setup.source.strip():
                self.withdraw(old)
        self._cell_ids[setup] = cell_id
        for name in setup.recipe.binds:
            self.release(name)
            self._values[name] = self._namespace[name]
            if _cannot_travel(self._namespace[name], setup):
                self._resources[name] = Resource(setup, name)

    def of_cell(self, cell_id: str | None) -> Definition | None:
        """The run of that cell which workers repeat, if any."""
        return next((setup for setup, its_id in self._cell_ids.items() if cell_id and its_id == cell_id), None)

    def remove_cell(self, cell_id: str | None) -> None:
        for setup in [setup for setup, its_id in self._cell_ids.items() if cell_id and its_id == cell_id]:
            self.withdraw(setup)

    def withdraw(self, setup: Definition) -> None:
        """New workers will not run it, and the names that it bound travel as any others."""
        del self._cell_ids[setup]
        for name in set(setup.recipe.binds).difference(*(other.recipe.binds for other in self)):
            self.release(name)
        self._resources = {name: each for name, each in self._resources.items() if each.setup is not setup}

    def clear(self) -> None:
        for setup in self:
            self.withdraw(setup)

    def owns(self, name: str) -> bool:
        """One of them bound it, and the notebook has not bound it again since."""
        return name in self._values and self._values[name] is self._namespace.get(name, ABSENT)

    def release(self, name: str) -> None:
        """For good, even if the name goes back to its first value: workers no longer have their own."""
        self._values.pop(name, None)
        self._resources.pop(name, None)

    def release_rebound(self) -> None:
        for name in [name for name in self._values if not self.owns(name)]:
            self.release(name)

    def resources(self) -> dict[int, Resource]:
        """By the id of the kernel's own."""
        return {id(self._values[name]): each for name, each in self._resources.items() if self.owns(name)}


def _cannot_travel(value: object, setup: Definition) -> bool:
    from nbsafe.snapshot.pickling.contents import Walk
    from nbsafe.snapshot.pickling.states import Reader

    if is_code(value) or is_plain_data(value):
        return False
    return bool(Walk([value], Reader(setup.owner.session, PLAIN), limit=100_000).errors)
