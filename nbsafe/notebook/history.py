"""The one log of cells: every run in order, what IPython compiled for it, and which is running in each shell."""

from __future__ import annotations

import linecache
import sys
import time
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.marker import SETUP, marker_in
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class CellRun(Cell):
    def __init__(self, raw: str, count: int | None, cell_id: str | None, *, auto: bool) -> None:
        marker = marker_in(raw)
        super().__init__(raw, count, cell_id, auto or (marker is not None and marker.is_valid))
        self.setup = marker is not None and marker.options == (SETUP,)
        self.has_begun_setup = False
        self.was_watched = False  # else it ended while nbsafe was not loaded, and `stopped_at` is unknown


class History:
    """Outlives `%reload_ext`. Subshells share one IPython shell, and each runs its cells on a thread of its own."""

    def __init__(self, shell: Any) -> None:
        self.auto = False
        self.began = time.time()
        self.cells: list[CellRun] = []
        self.files: dict[str, CellRun] = {}
        self.runs_by_id: dict[str, CellRun] = {}
        self.before_run: list[Callable[[CellRun], object]] = []  # called once a cell's code has its file name
        self._running: dict[int, CellRun] = {}  # by thread
        self._shell = shell
        self._next_count: int = shell.execution_count  # versions of IPython advance theirs at different moments

    @property
    def current(self) -> CellRun | None:
        """The cell that this thread is running."""
        return self._running.get(get_ident())

    @property
    def running(self) -> CellRun | None:
        """The same; or, on a thread that is no shell's, such as a pool's, the cell that has been running longest."""
        return self.current or next(iter(self._running.copy().values()), None)

    def install(self, patches: Patches) -> None:
        self._running.clear()
        with surviving("reading the cells that ran before nbsafe was loaded"):
            self._catch_up()
        cache = self._shell.compile.cache

        def name_code(python: str, number: int = 0, raw_code: str | None = None) -> Any:
            filename = cache(python, number, raw_code=raw_code)
            with surviving("reading a cell"):
                self._compiling(filename, python, raw_code or python)
            return filename

        patches.set_attribute(self._shell.compile, "cache", name_code)
        patches.add(self._shell.events.callbacks["pre_run_cell"], self._start)
        patches.add(self._shell.events.callbacks["post_run_cell"], self._end)

    def _catch_up(self) -> None:
        known = {(run.count, run.raw.rstrip("\n")): run for run in self.cells}
        runs: dict[int, CellRun] = {}
        for count, raw in enumerate(self._shell.history_manager.input_hist_raw):
            if raw:
                runs[count] = known.get((count, raw)) or self._add(CellRun(raw, count, None, auto=False))
        if runs and Nesting.here().depth:  # the cell that is loading nbsafe
            loading = runs[max(runs)]
            loading.cell_id = loading.cell_id or self._requested_cell_id()
            self._enter(loading)
        for count, run in runs.items():
            for filename in [name for name in self._files_of(count, run.raw) if name not in self.files]:
                self._add_file(run, filename, "".join(linecache.getlines(filename)))

    def _files_of(self, count: int, raw: str) -> list[str]:
        """Without these, a definition from an earlier cell is found by its name instead of by its code."""
        compiler = self._shell.compile
        if (known := getattr(compiler, "_filename_map", None)) is not None:  # private, and new in IPython 8
            return [filename for filename, number in known.items() if number == count]
        # Before that the name is worked out again. The history drops the newlines that end a cell.
        texts = [raw + "\n" * newlines for newlines in range(4)]
        names = (compiler.get_code_name(text, self._shell.transform_cell(text), count) for text in texts)
        return [name for name in dict.fromkeys(names) if name in linecache.cache]

    def _requested_cell_id(self) -> str | None:
        request = getattr(self._shell, "parent_header", None) or {}
        metadata = request.get("metadata", {})
        cell_id: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        return cell_id

    def _add(self, run: CellRun) -> CellRun:
        self.cells.append(run)
        return run

    def _add_file(self, run: CellRun, filename: str, python: str) -> None:
        run.files[filename] = python
        self.files[filename] = run

    def _enter(self, run: CellRun) -> None:
        run.thread, run.was_watched = get_ident(), True
        self._running[run.thread] = run
        if run.cell_id:
            self.runs_by_id[run.cell_id] = run

    def _start(self, info: Any) -> None:
        if Nesting.here().depth > 1:
            return  # a magic such as `%%capture` is running its body, which is part of the same cell
        cell_id = getattr(info, "cell_id", None) or self._requested_cell_id()
        count = self._next_count if info.store_history else None
        self._next_count += count is not None  # for a subshell that starts a cell before this one ends
        self._enter(self._add(CellRun(info.raw_cell, count, cell_id, auto=self.auto)))

    def _compiling(self, filename: str, python: str, raw: str) -> None:
        run = self.current
        if run is None or raw.strip() not in run.raw:
            return
        is_first = not run.files
        self._add_file(run, filename, python)
        for action in self.before_run if is_first else ():
            action(run)

    def _end(self, result: Any) -> None:
        if Nesting.here().depth:
            return
        run, self._next_count = self._running.pop(get_ident(), None), self._shell.execution_count
        if run is not None and result is not None:  # there is none if the cell was cancelled
            with surviving("noting where a cell stopped"):
                run.stopped_at = 0 if result.error_before_exec is not None else _line_of(result.error_in_exec, run)


def _line_of(error: BaseException | None, run: CellRun) -> int | None:
    first = None if error is None else error.__traceback__
    steps = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(first))
    return next((run.line_in_editor(filename, line) for filename, line in steps if filename in run.files), None)


class Nesting(NamedTuple):
    """A place in one shell's stack of running cells. A magic such as `%%capture` runs a cell inside another."""

    thread: int
    depth: int

    @classmethod
    def here(cls) -> Nesting:
        """Read from the stack, since IPython's events do not come in pairs when a cell is empty or interrupted."""
        depth, frame = 0, sys._getframe().f_back
        while frame is not None:
            depth, frame = depth + (frame.f_code.co_name == "run_cell_async"), frame.f_back
        return cls(get_ident(), depth)

    def has_ended_by(self, now: Nesting) -> bool:
        return now.thread == self.thread and (now.depth < self.depth or not now.depth)


class _Histories(InheritedState):
    def __init__(self) -> None:
        self.by_shell: dict[Any, History] = {}


def history_of(shell: Any) -> History:
    histories = _Histories.here().by_shell
    return histories.get(shell) or histories.setdefault(shell, History(shell))
