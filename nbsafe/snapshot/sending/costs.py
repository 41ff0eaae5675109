"""Notices a global that makes a loop of calls much slower than its tasks."""

from __future__ import annotations

import time

_CALLS = 10
_SECONDS = 2.0
_SHARE = 0.6  # of the time since the first of those calls


class Costs:
    def __init__(self) -> None:
        self._in_this_cell: dict[str, tuple[float, int, float]] = {}  # since when, how many calls, how long
        self._mentioned: set[str] = set()

    def add(self, name: str, seconds: float) -> None:
        now = time.perf_counter()
        started, calls, total = self._in_this_cell.get(name, (now - seconds, 0, 0.0))
        self._in_this_cell[name] = started, calls + 1, total + seconds
        if calls >= _CALLS and total >= max(_SECONDS, _SHARE * (now - started)) and name not in self._mentioned:
            from nbsafe.diagnostics import notices

            self._mentioned.add(name)
            notices.slow_global(name)

    def start_cell(self) -> None:
        self._in_this_cell.clear()
