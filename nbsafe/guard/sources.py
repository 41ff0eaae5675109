"""Finds the cell and line of a running frame, a function, a class or a name, in the kernel's log of cells."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.objects import is_a, own_name, variable_of
from nbsafe.hooks.state import InheritedState

_TIMED_BODIES = ("<timed exec>", "<timed eval>", "<magic-timeit>")  # the file names that IPython gives them


class CellLog(Protocol):
    """What the guard needs of the log of cells, which belongs to a layer above it."""

    began: float
    cells: list[Any]
    files: dict[str, Any]

    @property
    def running(self) -> Cell | None: ...


class CellLine(NamedTuple):
    """A place in the notebook."""

    cell: Cell
    line: int  # from 1, as the editor shows it

    def __str__(self) -> str:
        return f"{cell_label(self.cell.count)}, line {self.line}"

    def statement(self, *, with_body: bool = False) -> range:
        """The lines of the innermost statement here, with its decorators.

        Of a `with`, `for` or `def`, those are only the lines above its body, unless `with_body`.
        """
        spans = []
        for node in ast.walk(self.cell.tree):
            if isinstance(node, ast.stmt):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                body = None if with_body else getattr(node, "body", None)
                last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or first
                spans += [(first, last)] if first <= self.line <= last else []
        first, last = max(spans, default=(self.line, self.line))
        return range(first, last + 1)


class Sources:
    """Questions about the cells that have run, oldest first. Without a log, as in a script, there are no cells."""

    def __init__(self, log: CellLog | None = None) -> None:
        self._log = log
        self.cells: Sequence[Cell] = log.cells if log else ()
        self.began = log.began if log else float("inf")  # when nbsafe was loaded, as `time.time` gives it

    @property
    def current(self) -> Cell | None:
        """The cell that is running."""
        return self._log.running if self._log else None

    def line_of(self, filename: str, line: int) -> CellLine | None:
        """The editor's line for a line of compiled code. None if no cell was compiled under that file name."""
        cell = self._log.files.get(filename) if self._log else None
        return None if cell is None else CellLine(cell, cell.line_in_editor(filename, line))

    def lines_on_stack(self, frame: FrameType | None) -> list[CellLine]:
        """The notebook's lines on a stack, innermost first. It is empty if no cell's code is on that stack.

        `%%time` and `%%timeit` compile their body under a file name that belongs to no cell, and count from its first
        line with text. Such a frame is taken to be in the running cell.
        """
        found, cell = [], self.current
        while frame is not None:
            code, line = frame.f_code, frame.f_lineno or 1
            is_timed = code.co_filename in _TIMED_BODIES and code.co_name in ("<module>", "inner")
            if place := self.line_of(code.co_filename, line):
                found.append(place)
            elif is_timed and cell and "%%time" in "".join(cell.lines[: cell.header]):
                first = next(index for index, text in enumerate(cell.lines) if index >= cell.header and text.strip())
                found.append(CellLine(cell, min(first + line, len(cell.lines))))
            frame = frame.f_back
        return found

    def binding_of(self, name: str) -> CellLine | None:
        """The latest line that bound `name`, leaving out those that an error kept from running."""
        cells = (cell for cell in reversed(self.cells) if name and cell.has_bound(name))
        return next((CellLine(cell, cell.bindings[name]) for cell in cells), None)

    def definition_of(self, obj: object) -> CellLine | None:
        """The statement that made a function or class. For a method or a local one, that is the statement around it.

        Its code says best which cell that was, since the name may have been bound again. A class has no code, so that
        of its own methods is used. Failing that, it is the latest line that bound the name.
        """
        qualified, made = own_name(obj), None
        name = variable_of(obj) or qualified.partition(".")[0]
        for function in list(vars(obj).values()) if is_a(obj, type) else [obj]:
            if type(function) is FunctionType and function.__qualname__.startswith(qualified):
                made = made or self.line_of(function.__code__.co_filename, function.__code__.co_firstlineno)
        if made and name in made.cell.bindings:
            return CellLine(made.cell, made.cell.bindings[name])
        if "<" in qualified:  # a lambda or a local definition is where its code is, whichever variable holds it
            return made or self.binding_of(qualified.partition(".")[0])
        return self.binding_of(name) or made


class ShellSources(InheritedState):
    """Holds the shell's `Sources` for `nbsafe.check`, which is given nothing but an object."""

    def __init__(self) -> None:
        self.sources = Sources()
