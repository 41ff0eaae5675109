"""Notices when a cell binds a name again to the very same object, as `offset = 0` does each time that it runs.

A worker keeps what its initializer put in a global until the kernel rebinds it, and nothing but the source shows this.
"""

from __future__ import annotations

import ast
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from types import TracebackType

from nbsafe.analysis.statements import bound_names
from nbsafe.transport.origin import Origin
from nbsafe.transport.parcel import GLOBAL


class Rebindings:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._waiting: dict[str, list[tuple[int, list[str]]]] = {}  # by file: last line and names of each assignment
        self._thread = threading.get_ident()

    def expect(self, filename: str, tree: ast.Module) -> None:
        self._thread = threading.get_ident()
        if assignments := [(each.end_lineno or 0, bound_names(each)) for each in _assignments(tree.body)]:
            self._waiting[filename] = assignments[::-1]

    def catch_up(self) -> None:
        """Counts the assignments above the line that is running."""
        if self._waiting and os.getpid() == self._origin.pid:
            for filename, line in self._running().items():
                self._count(filename, line)

    def finish(self, error: TracebackType | None) -> None:
        """A cell has ended, perhaps inside another."""
        stops = {frame.f_code.co_filename: line for frame, line in reversed(list(traceback.walk_tb(error)))}
        for filename in self._waiting.keys() - self._running().keys():
            self._count(filename, stops.get(filename, sys.maxsize))
            del self._waiting[filename]

    def _running(self) -> dict[str, int]:
        frame = sys._current_frames().get(self._thread)
        stack = traceback.walk_stack(frame) if frame else ()
        return {each.f_code.co_filename: line for each, line in stack if not each.f_code.co_flags & CO_OPTIMIZED}

    def _count(self, filename: str, line: int) -> None:
        waiting = self._waiting.get(filename, [])
        while waiting and waiting[-1][0] < line:
            for name in waiting.pop()[1]:
                self._origin.versions.count_rebinding(GLOBAL + name)


def _assignments(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that are sure to run."""
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            yield statement
        elif isinstance(statement, ast.With):
            yield from _assignments(statement.body)
