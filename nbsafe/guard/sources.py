"""Finds the cell and line that a function, a class or a name came from, in the kernel's log of cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple, Protocol

from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.objects import attributes, is_a
from nbsafe.hooks.state import InheritedState


class CellLog(Protocol):
    """What the guard needs of the log of cells, which belongs to a layer above it."""

    @property
    def began(self) -> float: ...
    @property
    def cells(self) -> Sequence[Cell]: ...
    @property
    def files(self) -> Mapping[str, Cell]: ...
    @property
    def running(self) -> Cell | None: ...


class _NoCells(NamedTuple):
    """An empty log, for a process in which the extension has not been loaded."""

    began: float = float("inf")
    cells: Sequence[Cell] = ()
    files: Mapping[str, Cell] = {}
    running: Cell | None = None


class ShellLog(InheritedState):
    """Holds the shell's log for `nbsafe.check`, which is given nothing but an object. A script has no cells."""

    def __init__(self) -> None:
        self.log: CellLog = _NoCells()


class CellLine(NamedTuple):
    cell: Cell
    line: int  # from 1, as the editor shows it

    def __str__(self) -> str:
        return f"{cell_label(self.cell.count)}, line {self.line}"


class Sources:
    """Questions about the cells that have run, oldest first, and about the one that is running."""

    def __init__(self, log: CellLog) -> None:
        self._log = log
        self.began = log.began  # when nbsafe was loaded, as `time.time` gives it

    @property
    def cells(self) -> Sequence[Cell]:
        return self._log.cells

    @property
    def current(self) -> Cell | None:
        return self._log.running

    def place_of(self, filename: str, line: int) -> CellLine | None:
        """The editor's line for a line of compiled code. None if no cell was compiled under that file name."""
        cell = self._log.files.get(filename)
        return None if cell is None else CellLine(cell, cell.line_in_editor(filename, line))

    def place_of_code(self, code: CodeType) -> CellLine | None:
        return self.place_of(code.co_filename, code.co_firstlineno)

    def binding_of(self, name: str) -> CellLine | None:
        """The latest line that bound `name`, leaving out those that an error kept from running."""
        for cell in reversed(self.cells):
            if name in cell.raw and name in cell.bindings:  # the first test spares parsing most cells
                line = cell.bindings[name]
                if cell.stopped_at is None or line < cell.stopped_at:
                    return CellLine(cell, line)
        return None

    def definition_of(self, obj: object, name: str | None) -> CellLine | None:
        """The statement that made the function or class `obj`, which the notebook calls `name`. None if it is unknown.

        Its code says best which cell that was, since the name may have been bound again. A class has no code, so that
        of its own methods is used. Failing that, it is the latest line that bound the name.
        """
        if is_a(obj, type):
            members = [each for each in attributes(obj).values() if type(each) is FunctionType]
            functions = [each for each in members if each.__qualname__.startswith(f"{obj.__qualname__}.")]
        else:
            functions = [obj] if type(obj) is FunctionType else []
        made = next(filter(None, (self.place_of_code(function.__code__) for function in functions)), None)
        if made and name in made.cell.bindings:
            return CellLine(made.cell, made.cell.bindings[name])
        return (self.binding_of(name) if name else None) or made
