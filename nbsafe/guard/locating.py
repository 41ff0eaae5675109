"""Finds the user's own line, and the very expression on it, even when a library makes the call.

    pool.map(square, [square(1)])
             ^^^^^^

Columns need care: `ast` and bytecode count UTF-8 bytes, the editor counts characters, and IPython may have removed an
indent or rewritten a magic before it compiled the line.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from itertools import islice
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
    code: CodeType | None = None
    instruction: int = 0  # the offset in that code
    expression: ast.expr | None = None  # in place of those two, for a cell that has not started


def sites_of(frame: FrameType | None, sources: Sources) -> list[CallSite]:
    """The notebook's frames on a stack, innermost first."""
    sites, running = [], sources.current
    while frame is not None:
        code, line = frame.f_code, frame.f_lineno or 1
        if place := sources.place_of(code.co_filename, line):
            sites.append(CallSite(place.cell, place.line, code, frame.f_lasti))
        elif code.co_filename in _MAGIC_BODIES and running and _is_body_of_timed_cell(running, code):
            sites.append(CallSite(running, _line_in_timed_cell(running, line)))
        frame = frame.f_back
    return sites


def _is_body_of_timed_cell(cell: Cell, code: CodeType) -> bool:
    return code.co_name in ("<module>", "inner") and any("%%time" in line for line in cell.lines[: cell.header])


def _line_in_timed_cell(cell: Cell, line: int) -> int:
    """`%%time` counts from the first line of its body that is not blank."""
    first = next((index for index, text in enumerate(cell.lines) if index >= cell.header and text.strip()), 0)
    return min(first + line, len(cell.lines))


def top_level_line(sites: Sequence[CallSite], cell: Cell) -> int | None:
    """How far `cell` has got: the line that is running outside its functions."""
    top = (site for site in sites if site.cell is cell and (site.code is None or site.code.co_name.startswith("<")))
    return max((site.line for site in top), default=None)


def is_ignored(sites: Sequence[CallSite], code: str) -> bool:
    """Whether `# nbsafe: ignore[CODE]` is on any line of a statement that leads to the call."""
    for site in sites:
        if "nbsafe" in site.cell.raw:
            first, last = _statement_lines(site)
            for match in _IGNORE.finditer("\n".join(site.cell.lines[first - 1 : last])):
                if match[1] is None or code in re.findall(r"\w+", match[1].upper()):
                    return True
    return False


def calls_at(sites: Sequence[CallSite]) -> list[ast.Call]:
    """The calls in the statements that lead to the parallel call, innermost statement first."""
    return [node for site in sites for node in _expressions_at(site) if isinstance(node, ast.Call)]


def locate(sites: Sequence[CallSite], names: Sequence[str]) -> Location:
    """Marks one of `names` in the innermost running call that mentions any; or else that call; or else its line."""
    mention = next(filter(None, (_mention(site, names) for site in sites)), None)
    return mention or _whole_call(sites[0]) or _whole_line(sites[0])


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


def _expressions_at(site: CallSite) -> list[ast.expr]:
    first, last = _statement_lines(site)
    return [node for node in ast.walk(site.cell.tree) if isinstance(node, ast.expr) and first <= node.lineno <= last]


def _mention(site: CallSite, names: Sequence[str]) -> Location | None:
    """Where the statement has the first of these names that it has at all."""
    nodes, running = _expressions_at(site), _running_expression(site)
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    inside = set(nodes).intersection(ast.walk(running)) if running else nodes
    for name in names:
        mentions = [node for node in inside if _text_of(node) == name]
        # `square(2)` beside `pool.map(square, ...)` is a serial call. Alone, it may make the task: `Model()`.
        mentions = [node for node in mentions if node not in called] or mentions
        if running or len(mentions) == 1:  # otherwise nothing tells which of them is sent
            for node in sorted(mentions, key=lambda node: (node.lineno, node.col_offset)):
                if found := _word(site.cell, node.lineno, node.col_offset, name):
                    return found
    text = site.cell.lines[site.line - 1]
    if not nodes or text.lstrip().startswith("%") or "= %" in text:  # to Python, a magic's argument is only a string
        return next(filter(None, (_word(site.cell, site.line, 0, name) for name in names)), None)
    return None


def _text_of(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return name
        case ast.Lambda():
            return "lambda"
    return None


def _running_expression(site: CallSite) -> ast.expr | None:
    """The call that is running. Only from Python 3.11 does code say where each instruction came from."""
    if site.expression is not None:
        return site.expression
    positions = getattr(site.code, "co_positions", None)
    if positions is None:
        return None
    first_line, last_line, _, end_column = next(islice(positions(), site.instruction // 2, None))
    if first_line is None or last_line is None:
        return None
    # It is found by its end alone: Python says that a method call on several lines starts at the method's name.
    end = (site.line + last_line - first_line, end_column)
    calls = (node for node in ast.walk(site.cell.tree) if isinstance(node, ast.Call))
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == end), None)


def _characters(text: str, utf8_offset: int) -> int:
    return len(text.encode("utf-8", "replace")[:utf8_offset].decode("utf-8", "ignore"))


def _word(cell: Cell, line: int, utf8_offset: int, name: str) -> Location | None:
    """The first time that `name` stands on this line from the offset on."""
    text = cell.lines[line - 1] if line <= len(cell.lines) else ""
    match = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)").search(text, _characters(text, utf8_offset))
    return match and Location(cell.cell_id, cell.count, line, match.start(), line, match.end(), text)


def _whole_call(site: CallSite) -> Location | None:
    cell, call = site.cell, _running_expression(site)
    if call is None or call.end_lineno is None or call.end_lineno > len(cell.lines):
        return None
    text, start = cell.lines[call.lineno - 1], call.col_offset
    if "%" in text[: start + 1] or text[start : start + 1].isspace():  # IPython has rewritten the line
        return None
    end = _characters(cell.lines[call.end_lineno - 1], call.end_col_offset or 0)
    return Location(cell.cell_id, cell.count, call.lineno, _characters(text, start), call.end_lineno, end, text)


def _whole_line(site: CallSite) -> Location:
    cell, line = site.cell, site.line
    text = cell.lines[line - 1]
    return Location(cell.cell_id, cell.count, line, len(text) - len(text.lstrip()), line, len(text.rstrip()), text)
