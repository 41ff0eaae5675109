"""Notices a global that is slow to check for changes, in a cell that submits many tasks one by one."""

from __future__ import annotations

from collections.abc import Callable

_SLOW_CHECK = 0.05  # seconds
_CHECKS = 10
_IN_ALL = 5.0

on_slow_global: list[Callable[[str], None]] = []


class Costs:
    def __init__(self) -> None:
        self._slow: dict[str, list[float]] = {}

    def add(self, name: str, seconds: float) -> None:
        if seconds >= _SLOW_CHECK:
            checks = self._slow.setdefault(name, [])
            checks.append(seconds)
            for report in on_slow_global if len(checks) >= _CHECKS and sum(checks) >= _IN_ALL else ():
                report(name)

    def start_cell(self) -> None:
        self._slow.clear()
