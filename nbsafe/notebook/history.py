"""Which cell is running, and what each cell of the notebook did when it last ran."""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import Any

from nbsafe.analysis.marker import SETUP, find_marker
from nbsafe.analysis.statements import split_lines
from nbsafe.definitions.registry import Definition
from nbsafe.runtime.patches import Patches


class CellRun:
    def __init__(self, raw: str, count: int | None, cell_id: str | None, *, auto: bool) -> None:
        self.raw, self.count, self.cell_id = raw, count, cell_id
        marker = find_marker(split_lines(raw))
        self.portable = auto or (marker is not None and marker.is_valid)
        self.setup = marker is not None and marker.options == (SETUP,)
        self.has_begun_setup = False
        self.definitions: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()

    def summary(self) -> dict[str, Any]:
        from nbsafe.notebook.magics.listing import summarize

        return summarize(list(self.definitions.values()))


class History:
    def __init__(self, shell: Any) -> None:
        self.auto = False
        self.runs_by_id: dict[str, CellRun] = {}
        self.current: CellRun | None = None
        self._shell = shell
        self._next_count: int = shell.execution_count  # versions of IPython advance theirs at different moments

    def install(self, patches: Patches) -> None:
        self.current = None
        patches.add(self._shell.events.callbacks["pre_run_cell"], self._start)
        patches.add(self._shell.events.callbacks["post_run_cell"], self._end)

    def _start(self, info: Any) -> None:
        if cells_running() > 1:
            return  # a magic such as `%%capture` is running its body, which is part of the same cell
        request = getattr(self._shell, "parent_header", None) or {}
        cell_id = getattr(info, "cell_id", None) or request.get("metadata", {}).get("cellId")
        count = self._next_count if info.store_history else None
        self.current = CellRun(info.raw_cell, count, cell_id, auto=self.auto)
        if cell_id:
            self.runs_by_id[cell_id] = self.current

    def _end(self, result: Any) -> None:
        if not cells_running():
            self.current, self._next_count = None, self._shell.execution_count


def cells_running() -> int:
    """Read from the stack, since IPython's events do not come in pairs when a cell is empty or interrupted."""
    return sum(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(sys._getframe()))


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def history_of(shell: Any) -> History:
    return _histories.get(shell) or _histories.setdefault(shell, History(shell))
