"""The one `Diagnostic` type, its text form, and the error that carries one when a call is stopped.

The text form has these parts:

    warning[CODE]: message
      --> In [3], line 2                  the location
       |  pool.map(square, data)
       |           ^^^^^^
       = path: task → square              how the call leads to the object at fault
       = note: why it happens             any number of these
       = help: what to do

In `message`, `notes` and `help`, backticks mark code. `help` may also hold blocks of it; see `wording.code_block`.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from nbsafe.diagnostics.catalogue import is_note
from nbsafe.diagnostics.location import Location
from nbsafe.diagnostics.wording import printable, prose_and_code


@dataclass(frozen=True)
class DefinedIn:
    """Another line that a diagnostic is about, such as the one that defines the task."""

    name: str
    cell_id: str | None
    execution_count: int | None
    line: int


@dataclass(frozen=True)
class CellToRun:
    """The cell that made the call, which is to be run again once a fix has been applied."""

    cell_id: str | None
    execution_count: int | None


@dataclass(frozen=True)
class CellToMark(CellToRun):
    """A cell that is to get `%%portable` at its top."""

    source: str  # as it ran, so that the front end can tell whether it has been edited


@dataclass(frozen=True)
class Fix:
    """How to make definitions portable, for JupyterLab's button and for a bare `%portable add`."""

    mark: tuple[CellToMark, ...]  # in the order in which they ran
    rerun: CellToRun | None = None
    add: tuple[str, ...] = ()  # the names to give to `%portable add`
    new_pool: bool = False  # the pool's workers must be replaced as well


@dataclass(frozen=True)
class Diagnostic:
    """One error, warning or note, fully worded. It holds only text and numbers, and none of the user's objects."""

    code: str
    message: str
    path: str
    help: str
    notes: tuple[str, ...] = ()
    location: Location | None = None
    defined_in: tuple[DefinedIn, ...] = ()
    fix: Fix | None = None
    stops_call: bool = False
    # The kernel confirms a diagnostic by this before a button acts on it, so it must not be guessable.
    id: str = field(default_factory=lambda: os.urandom(16).hex(), compare=False)

    @property
    def severity(self) -> Literal["error", "warning", "note"]:
        return "error" if self.stops_call else "note" if is_note(self.code) else "warning"

    def remarks(self) -> list[tuple[str, str]]:
        """The labelled lines between the location and the help."""
        path = [("path", self.path)] if self.path else []
        return [*path, *(("note", note) for note in self.notes)]

    def __str__(self) -> str:
        """The text form."""
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        if self.location:
            lines += [f"  --> {self.location}", *(f"   |  {line}" for line in self.location.underlined())]
        lines += [f"   = {label}: {text}" for label, text in self.remarks()]
        first, *rest = self.help_lines() or [""]
        lines += [f"   = help: {first}", *(f"           {line}" for line in rest)]
        return "\n".join(map(printable, lines))

    def help_lines(self) -> list[str]:
        """The help as plain text, with its blocks of code indented."""
        return [f"    {line}" if is_code else line for is_code, lines in prose_and_code(self.help) for line in lines]


class ParallelCallError(RuntimeError):
    """A parallel call was stopped, because it would hang or because the user wants warnings to be errors.

    It is not a PickleError: PyMC swallows those and goes on with one core.
    """

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    def __str__(self) -> str:
        advice = "\n".join(self.diagnostic.help_lines())
        return f"[{self.diagnostic.code}] {self.diagnostic.message}\nhelp: {advice}"
