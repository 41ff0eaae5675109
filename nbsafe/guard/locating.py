"""Finds the user's own line, and the name on it, even when a library makes the call.

`sites_of` picks the notebook's frames out of a stack. `locate` then searches their statements for a name from the
problem's path, and prefers a place where that name is passed to one where it is called:

    pool.map(square, [square(1)])
             ^^^^^^

The same statements are searched for `# nbsafe: ignore`. All this runs in the kernel.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.location import Location
from nbsafe.guard.sources import Sources

_IGNORE = re.compile(r"#\s*nbsafe:\s*ignore\b(?:\s*\[([^\]]*)\]?)?")
_MAGIC_BODIES = ("<timed exec>", "<timed eval>", "<magic-timeit>")  # the file names that IPython gives them


class CallSite(NamedTuple):
    """A line of the notebook that is running, or about to."""

    cell: Cell
    line: int
    is_top_level: bool = True  # False inside a function


def sites_of(frame: FrameType | None, sources: Sources) -> list[CallSite]:
    """The notebook's frames on a stack, innermost first. It is empty if no cell's code is on that stack.

    `%%time` and `%%timeit` compile their body under a file name that belongs to no cell. Such a frame is taken to be
    in the running cell.
    """
    sites, running = [], sources.current
    while frame is not None:
        code, line = frame.f_code, frame.f_lineno or 1
        if place := sources.place_of(code.co_filename, line):
            sites.append(CallSite(place.cell, place.line, code.co_name.startswith("<")))
        elif code.co_filename in _MAGIC_BODIES and running and _is_body_of_timed_cell(running, code):
            sites.append(CallSite(running, _line_in_timed_cell(running, line)))
        frame = frame.f_back
    return sites


def _is_body_of_timed_cell(cell: Cell, code: CodeType) -> bool:
    return code.co_name in ("<module>", "inner") and any("%%time" in line for line in cell.lines[: cell.header])


def _line_in_timed_cell(cell: Cell, line: int) -> int:
    """The editor's line for a line of a timed cell's code. `%%time` counts from its body's first line with text."""
    first = next((index for index, text in enumerate(cell.lines) if index >= cell.header and text.strip()), 0)
    return min(first + line, len(cell.lines))


def top_level_line(sites: Sequence[CallSite], cell: Cell) -> int | None:
    """How far `cell` has got: the line that is running outside its functions. None if no site is such a line."""
    return max((site.line for site in sites if site.cell is cell and site.is_top_level), default=None)


def is_ignored(sites: Sequence[CallSite], code: str) -> bool:
    """Whether `# nbsafe: ignore[CODE]` is on any line of a statement that leads to the call.

    The brackets may list several codes. Without them, the comment silences every code.
    """
    for site in sites:
        if "nbsafe" in site.cell.raw:
            first, last = _statement_lines(site)
            for match in _IGNORE.finditer("\n".join(site.cell.lines[first - 1 : last])):
                if match[1] is None or code in re.findall(r"\w+", match[1].upper()):
                    return True
    return False


def calls_at(sites: Sequence[CallSite]) -> list[ast.Call]:
    """The calls in the statements that lead to the parallel call, innermost statement first."""
    calls = []
    for site in sites:
        first, last = _statement_lines(site)
        calls += [
            node for node in ast.walk(site.cell.tree) if isinstance(node, ast.Call) and first <= node.lineno <= last
        ]
    return calls


def locate(sites: Sequence[CallSite], names: Sequence[str]) -> Location:
    """Marks one of `names` in the innermost statement that mentions any, or else the whole of the innermost line."""
    for site in sites:
        first, last = _statement_lines(site)
        for name in names:
            # `square(2)` beside `pool.map(square, ...)` is a serial call. Alone, it may make the task: `Model()`.
            for ending in (r"(?![\w(=])", r"(?!\w)"):
                pattern = re.compile(rf"(?<![\w.]){re.escape(name)}{ending}")
                for number, text in enumerate(site.cell.lines[first - 1 : last], first):
                    if match := pattern.search(text):
                        return _location(site.cell, number, *match.span())
    cell, number = sites[0].cell, sites[0].line
    text = cell.lines[number - 1]
    return _location(cell, number, len(text) - len(text.lstrip()), len(text.rstrip()))


def _location(cell: Cell, line: int, start: int, end: int) -> Location:
    return Location(cell.cell_id, cell.count, line, start, line, end, cell.lines[line - 1])


def _statement_lines(site: CallSite) -> tuple[int, int]:
    """The first and last line of the innermost statement here. Of a `with` or `for`, only those above its body."""
    spans = []
    for node in ast.walk(site.cell.tree):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
            if node.lineno <= site.line <= last:
                spans.append((node.lineno, last))
    return max(spans, default=(site.line, site.line))
