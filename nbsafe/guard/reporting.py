"""Turns a rule's problem into a diagnostic, and shows it once in each run of a cell. This runs in the kernel.

The diagnostic points at the user's own line, even when a library makes the call. It marks a name from the problem's
path there, and prefers a place where that name is passed to one where it is called:

    pool.map(square, [square(1)])
             ^^^^^^
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from nbsafe.diagnostics.catalogue import is_note
from nbsafe.diagnostics.location import Location
from nbsafe.diagnostics.model import CellToMark, CellToRun, DefinedIn, Diagnostic, Fix, ParallelCallError
from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.checked_call import CheckedCall, Marking, Problem
from nbsafe.guard.rules.advice import LOADS_NBSAFE
from nbsafe.guard.sources import CellLine

_MOST_OF_ONE_CODE = 3
_IGNORE = re.compile(r"#\s*nbsafe:\s*ignore\b(?:\s*\[([^\]]*)\]?)?")


def report(call: CheckedCall, problems: Iterable[Problem], *, strict: bool) -> ParallelCallError | None:
    """Shows what the running cell has not shown yet. Gives the error that should end the call, if any.

    A call is ended if it would hang; and with `strict`, at any warning. That holds even for a problem that has been
    shown already. One that the user has silenced, by a setting or a comment, is not shown and ends nothing.
    """
    policy, error = Policy.here(), None
    shown: Counter[str] = Counter()
    for problem in problems:
        if policy.silences(problem.code) or _is_ignored(call.sites, problem.code):
            continue
        stops = (call.route.hangs and problem.when_loading) or (strict and not is_note(problem.code))
        new = [each for each in problem.subjects or [problem.message] if policy.is_new((problem.code, each))]
        if new and shown[problem.code] < _MOST_OF_ONE_CODE:
            shown[problem.code] += 1
            publish(diagnose(call, problem, stops))
        if stops and error is None:
            error = ParallelCallError(diagnose(call, problem, stops))
    return error


def _is_ignored(sites: Sequence[CellLine], code: str) -> bool:
    """Whether `# nbsafe: ignore[CODE]` is on any line of a statement that leads to the call.

    The brackets may list several codes. Without them, the comment silences every code.
    """
    lines = [site.cell.lines[number - 1] for site in sites if "nbsafe" in site.cell.raw for number in site.statement()]
    return any(match[1] is None or code in match[1].upper() for match in _IGNORE.finditer("\n".join(lines)))


def diagnose(call: CheckedCall, problem: Problem, stops_call: bool = False) -> Diagnostic:
    """Makes the diagnostic for a problem, by adding its place in the notebook and its fix. It shows nothing."""
    advice = problem.help
    places = advice.places if isinstance(advice, Marking) else problem.defined_in
    return Diagnostic(
        code=problem.code,
        message=problem.message,
        path=" → ".join(problem.path),
        help=advice.text if isinstance(advice, Marking) else advice,
        notes=tuple(problem.notes),
        location=_locate(call.sites, problem.path) if call.sites else None,
        defined_in=tuple(DefinedIn(name, at.cell.cell_id, at.cell.count, at.line) for name, at in places.items() if at),
        fix=_fix(call, advice) if isinstance(advice, Marking) else None,
        stops_call=stops_call,
    )


def _locate(sites: Sequence[CellLine], path: Sequence[str]) -> Location:
    """Marks one of the path's names in the innermost statement that mentions any, or else the whole innermost line."""
    # The path's root, such as "task", is nbsafe's word and probably not the user's, so it is tried last.
    names = [name for part in (*path[1:], *path[:1]) for name in re.findall(r"(?:^|(?<=^lambda in ))\w+", part)]
    # `square(2)` beside `pool.map(square, ...)` is a serial call. Alone, it may make the task: `Model()`.
    patterns = [rf"(?<![\w.]){name}{ending}" for name in names for ending in (r"(?![\w(=])", r"(?!\w)")]
    searches = [(site.cell, site.statement(), patterns) for site in sites]
    searches.append((sites[0].cell, range(sites[0].line, sites[0].line + 1), [r"\S(.*\S)?|$"]))
    return next(
        Location(cell.cell_id, cell.count, number, match.start(), number, match.end(), match.string)
        for cell, numbers, wanted in searches
        for pattern in wanted
        for number in numbers
        if (match := re.search(pattern, cell.lines[number - 1]))
    )


def _fix(call: CheckedCall, marking: Marking) -> Fix | None:
    """What JupyterLab's button, or a bare `%portable add`, is to do. None if all the cells are marked already."""
    unmarked = {place.cell for place in marking.places.values() if not place.cell.portable}
    cells = [cell for cell in call.sources.cells if cell in unmarked and not LOADS_NBSAFE.search(cell.raw)]
    mark = tuple(CellToMark(cell.cell_id, cell.count, cell.raw) for cell in cells)
    rerun = CellToRun(call.sites[-1].cell.cell_id, call.sites[-1].cell.count) if call.sites else None
    return Fix(mark, rerun, marking.add, marking.new_pool) if unmarked else None
