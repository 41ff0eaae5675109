"""Notices, in the kernel, a global that is so slow to check or to send that it dominates a loop of calls (NB402)."""

from __future__ import annotations

import time

# The note is shown once a global has cost at least this much in one cell.
_CALLS = 10
_SECONDS = 2.0
_SHARE = 0.6  # of the time since the first of those calls


class _Tally:
    def __init__(self, started: float) -> None:
        self.started, self.calls, self.seconds = started, 0, 0.0


class Costs:
    def __init__(self) -> None:
        self._in_this_cell: dict[str, _Tally] = {}  # by the name of the global
        self._mentioned: set[str] = set()

    def add(self, name: str, seconds: float) -> None:
        """Count the time that one call has spent on a global."""
        now = time.perf_counter()
        tally = self._in_this_cell.setdefault(name, _Tally(now - seconds))
        tally.calls += 1
        tally.seconds += seconds
        is_costly = tally.calls >= _CALLS and tally.seconds >= max(_SECONDS, _SHARE * (now - tally.started))
        if is_costly and name not in self._mentioned:
            from nbsafe.diagnostics import notices

            self._mentioned.add(name)
            notices.slow_global(name)

    def start_cell(self) -> None:
        self._in_this_cell.clear()
