"""The one Diagnostic type. In `message`, `notes` and `help`, backticks mark code."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from nbsafe.diagnostics.catalogue import CODES, Severity


def cell_label(execution_count: int | None) -> str:
    return "a cell" if execution_count is None else f"In [{execution_count}]"


@dataclass(frozen=True)
class Location:
    """Lines start at 1 in the editor's text. Columns start at 0 and count code points."""

    cell_id: str | None
    execution_count: int | None
    line: int
    column: int
    end_line: int
    end_column: int
    source_line: str


@dataclass(frozen=True)
class DefinedIn:
    name: str
    cell_id: str | None
    execution_count: int | None
    line: int


@dataclass(frozen=True)
class CellToRun:
    cell_id: str | None
    execution_count: int | None


@dataclass(frozen=True)
class CellToMark(CellToRun):
    source: str


@dataclass(frozen=True)
class Fix:
    mark: tuple[CellToMark, ...]  # in the order in which they ran
    rerun: CellToRun | None = None
    remake: tuple[str, ...] = ()  # variables that hold objects made from the old class or function


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    path: str
    help: str
    notes: tuple[str, ...] = ()
    location: Location | None = None
    defined_in: tuple[DefinedIn, ...] = ()
    fix: Fix | None = None
    stops_call: bool = False
    id: str = field(default_factory=lambda: os.urandom(16).hex(), compare=False)

    @property
    def severity(self) -> Severity:
        return "error" if self.stops_call else CODES[self.code].severity

    def __str__(self) -> str:
        from nbsafe.diagnostics.forms import as_text

        return as_text(self)


class ParallelCallError(RuntimeError):
    """A parallel call was stopped. Not a PickleError: PyMC swallows those and goes on with one core."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    def __str__(self) -> str:
        return f"[{self.diagnostic.code}] {self.diagnostic.message}\nhelp: {self.diagnostic.help}"
