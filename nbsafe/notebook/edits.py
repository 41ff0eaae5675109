"""Compares a cell's text in the editor with the text that ran. It runs in the kernel.

The kernel knows a cell only as it ran. JupyterLab's button then adds a marker without running the cell, and users split
and edit cells. The tooltip, tracebacks and the debugger must allow for that.
"""

from __future__ import annotations

from nbsafe.definitions.source.marker import find_marker


def has_same_code(one: str, other: str) -> bool:
    """Whether two cells differ only in their markers and blank lines."""
    return _code_lines(one) == _code_lines(other)


def is_part_of(part: str, whole: str) -> bool:
    """Whether all the code of one cell stands in another, as it does in the cell that it was split from."""
    wanted, lines = _code_lines(part), _code_lines(whole)
    return bool(wanted) and any(lines[start : start + len(wanted)] == wanted for start in range(len(lines)))


def lines_added(ran: str, shown: str) -> int:
    """How far a new marker has moved the code down, or a removed one up. 0 if the code itself was edited."""
    if not has_same_code(ran, shown):
        return 0
    return len(shown.rstrip().splitlines()) - len(ran.rstrip().splitlines())


def _code_lines(text: str) -> list[str]:
    """A cell's lines without its markers, its blank lines and any spaces at their ends."""
    lines = text.splitlines()
    while marker := find_marker(lines):
        del lines[marker.row]
    return [line.rstrip() for line in lines if line.strip()]
