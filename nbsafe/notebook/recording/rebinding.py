"""Notices statements that may leave a value as it was, such as `offset = 0` and `MEMO.clear()`.

A worker keeps what it put in a global until the kernel resets it, and nothing but the source shows this.
"""

from __future__ import annotations

import ast
import sys
import threading
import traceback
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from types import FrameType, TracebackType

from nbsafe.definitions.source.statements import bound_names, callee_of, dotted_name
from nbsafe.hooks.state import PROCESS
from nbsafe.notebook.recording.nested_resets import Name, NestedResets, column_of
from nbsafe.snapshot.sending.origin import Origin

_IN_MAIN = "__name__ == '__main__'"
_Place = tuple[int, int]  # a line and a column


class Rebindings:
    def __init__(self, origin: Origin) -> None:
        self._origin, self._nested = origin, NestedResets(origin)
        self._waiting: dict[str, list[tuple[_Place, Name]]] = {}  # by file; each with where it ends
        self._threads: dict[str, int] = {}  # by file; each subshell has its own
        self._counted_at: tuple[FrameType | None, set[int]] = (None, set())

    def expect(self, filename: str, tree: ast.Module) -> None:
        self._counted_at = None, set()
        sure = list(_sure_to_run(tree.body))
        resets = [
            ((each.end_lineno or 0, each.end_col_offset or 0), name) for each in sure for name in _resets_in(each)
        ]
        if self._nested.expect(filename, tree, set(sure)) or resets:
            self._threads[filename] = threading.get_ident()
            self._waiting[filename] = resets[::-1]

    def catch_up(self) -> list[Name]:
        """Counts the resets before the statement that is running. Gives those that count if a value has changed."""
        self._count_the_sure()
        return self._nested.catch_up(sys._getframe()) if self._nested and PROCESS.pid == self._origin.pid else []

    def _count_the_sure(self) -> None:
        frame, instructions = self._counted_at
        if (frame is not None and frame.f_lasti in instructions) or not any(self._waiting.values()):
            return  # this runs at every submission, and a loop's need not look at the stack
        if PROCESS.pid == self._origin.pid:
            frames = self._running()
            for filename, each in frames.items():
                self._count(filename, (each.f_lineno, column_of(each)))
            if len(self._threads) == len(frames) == 1:
                self._counted_at = each, {each.f_lasti, *(instructions if each is frame else ())}

    def finish(self, error: TracebackType | None) -> None:
        """A cell has ended, perhaps inside another."""
        self._counted_at = None, set()
        stops = {frame.f_code.co_filename: line for frame, line in reversed(list(traceback.walk_tb(error)))}
        own = {filename for filename, thread in list(self._threads.items()) if thread == threading.get_ident()}
        for filename in own - self._running().keys():
            self._count(filename, (stops.get(filename, sys.maxsize), 0))
            self._nested.finish(filename, stops.get(filename, sys.maxsize))
            del self._waiting[filename], self._threads[filename]
        self._nested.forget_passes()

    def _running(self) -> dict[str, FrameType]:
        """The top-level frame of each waiting cell."""
        frames: dict[str, FrameType] = {}
        for thread in set(self._threads.values()):
            frame = sys._getframe() if thread == threading.get_ident() else sys._current_frames().get(thread)
            while frame is not None and len(frames) < len(self._threads):
                code = frame.f_code
                if code.co_filename in self._threads and not code.co_flags & CO_OPTIMIZED:
                    frames[code.co_filename] = frame
                frame = frame.f_back
        return frames

    def _count(self, filename: str, place: _Place) -> None:
        waiting = self._waiting.get(filename, [])
        while waiting and waiting[-1][0] <= place:
            self._origin.count_reset(*waiting.pop()[1])


def _sure_to_run(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.With) or (
            isinstance(statement, ast.If) and ast.unparse(statement.test) == _IN_MAIN
        ):
            yield from _sure_to_run(statement.body)
        else:
            yield statement


def _resets_in(statement: ast.stmt) -> Iterator[Name]:
    """The dotted name of each."""
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        yield from zip(bound_names(statement))
        yield from (name for name in map(dotted_name, targets) if name and len(name) > 1)
    elif (callee := callee_of(statement)) and callee[-1] in ("clear", "cache_clear"):
        yield callee
