"""The user's own line, and the very expression on it, even when a library makes the call."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from nbsafe.definitions.source.cell import Cell
from nbsafe.diagnostics.location import Location
from nbsafe.guard.sources import Place, Sources

_IGNORE = re.compile(r"#\s*nbsafe:\s*ignore\b(?:\s*\[([^\]]*)\]?)?")
_MAGIC_BODIES = ("<timed exec>", "<timed eval>", "<magic-timeit>")
_Extent = tuple[tuple[int, int], tuple[int, int]]  # the first and the last line, each with a column in UTF-8 bytes


class Site(NamedTuple):
    """A point in the notebook's code that is running, or about to."""

    cell: Cell
    line: int
    code: CodeType | None = None
    instruction: int = 0
    expression: ast.expr | None = None  # for code that has not run yet


def sites_of(frame: FrameType | None, sources: Sources) -> list[Site]:
    """The notebook's frames on a stack, innermost first."""
    sites = []
    while frame is not None:
        code = frame.f_code
        if sources.has_file(code.co_filename) and (place := sources.place_of(code.co_filename, frame.f_lineno or 1)):
            sites.append(Site(*place, code, frame.f_lasti))
        elif code.co_filename in _MAGIC_BODIES and sources.current and _is_in_timed_cell(sources.current, code):
            sites.append(Site(sources.current, _line_in_timed_cell(sources.current, frame.f_lineno or 1)))
        frame = frame.f_back
    return sites


def _is_in_timed_cell(cell: Cell, code: CodeType) -> bool:
    return code.co_name in ("<module>", "inner") and any("%%time" in line for line in cell.lines[: cell.header])


def _line_in_timed_cell(cell: Cell, line: int) -> int:
    first = next((index for index, text in enumerate(cell.lines) if index >= cell.header and text.strip()), 0)
    return min(first + line, len(cell.lines))


def top_level_line(sites: Sequence[Site], cell: Cell) -> int | None:
    """How far `cell` has got."""
    top = (site for site in sites if site.cell is cell and (site.code is None or site.code.co_name[:1] == "<"))
    return max((site.line for site in top), default=None)


def is_ignored(sites: Sequence[Site], code: str) -> bool:
    """Whether `# nbsafe: ignore[CODE]` is on any line of a statement that leads to the call."""
    for site in sites:
        if "nbsafe" in site.cell.raw:
            first, last = _statement_lines(Place(site.cell, site.line))
            for match in _IGNORE.finditer("\n".join(site.cell.lines[first - 1 : last])):
                if match[1] is None or code in re.findall(r"\w+", match[1].upper()):
                    return True
    return False


def _statement_lines(place: Place) -> tuple[int, int]:
    """The first and last line of the innermost statement here; of a `with` or `for`, only those above its body."""
    spans = []
    for node in ast.walk(place.cell.tree):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
            if node.lineno <= place.line <= last:
                spans.append((node.lineno, last))
    return max(spans, default=(place.line, place.line))


def locate(sites: Sequence[Site], names: Sequence[str]) -> Location:
    """Marks one of `names` in the innermost running call that mentions any, or else the call that is running."""
    found = next(filter(None, (_mention(site, names) for site in sites)), None)
    return found or _running_call(sites[0]) or _whole_line(sites[0].cell, sites[0].line)


def _mention(site: Site, names: Sequence[str]) -> Location | None:
    cell = site.cell
    first, last = _statement_lines(Place(cell, site.line))
    nodes = [node for node in ast.walk(cell.tree) if isinstance(node, ast.expr) and first <= node.lineno <= last]
    extent = _extent(site)
    for name in names:
        mentions = [node for node in nodes if _text_of(node) == name and (not extent or _is_within(node, extent))]
        # `square(2)` beside `pool.map(square, ...)` is a serial call. Alone, it may make the task: `Model()`.
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        mentions = [node for node in mentions if id(node) not in called] or mentions
        if extent or len(mentions) == 1:  # otherwise nothing tells which of them is sent
            for node in sorted(mentions, key=lambda node: (node.lineno, node.col_offset)):
                if found := _span(cell, node.lineno, node.col_offset, name):
                    return found
    is_magic = cell.lines[site.line - 1].lstrip().startswith("%") or "= %" in cell.lines[site.line - 1]
    for name in names if is_magic or not nodes else ():
        if found := _span(cell, site.line, 0, name):
            return found
    return None


def _extent(site: Site) -> _Extent | None:
    """Of the call that is running, or about to."""
    if (node := site.expression) is not None:
        return (node.lineno, node.col_offset), (node.end_lineno or node.lineno, node.end_col_offset or 0)
    positions = getattr(site.code, "co_positions", None)  # from Python 3.11
    first, last, start, end = next(islice(positions(), site.instruction // 2, None)) if positions else [None] * 4
    if first is None or last is None or start is None or end is None:
        return None
    ends_at = (site.line + last - first, int(end))
    # By its end alone: Python says that a method call on several lines starts at the method's name.
    for call in ast.walk(site.cell.tree):
        if isinstance(call, ast.Call) and (call.end_lineno or 0, call.end_col_offset or 0) == ends_at:
            return (call.lineno, call.col_offset), ends_at
    return None


def _is_within(node: ast.expr, extent: _Extent) -> bool:
    return extent[0] <= (node.lineno, node.col_offset) < extent[1]


def _text_of(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return name
        case ast.Lambda():
            return "lambda"
    return None


def _characters(text: str, utf8_offset: int) -> int:
    return len(text.encode("utf-8", "replace")[:utf8_offset].decode("utf-8", "ignore"))


def _span(cell: Cell, line: int, utf8_offset: int, name: str) -> Location | None:
    """Searches from the offset, since IPython may have removed an indent from the text that was parsed."""
    text = cell.lines[line - 1] if line <= len(cell.lines) else ""
    match = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)").search(text, _characters(text, utf8_offset))
    return match and Location(cell.cell_id, cell.count, line, match.start(), line, match.end(), text)


def _running_call(site: Site) -> Location | None:
    if (extent := _extent(site)) is None:
        return None
    cell, ((line, start), (end_line, end)) = site.cell, extent
    text = cell.lines[line - 1]
    if end_line > len(cell.lines) or "%" in text[: start + 1] or text[start : start + 1].isspace():
        return None
    end_column = _characters(cell.lines[end_line - 1], end)
    return Location(cell.cell_id, cell.count, line, _characters(text, start), end_line, end_column, text)


def _whole_line(cell: Cell, line: int) -> Location:
    text = cell.lines[line - 1]
    return Location(cell.cell_id, cell.count, line, len(text) - len(text.lstrip()), line, len(text.rstrip()), text)
