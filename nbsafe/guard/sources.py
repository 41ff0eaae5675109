"""Where in the notebook a piece of code, or a name, comes from."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.guard.cell_log import CellLog
from nbsafe.guard.objects import attributes, is_a


class Place(NamedTuple):
    cell: Cell
    line: int


class Sources:
    def __init__(self, log: CellLog) -> None:
        self._log = log
        self.began = log.began

    @property
    def cells(self) -> Sequence[Cell]:
        return self._log.cells

    @property
    def current(self) -> Cell | None:
        return self._log.running

    def has_file(self, filename: str) -> bool:
        return filename in self._log.files

    def place_of(self, filename: str, line: int) -> Place | None:
        cell = self._log.files.get(filename)
        return None if cell is None else Place(cell, cell.line_in_editor(filename, line))

    def place_of_code(self, code: CodeType) -> Place | None:
        return self.place_of(code.co_filename, code.co_firstlineno)

    def binding_of(self, name: str) -> Place | None:
        """The latest cell that binds `name`."""
        for cell in reversed(self.cells):
            if name in cell.raw and name in cell.bindings:
                line = cell.bindings[name]
                if cell.stopped_at is None or line < cell.stopped_at:
                    return Place(cell, line)
        return None

    def definition_of(self, obj: object, name: str | None) -> Place | None:
        """The cell that made `obj`, which the notebook calls `name`."""
        members = attributes(obj).values() if is_a(obj, type) else [obj]
        own = f"{obj.__qualname__}." if is_a(obj, type) else ""
        functions = (each for each in members if type(each) is FunctionType and each.__qualname__.startswith(own))
        made = next(filter(None, (self.place_of_code(function.__code__) for function in functions)), None)
        if made and name in made.cell.bindings:
            return Place(made.cell, made.cell.bindings[name])
        return (self.binding_of(name) if name else None) or made
