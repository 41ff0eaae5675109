"""The set-up cells that every worker runs, and the names for which workers therefore have their own values."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions.parts import ABSENT, is_code, is_plain_data
from nbsafe.definitions.registry import Definition


class Setups:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._cell_ids: dict[Definition, str | None] = {}  # in the order in which they ran
        self._values: dict[str, object] = {}

    def __iter__(self) -> Iterator[Definition]:
        return iter(list(self._cell_ids))

    def add(self, setup: Definition, cell_id: str | None) -> None:
        """It replaces an earlier run of its cell. Without ids that is a guess; in doubt both run, as they did here."""
        self.remove_cell(cell_id)
        for old in [old for old, old_id in self._cell_ids.items() if not (cell_id and old_id)]:
            likeness = difflib.SequenceMatcher(None, _words(old), _words(setup), autojunk=False).ratio()
            binds_the_same = set(old.recipe.binds) <= set(setup.recipe.binds)
            if binds_the_same and likeness >= 0.75:
                self._remove(old)
            elif likeness >= 0.5 or (binds_the_same and old.recipe.binds):
                old.recipe = old.recipe._replace(may_fail=True)
        self._cell_ids[setup] = cell_id
        self._values.update({name: self._namespace[name] for name in setup.recipe.binds})

    def remove_cell(self, cell_id: str | None) -> None:
        for setup in [setup for setup, its_id in self._cell_ids.items() if cell_id and its_id == cell_id]:
            self._remove(setup)

    def _remove(self, setup: Definition) -> None:
        del self._cell_ids[setup]
        for name in set(setup.recipe.binds).difference(*(other.recipe.binds for other in self)):
            self.release(name)

    def clear(self) -> None:
        self._cell_ids.clear()
        self._values.clear()

    def owns(self, name: str) -> bool:
        """One of them bound it, and the notebook has not bound it again since."""
        return name in self._values and self._values[name] is self._namespace.get(name, ABSENT)

    def release(self, name: str) -> None:
        """For good, even if the name goes back to its first value: workers no longer have their own."""
        self._values.pop(name, None)

    def release_rebound(self) -> None:
        self._values = {name: value for name, value in self._values.items() if self.owns(name)}

    def resources(self) -> dict[int, tuple[Definition, str]]:
        """By id: the connections and the like that each worker has made for itself, and under which names."""
        bound = [(self._values[name], setup, name) for setup in self for name in setup.recipe.binds if self.owns(name)]
        return {
            id(value): (setup, name) for value, setup, name in bound if not is_code(value) and not is_plain_data(value)
        }


def _words(setup: Definition) -> list[str]:
    return re.findall(r"\w+", re.sub(r"#.*", "", setup.source))
