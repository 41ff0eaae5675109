"""How much output one cell takes from its tasks. More would freeze the browser, and bloat the saved notebook."""

from __future__ import annotations

from nbsafe.tasks import notices

CHARACTERS, DISPLAYS, ON_SCREEN = "characters of text", "displays", "warnings and log records on the screen"
LIMITS = {CHARACTERS: 1_000_000, DISPLAYS: 2_000, ON_SCREEN: 10_000}


class Limits:
    """The kernel has one for each calling cell. So has each worker, so that a flood stops at its source."""

    def __init__(self) -> None:
        self._used = dict.fromkeys(LIMITS, 0)

    def send(self, unit: str, amount: int = 1) -> bool:
        """In a worker: count some output, and say whether to send it. The kernel must see the piece that overflows."""
        self._used[unit] += amount
        return self._used[unit] - amount <= LIMITS[unit]

    def show(self, unit: str, amount: int = 1) -> int:
        """In the kernel: count some output, and give how much of it to show. The user is told of the first cut."""
        left = LIMITS[unit] - self._used[unit]
        self._used[unit] += amount
        if 0 <= left < amount:
            notices.output_cut(LIMITS[unit], unit)
        return max(0, min(left, amount))
