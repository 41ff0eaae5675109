"""Connects the guard to a shell. The checks themselves are imported only once a cell or a call needs them."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbsafe.diagnostics.output import policy, publish
from nbsafe.guard.sources import Cell, CellLog
from nbsafe.notebook.history import CellRun, history_of
from nbsafe.runtime.faults import surviving
from nbsafe.runtime.patches import Patches

if TYPE_CHECKING:
    from nbsafe.diagnostics.model import ParallelCallError
    from nbsafe.guard.watch import Guard
    from nbsafe.notebook.settings import NBSafe

_MAY_USE_WORKERS = re.compile(r"(?:Parallel|Process|(?:[pP]ool|[eE]xecutor)(?:\.\w+)?)\(")
_listeners: dict[Any, _Listener] = {}


def install(patches: Patches, shell: Any, settings: NBSafe) -> Callable[[], Guard | None]:
    listener = _Listener(settings)
    patches.set_item(_listeners, shell, listener)
    patches.set_attribute(CellLog, "active", listener.log)
    patches.set_attribute(policy, "shell_process", os.getpid())
    patches.set_attribute(policy, "silences", lambda code: settings.guard == "off" or code in settings.ignore)
    _Cells(shell, listener).follow(patches)
    return listener.guard


def check_expression(shell: Any, expr: str) -> None:
    """`%portable check EXPR`"""
    from IPython.core.error import UsageError

    from nbsafe.guard import locating, probe

    if not expr.strip():
        raise UsageError("say what to check, as in `%portable check my_function`")
    obj, listener = shell.ev(expr.strip()), _listeners[shell]
    sites = locating.sites_of(sys._getframe(), listener.log)
    report = probe.examine(obj, listener.settings.check_timeout, listener.log, sites)
    for diagnostic in report.diagnostics:
        publish(diagnostic)
    if report:
        print(report)


class _Listener:
    """Makes the guard when a call first needs it."""

    def __init__(self, settings: NBSafe) -> None:
        self.settings = settings
        self.log = CellLog()

    @functools.cached_property
    def _guard(self) -> Guard:
        from nbsafe.guard.watch import Guard

        return Guard(self.log, self.settings)

    def guard(self) -> Guard | None:
        return None if self.settings.guard == "off" else self._guard


class _Cells:
    """Tells the log which cell is running, and has the guard read it first."""

    def __init__(self, shell: Any, listener: _Listener) -> None:
        self._shell, self._listener, self._log = shell, listener, listener.log
        self._history = history_of(shell)
        self._run: CellRun | None = None
        self._has_looked = True
        self._for_this_cell = Patches()

    def follow(self, patches: Patches) -> None:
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
        patches.add(self._shell.events.callbacks["post_run_cell"], self._finish)

    def _catch_up(self) -> None:
        cells = {}
        for count, raw in enumerate(self._shell.history_manager.input_hist_raw):
            if raw:
                cells[count] = Cell(raw, count, None)
                self._log.start(cells[count])
        if self._log.current:  # the cell that is loading nbsafe
            request = getattr(self._shell, "parent_header", None) or {}
            self._log.current.cell_id = request.get("metadata", {}).get("cellId")
        # Private. Without it, a definition from these cells is found by its name instead of by its code.
        for filename, count in getattr(self._shell.compile, "_filename_map", {}).items():
            if count in cells:
                self._log.add_file(filename, cells[count], "".join(linecache.getlines(filename)))

    def _start(self, info: Any) -> None:
        run = self._history.current
        if run is not None and run is not self._run:  # else a magic such as `%%capture` is running its body
            self._run, self._has_looked = run, False
            self._log.start(Cell(run.raw, run.count, run.cell_id, run.portable))
            policy.start_cell()

    def _compiling(self, filename: str, python: str, raw: str) -> None:
        cell = self._log.current
        if cell is None or raw.strip() not in cell.raw:
            return
        self._log.add_file(filename, cell, python)
        if not self._has_looked:
            self._has_looked = True
            if _MAY_USE_WORKERS.search(cell.raw):
                self._look_ahead(cell)

    def _look_ahead(self, cell: Cell) -> None:
        from nbsafe.guard.foresight import look_ahead

        if (guard := self._listener.guard()) and (error := look_ahead(guard, cell)):
            self._for_this_cell.add(self._shell.ast_transformers, _Refusal(error, self._for_this_cell), first=True)

    def _finish(self, result: Any) -> None:
        self._for_this_cell.undo()
        cell = self._log.current
        if cell is None or self._history.current is not None:
            return
        self._log.current = None
        if result is None:  # the cell was cancelled
            return
        with surviving("noting where a cell stopped"):
            if result.error_before_exec is not None:
                cell.stopped_at = 0
            elif result.error_in_exec is not None:
                steps = traceback.walk_tb(result.error_in_exec.__traceback__)
                places = (self._log.place_of(frame.f_code.co_filename, line) for frame, line in steps)
                cell.stopped_at = next((place.line for place in places if place and place.cell is cell), None)


class _Refusal:
    """Keeps a cell from running. IPython lets only an AST transformer do that, and only by `InputRejected`."""

    def __init__(self, error: ParallelCallError, patches: Patches) -> None:
        self._error, self._patches = error, patches

    def visit(self, tree: object) -> None:
        from IPython.core.error import InputRejected

        self._patches.undo()
        cls = type(self._error)
        raise type(cls.__name__, (cls, InputRejected), {"__module__": cls.__module__})(self._error.diagnostic)
