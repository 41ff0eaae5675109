"""The notebook's set-up cells, which every worker runs before its first task. This is the kernel's list of them.

A worker has its own value for each name that such a cell binds, so the name is not sent. That ends when the notebook
binds the name again.
"""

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
        """What goes in its place inside another value, such as `repository.connection`."""
        from nbsafe.snapshot.pickling.loading import find_bound_by_needed  # not at `%load_ext`, which imports this file

        return OnLoad(find_bound_by_needed, notes.position_of(self.setup), self.name)


class Setups:
    """The set-up cells that are in force, and the names that they have bound.

    Iterating gives each one's definition, in the order in which they ran.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._cell_ids: dict[Definition, str | None] = {}  # in the order in which they ran
        self._values: dict[str, object] = {}  # what they bound each name to in the kernel
        self._resources: dict[str, Resource] = {}  # those among the values that cannot travel

    def __iter__(self) -> Iterator[Definition]:
        return iter(list(self._cell_ids))

    def add(self, setup: Definition, cell_id: str | None) -> None:
        """Adds one, in place of an earlier run with the same id or, where there are no ids, with the same text."""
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
        if setup := self.of_cell(cell_id):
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
        """Whether one of them bound the name, and the notebook has not bound it again since."""
        return name in self._values and self._values[name] is self._namespace.get(name, ABSENT)

    def release(self, name: str) -> None:
        """Has the name travel from now on, even if it goes back to its first value, since workers lose their own."""
        self._values.pop(name, None)
        self._resources.pop(name, None)

    def release_rebound(self) -> None:
        """Releases each name that the notebook has bound again or deleted. It runs after every cell."""
        for name in [name for name in self._values if not self.owns(name)]:
            self.release(name)

    def resources(self) -> dict[int, Resource]:
        """The values that cannot travel, by the id of the kernel's own."""
        return {id(self._values[name]): each for name, each in self._resources.items() if self.owns(name)}


def _cannot_travel(value: object, setup: Definition) -> bool:
    """Whether some part of the value cannot be pickled. Only the first 100,000 references are followed."""
    from nbsafe.snapshot.pickling.contents import Walk
    from nbsafe.snapshot.pickling.states import Reader

    if is_code(value) or is_plain_data(value):
        return False
    return bool(Walk([value], Reader(setup.owner.session, PLAIN), limit=100_000).errors)
