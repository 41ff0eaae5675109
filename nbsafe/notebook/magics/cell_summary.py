"""What one run of a cell has left portable, for its tooltip and for `%portable`."""

from __future__ import annotations

import ast
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.sources import Sources
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.magics.taken_along import TakenAlong
from nbsafe.notebook.variables import travels_as_code
from nbsafe.snapshot.sending.origin import Origin


class CellSummary:
    def __init__(self, run: CellRun, history: History, origin: Origin) -> None:
        self._run, self._origin, self._sources = run, origin, Sources(history)
        self.portable: dict[str, object] = {}  # the names that still mean what it made
        self.lost: dict[str, str] = {}  # its other definitions, each with a sentence that says why
        self.setup = next((each for each in origin.setups if run.setup and each.cell == cell_label(run.count)), None)
        for name, line in sorted(run.bindings.items(), key=lambda item: item[1]):
            if run.stopped_at is None or line < run.stopped_at:
                self._sort(name)

    def _sort(self, name: str) -> None:
        value, place = self._origin.namespace.get(name, ABSENT), self._sources.binding_of(name)
        is_latest = place is not None and place.cell is self._run
        if is_latest and travels_as_code(value):
            self.portable[name] = value
        elif name not in self._defined():
            return
        elif value is ABSENT:
            self.lost[name] = f"`{name}` has been deleted since."
        elif place is not None and not is_latest:
            marked = "" if place.cell.portable or travels_as_code(value) else ", which is not portable"
            self.lost[name] = f"`{name}` was replaced by {cell_label(place.cell.count)}{marked}."
        elif callable(value) and not self._run.portable:
            self.lost[name] = f"`{name}` is not portable yet: `%portable add {name}` makes it so, or says why not."

    def _defined(self) -> set[str]:
        members = [each for block in statements.blocks(self._run.tree.body) for each in block]
        lambdas = [each for each in members if isinstance(getattr(each, "value", None), ast.Lambda)]
        return {statements.name_of(each) for each in members if isinstance(each, statements.SCOPES) or each in lambdas}

    @property
    def failure(self) -> str | None:
        stopped_at = self._run.stopped_at
        if stopped_at is None:
            return None
        if self._run.setup:
            return "failed, so workers do not run it."
        return (
            f"failed on line {stopped_at}, so what it defines from there on is missing."
            if stopped_at
            else ("failed before any of it ran.")
        )

    def as_json(self) -> dict[str, Any]:
        """labextension/src/kernel.ts has the type."""
        senders = [registry.definition_of(value) or value for value in self.portable.values()]
        modules = {each.recipe.module for each in senders if isinstance(each, Definition)}
        taken = TakenAlong(self._origin).by(senders, read_by_setup(self.setup) if self.setup else ())
        return {
            "source": self._run.raw,
            "module": modules.pop() if len(modules) == 1 else None,
            "definitions": list(dict.fromkeys([*self.portable, *(self.setup.recipe.binds if self.setup else ())])),
            "globals": [{"name": name, "size": size} for name, size in taken.items()],
            "remarks": [*([f"Its last run {self.failure}"] if self.failure else []), *self.lost.values()],
        }


def read_by_setup(setup: Definition) -> list[str]:
    return [name for name in setup.recipe.inputs if isinstance(name, str)]
