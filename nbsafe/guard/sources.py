"""The cells that have run: their text as the editor shows it, and which of them defined what."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import time
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import ClassVar, NamedTuple

from nbsafe.analysis.statements import parse_quietly, split_lines
from nbsafe.guard.objects import attributes, is_a

# Cell magics whose body is Python that runs in the notebook's namespace.
_PYTHON_MAGIC = re.compile(r"\s*%%(?:portable|time|timeit|capture|prun)\b")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _without_magics(source: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    return TransformerManager().transform_cell(source)


class Cell:
    """One run of a cell. Everything but its text is worked out only when a diagnostic needs it."""

    def __init__(self, raw: str, count: int | None, cell_id: str | None, is_portable: bool = False) -> None:
        self.raw, self.count, self.cell_id, self.is_portable = raw, count, cell_id, is_portable
        self.stopped_at: int | None = None  # the line at which an error ended it

    @functools.cached_property
    def lines(self) -> list[str]:
        return [line[:-1] for line in split_lines(self.raw)]

    @functools.cached_property
    def header(self) -> int:
        """The number of lines above the body of its cell magics."""
        count = 0
        for number, line in enumerate(self.lines, 1):
            if _PYTHON_MAGIC.match(line):
                count = number
            elif line.strip() and not line.lstrip().startswith("#"):
                break
        return count

    @functools.cached_property
    def tree(self) -> ast.Module:
        """With the editor's line numbers, and looking inside `%%time` and the like."""
        body = self.lines[self.header :]
        blank = next((index for index, line in enumerate(body) if line.strip()), 0)
        for translate in (str, _without_magics):  # IPython's translation is slow, and most cells do not need it
            with contextlib.suppress(SyntaxError, ValueError, RuntimeError):
                return parse_quietly("\n" * (self.header + blank) + translate("\n".join(body[blank:])))
        return ast.Module([], [])

    @functools.cached_property
    def bindings(self) -> dict[str, int]:
        """The line on which it last binds each name."""
        found = {}
        for node in outside_functions(self.tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found[node.name] = node.lineno
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found[node.id] = node.lineno
            elif isinstance(node, ast.alias):
                found[(node.asname or node.name).partition(".")[0]] = node.lineno
        return found

    @functools.cached_property
    def stored_attributes(self) -> set[str]:
        nodes = ast.walk(self.tree)
        return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from outside_functions(child)


class Place(NamedTuple):
    cell: Cell
    line: int


class CellLog:
    active: ClassVar[CellLog | None] = None  # the shell's, while the extension is loaded

    def __init__(self) -> None:
        self.began = time.time()
        self.cells: list[Cell] = []
        self.current: Cell | None = None
        self._files: dict[str, tuple[Cell, str]] = {}

    def start(self, cell: Cell) -> None:
        self.cells.append(cell)
        self.current = cell

    def add_file(self, filename: str, cell: Cell, python: str) -> None:
        """`python` is what IPython compiled under this name: the whole cell, or the body of a magic in it."""
        self._files[filename] = (cell, python)

    def place_of(self, filename: str, line: int) -> Place | None:
        if filename not in self._files:
            return None
        cell, python = self._files[filename]
        return Place(cell, min(line + _lines_dropped(cell, split_lines(python), line), len(cell.lines)))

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


def _lines_dropped(cell: Cell, compiled: list[str], line: int) -> int:
    """IPython drops blank lines at the top of a cell, and a cell magic runs its body as a file of its own."""
    wanted = compiled[line - 1].strip() if 0 < line <= len(compiled) else None
    blank = next((index for index, text in enumerate(cell.lines) if text.strip()), 0)
    if "run_cell_magic(" in compiled[0]:
        return blank
    body = next((index for index, text in enumerate(cell.lines) if index >= cell.header and text.strip()), 0)
    candidates = [dropped for dropped in (blank, body, *range(body)) if 0 < line + dropped <= len(cell.lines)]
    return next((dropped for dropped in candidates if cell.lines[line + dropped - 1].strip() == wanted), blank)
