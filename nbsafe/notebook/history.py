"""The log of cells: every run in order, the code that IPython compiled for it, and which cell is running now.

It lives in the kernel. The guard reads it to say where a line or a definition is, and `cells.py` to learn whether the
code that IPython is about to run belongs to a portable cell. IPython gives these facts at different moments:

    pre_run_cell                 the text as typed, and the cell's id         `_start` makes a `CellRun`
    CachingCompiler.ast_parse    the Python that it became, and a file name   `_note_code`; the tree goes in `parsed`
    (the AST transformers)       only the tree                                `cells.py` looks it up in `parsed`
    post_run_cell                the error, if any                            `_end`

A magic such as `%%capture` goes through all of that again for its body, inside the cell. That makes no second run.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from IPython.core.compilerop import CachingCompiler

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.marker import SETUP, marker_in
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.settings import NBSafe

_NO_FILE = "<unknown>"


class CellRun(Cell):
    """One run of a cell in this kernel."""

    def __init__(self, raw: str, count: int | None, cell_id: str | None, *, auto: bool) -> None:
        marker = marker_in(raw)
        super().__init__(raw, count, cell_id, auto or (marker is not None and marker.is_valid))
        self.setup = marker is not None and marker.options == (SETUP,)
        self.has_begun_setup = False  # a `%time` inside a set-up cell is not a set-up cell of its own
        self.is_recorded = False  # nbsafe has rewritten some of its code
        self.follows_loading = False  # nbsafe was loaded before it began
        self.lines_added = 0  # marker lines that were put above its code after it ran
        self.expects_code = True  # the next code that IPython parses is the cell's, or the body of a magic in it


class ParsedCode(NamedTuple):
    """Where a tree came from. IPython does not tell its AST transformers."""

    source: str
    filename: str | None  # None for the body of `%time`
    is_whole: bool = True  # else the tree is one statement of the source


class History:
    """One shell's log. It outlives `%reload_ext`. Subshells share a shell, and each runs cells on its own thread."""

    def __init__(self, shell: Any) -> None:
        self.settings = NBSafe(parent=shell)  # its `auto` says whether the next cell is portable without a marker
        self.began = time.time()
        self.cells: list[CellRun] = []
        self.files: dict[str, CellRun] = {}
        self.runs_by_id: dict[str, CellRun] = {}  # the latest run of each cell that is still in the notebook
        self.parsed: weakref.WeakKeyDictionary[ast.AST, ParsedCode] = weakref.WeakKeyDictionary()
        self.before_run: list[Callable[[CellRun], object]] = []  # called once a cell's code has its file name
        self.when_deleted: Callable[[str], None] = lambda cell_id: None  # for a cell that had run
        self._running: dict[int, CellRun] = {}  # by thread
        self._shell = shell
        self._next_count: int = shell.execution_count  # versions of IPython advance theirs at different moments

    @property
    def current(self) -> CellRun | None:
        """The cell that this thread is running."""
        return self._running.get(get_ident())

    @property
    def running(self) -> CellRun | None:
        """The cell on whose behalf this thread is probably working. None if no cell is running.

        That is `current`; or, on a thread that is no shell's, such as a pool's, the cell that has been running longest.
        """
        return self.current or next(iter(self._running.copy().values()), None)

    def install(self, patches: Patches) -> None:
        """Logs the cells that have run so far, and starts to follow the rest."""
        self._running.clear()
        with surviving("reading the cells that ran before nbsafe was loaded"):
            self._catch_up()
        parse = CachingCompiler.ast_parse

        # No event gives a cell's file name. The class is patched because `%run script.ipy` makes its own compiler.
        def ast_parse(compiler: Any, source: str, filename: str = _NO_FILE, *rest: Any, **named: Any) -> Any:
            with surviving("reading a cell"):
                self._note_code(filename, source)
            tree = parse(compiler, source, filename, *rest, **named)
            if sys._getframe(1).f_code.co_name != "timeit":  # its body runs as a function, and is left as it is
                self.parsed[tree] = ParsedCode(source, None if filename == _NO_FILE else filename)
            return tree

        patches.set_attribute(CachingCompiler, "ast_parse", ast_parse)
        listen(patches, self._shell, "pre_run_cell", self._start)
        listen(patches, self._shell, "post_run_cell", self._end)

    def add_file(self, run: CellRun, filename: str, python: str) -> None:
        """Notes that this Python, compiled under this file name, is a part of that run."""
        run.files[filename] = python
        self.files[filename] = run

    def _catch_up(self) -> None:
        """Logs the cells that ran while nbsafe was not loaded, from IPython's own history."""
        known = {(run.count, run.raw.rstrip("\n")): run for run in self.cells}
        run = None
        for count, raw in enumerate(self._shell.history_manager.input_hist_raw):
            if (run := known.get((count, raw))) is None and raw:
                run = CellRun(raw, count, None, auto=False)
                self.cells.append(run)
                for filename in set(self._files_of(count, raw)) - self.files.keys():
                    self.add_file(run, filename, "".join(linecache.getlines(filename)))
        # `%load_ext` is usually run by a cell, whose `pre_run_cell` has passed. That is the last, and the running one.
        if run and _depth():
            run.expects_code = False
            self._enter(run)

    def _files_of(self, count: int, raw: str) -> list[str]:
        """The file names that IPython gave to the code of an earlier cell."""
        compiler = self._shell.compile
        if (known := getattr(compiler, "_filename_map", None)) is not None:  # private, and new in IPython 8
            return [filename for filename, number in known.items() if number == count]
        # Before that the name is worked out again. The history drops the newlines that end a cell.
        texts = [raw + "\n" * newlines for newlines in range(4)]
        names = (compiler.get_code_name(text, self._shell.transform_cell(text), count) for text in texts)
        return [name for name in dict.fromkeys(names) if name in linecache.cache]

    def _enter(self, run: CellRun) -> None:
        """Makes the run this thread's current one, and the latest of its cell.

        With its request to run a cell, JupyterLab sends the cell's id and those of the cells that have been deleted.
        Colab sends an id too. Other front ends send neither.
        """
        metadata = (getattr(self._shell, "parent_header", None) or {}).get("metadata") or {}
        run.cell_id = run.cell_id or metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        run.thread = get_ident()
        self._running[run.thread] = run
        with surviving("noting deleted cells"):
            for deleted in self.runs_by_id.keys() & set(metadata.get("deletedCells") or ()) - {run.cell_id}:
                del self.runs_by_id[deleted]
                self.when_deleted(deleted)
        if run.cell_id:
            self.runs_by_id[run.cell_id] = run

    def _start(self, info: Any) -> None:
        """Logs a cell that is about to run. IPython calls this before it compiles the cell."""
        if _depth() > 1:
            # A magic such as `%%capture` runs its body as a cell, and `%run` may run text from elsewhere.
            if self.current is not None:
                self.current.expects_code = info.raw_cell.strip() in self.current.raw
            return
        count = self._next_count if info.store_history else None
        if count is not None:
            self._next_count += 1  # for a subshell that starts a cell before this one ends
        run = CellRun(info.raw_cell, count, getattr(info, "cell_id", None), auto=self.settings.auto)
        run.follows_loading = True
        self.cells.append(run)
        self._enter(run)

    def _note_code(self, filename: str, python: str) -> None:
        """Logs some code that IPython is about to parse, if it is part of the running cell."""
        run = self.current
        if run is None or not run.expects_code or filename == _NO_FILE:
            return
        run.expects_code, is_first = False, not run.files
        self.add_file(run, filename, python)
        if is_first:
            for action in self.before_run:
                action(run)

    def _end(self, result: Any) -> None:
        """Logs that the cell has ended, and at which line if it failed."""
        if _depth():
            return  # it was only a magic's body
        run = self._running.pop(get_ident(), None)
        self._next_count = self._shell.execution_count
        if run is not None and result is not None:  # there is no result if the cell was cancelled
            with surviving("noting where a cell stopped"):
                run.stopped_at = 0 if result.error_before_exec is not None else _line_of(result.error_in_exec, run)


def _line_of(error: BaseException | None, run: CellRun) -> int | None:
    """The editor's line of the top-level statement that raised the error. None without an error in the cell's code."""
    for frame, line in traceback.walk_tb(None if error is None else error.__traceback__):
        if frame.f_code.co_filename in run.files:
            return run.line_in_editor(frame.f_code.co_filename, line)
    return None


def listen(patches: Patches, shell: Any, event: str, callback: Callable[..., object]) -> None:
    """Registers a callback for one of IPython's events, until `patches` is undone."""
    shell.events.register(event, callback)
    patches.on_undo(lambda: shell.events.unregister(event, callback))


def _depth() -> int:
    """How many cells this thread is running, one inside another as under `%%capture`.

    It is read from the stack, since IPython's events do not come in pairs when a cell is empty or interrupted.
    """
    return sum(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(sys._getframe()))


@functools.cache
def history_of(shell: Any) -> History:
    """The shell's log, which is made at the first call and kept from then on."""
    return History(shell)
