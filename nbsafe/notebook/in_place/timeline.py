"""The statements that have run in the notebook's own scope, in order."""

from __future__ import annotations

import ast
import functools
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import CO_OPTIMIZED
from types import CodeType

from IPython.core.inputtransformer2 import TransformerManager

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.text import split_lines
from nbsafe.diagnostics.location import cell_label
from nbsafe.notebook.history import CellRun, History

TIMED = "<timed exec>"  # the file name under which `%%time` compiles its body
_RUNS_UNSEEN_CODE = frozenset({"prun", "reset", "reset_selective", "run", "store", "xdel"})
_LOADS_NBSAFE = re.compile(r"^\s*%(?:re)?load_ext\s+nbsafe\b", re.MULTILINE)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass(eq=False)
class Source:
    """What IPython compiled as one file: a cell, or the body of a magic in it."""

    cell: CellRun
    filename: str
    text: str

    @property
    def is_watched(self) -> bool:
        """Whether nbsafe was loaded before it began."""
        return self.cell.was_watched and not _LOADS_NBSAFE.search(self.cell.raw)

    @functools.cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)


@dataclass(eq=False)
class Step:
    """One statement. Of an `if`, a loop and the like it is the heading, and the statements inside are steps too."""

    source: Source
    node: ast.stmt
    line: int  # in the editor
    index: int
    earliest: int  # the first step that may have run after it: itself, or the start of the loop around it
    blocks: tuple[int, ...]  # the ids of the blocks around it
    has_surely_run: bool

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        """All of it but the steps inside it."""
        return [self.node] if isinstance(self.node, statements.SCOPES) else list(_heading(self.node))

    @functools.cached_property
    def binds(self) -> frozenset[str]:
        """The names that it binds or deletes."""
        if isinstance(self.node, statements.SCOPES):
            return frozenset([self.node.name])
        if isinstance(self.node, ast.AnnAssign) and not self.node.value:
            return frozenset()
        names = {name for part in self.parts for name in statements.bound_names(part)}  # type: ignore[arg-type]
        for node in self.nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                names.add(node.id)
            elif isinstance(node, ast.pattern):
                names.update(filter(None, [getattr(node, "name", None), getattr(node, "rest", None)]))
        magic, arguments = magic_of(self.node)
        return frozenset(names.union(arguments[0].split() if magic == "capture" else ()))

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for part in self.parts for node in ast.walk(part)]

    @functools.cached_property
    def hides_code(self) -> bool:
        """It may bind any name, by code that the log does not have."""
        if isinstance(self.node, statements.SCOPES):
            return False
        return magic_of(self.node)[0] in _RUNS_UNSEEN_CODE or any(map(_binds_any_name, self.nodes))

    @property
    def is_heading(self) -> bool:
        """A loop's heading may run and bind nothing."""
        return bool(_blocks_of(self.node))

    @property
    def first_line(self) -> int:
        """In its source, as Python counts it for a code object."""
        return min(each.lineno for each in (self.node, *getattr(self.node, "decorator_list", ())))

    @property
    def lines(self) -> range:
        return range(self.first_line, (self.node.end_lineno or self.node.lineno) + 1)

    @property
    def text(self) -> str:
        return statements.source_of(self.node, self.source.lines)[1]

    @property
    def place(self) -> str:
        return f"{cell_label(self.source.cell.count)}, line {self.line}"

    def holds(self, code: CodeType) -> bool:
        if code.co_filename != self.source.filename or code.co_firstlineno not in self.lines:
            return False
        is_annotations = code.co_name == "__annotate__"  # from Python 3.14, they are compiled as a function
        return is_annotations or (code.co_name, code.co_firstlineno) in self._functions

    @functools.cached_property
    def _functions(self) -> set[tuple[str, int]]:
        return {code_place(node) for node in self.nodes if isinstance(node, (*statements.FUNCTIONS, ast.Lambda))}

    def has_run_before(self, later: Step) -> bool:
        """Whether it must have run, given that `later` has."""
        leads_there = self.source is later.source and later.blocks[: len(self.blocks)] == self.blocks
        return (self.has_surely_run or leads_there) and not self.is_heading


class Timeline:
    def __init__(self, history: History) -> None:
        self.steps: list[Step] = []
        self._history = history
        self._binders: dict[str, list[Step]] = {}
        self._by_file: dict[str, list[Step]] = {}
        frames = traceback.walk_stack(sys._getframe())
        self._running = {f.f_code.co_filename: line for f, line in frames if not f.f_code.co_flags & CO_OPTIMIZED}
        by_text = {cell.raw: cell.files for cell in history.cells if cell.files}  # for repeats from before the log
        for cell in list(history.cells):
            for filename, text in (cell.files or by_text.get(cell.raw, {})).items():
                self._read(Source(cell, filename, text))

    def cell_numbered(self, count: int | None) -> CellRun | None:
        return next((cell for cell in reversed(self._history.cells) if count is not None and cell.count == count), None)

    def binders_of(self, name: str) -> list[Step]:
        return self._binders.get(name, [])

    def steps_holding(self, code: CodeType) -> list[Step]:
        """One for each run of its cell, since a kernel names a cell's file after its text."""
        return [step for step in self._by_file.get(code.co_filename, ()) if step.holds(code)]

    def hiding_code(self, start: int, end: int | None = None) -> Step | None:
        return next((step for step in self.steps[start:end] if step.hides_code), None)

    def _read(self, source: Source, within: Step | None = None) -> None:
        try:
            body = statements.parse_quietly(source.text).body
        except (SyntaxError, ValueError):
            return  # so none of it ran
        cell = source.cell
        reached = self._running.get(source.filename) if cell is self._history.current else None
        for statement in body:
            first, last = (self._line(source, line, within) for line in (statement.lineno, statement.end_lineno or 0))
            if (reached and statement.lineno > reached) or (cell.stopped_at is not None and first > cell.stopped_at):
                break
            is_cut_short = (cell.stopped_at is not None and last >= cell.stopped_at) or (
                reached is not None and (statement.end_lineno or 0) >= reached
            )
            is_sure = (within.has_surely_run if within else cell.was_watched) and not is_cut_short
            self._add(source, statement, within, (), None, is_sure)

    def _add(
        self,
        source: Source,
        node: ast.stmt,
        within: Step | None,
        blocks: tuple[int, ...],
        loop: int | None,
        is_sure: bool,
    ) -> None:
        index = len(self.steps)
        loop = within.earliest if within and within.earliest < within.index and loop is None else loop
        line = self._line(source, node.lineno, within)
        step = Step(source, node, line, index, index if loop is None else loop, blocks, is_sure)
        self.steps.append(step)
        self._by_file.setdefault(source.filename, []).append(step)
        for name in step.binds:
            self._binders.setdefault(name, []).append(step)
        inner_loop = index if loop is None and isinstance(node, _LOOPS) else loop
        for block in _blocks_of(node):
            for inner in block:
                self._add(source, inner, within, (*blocks, id(block)), inner_loop, False)
        magic, arguments = magic_of(node)
        if magic == "time":
            body = TransformerManager().transform_cell(arguments[-1])
            self._read(Source(source.cell, TIMED, body), step)

    def _line(self, source: Source, line: int, within: Step | None) -> int:
        if within:
            is_cell_magic = len(magic_of(within.node)[1]) > 1
            return max(source.cell.header, within.line) + line if is_cell_magic else within.line
        return source.cell.line_in_editor(source.filename, line) if source.cell.files else line


def code_place(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> tuple[str, int]:
    """The `co_name` and `co_firstlineno` of the code that it compiles to."""
    return getattr(node, "name", "<lambda>"), min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def magic_of(node: ast.stmt) -> tuple[str, list[str]]:
    """The name and the texts of the magic that IPython translated into this statement, if any."""
    call = getattr(node, "value", None)
    if not (isinstance(call, ast.Call) and re.fullmatch(r"run_(line|cell)_magic", getattr(call.func, "attr", ""))):
        return "", []
    texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return (texts[0], texts[1:]) if len(texts) > 1 else ("", [])


def _blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, statements.SCOPES):
        return []
    holders = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    blocks = (getattr(each, field, []) for each in holders for field in ("body", "orelse", "finalbody"))
    return [block for block in blocks if block]


def _heading(node: ast.stmt) -> Iterator[ast.AST]:
    if not _blocks_of(node):
        yield node
        return
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from (each for each in ast.iter_child_nodes(child) if not isinstance(each, ast.stmt))
        elif not isinstance(child, ast.stmt):
            yield child


def _binds_any_name(node: ast.AST) -> bool:
    """As `exec(text)`, `globals()[name] = value` and `globals().update(...)` do."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _is_the_namespace(node.value)
    if isinstance(node, ast.Attribute):
        return node.attr in ("update", "pop", "setdefault") and _is_the_namespace(node.value)
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "exec"


def _is_the_namespace(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", "") in ("globals", "locals", "vars")
    )
