"""The one Diagnostic type. In `message`, `notes` and `help`, backticks mark code."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from nbsafe.diagnostics.catalogue import CODES, Severity
from nbsafe.diagnostics.location import Location
from nbsafe.diagnostics.wording import printable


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
    add: tuple[str, ...] = ()  # the names to give to `%portable add`
    new_pool: bool = False  # the pool's workers must be replaced as well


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

    def remarks(self) -> list[tuple[str, str]]:
        path = [("path", self.path)] if self.path else []
        return [*path, *(("note", note) for note in self.notes), ("help", self.help)]

    def __str__(self) -> str:
        """The text form."""
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        if self.location:
            lines += [f"  --> {self.location}", *(f"   |  {line}" for line in self.location.underlined())]
        lines += [f"   = {label}: {text}" for label, text in self.remarks()]
        return "\n".join(map(printable, lines))


class ParallelCallError(RuntimeError):
    """A parallel call was stopped. Not a PickleError: PyMC swallows those and goes on with one core."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    def __str__(self) -> str:
        return f"[{self.diagnostic.code}] {self.diagnostic.message}\nhelp: {self.diagnostic.help}"
