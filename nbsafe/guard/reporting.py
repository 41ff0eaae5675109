"""Gives each problem its place in the notebook, and shows it once in each run of a cell."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from nbsafe.diagnostics.catalogue import CODES
from nbsafe.diagnostics.model import CellToMark, CellToRun, DefinedIn, Diagnostic, Fix, ParallelCallError
from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.case import Case
from nbsafe.guard.locating import is_ignored, locate
from nbsafe.guard.rules.problem import Problem

MOST_OF_ONE_CODE = 3


def report(case: Case, problems: Sequence[Problem], *, strict: bool) -> ParallelCallError | None:
    """Shows what the running cell has not shown yet. Gives the error that should end the call, if any.

    A call is ended if it would hang; with `strict`, at any warning.
    """
    policy, error = Policy.here(), None
    shown: Counter[str] = Counter()
    for problem in problems:
        if policy.silences(problem.code) or is_ignored(case.sites, problem.code):
            continue
        stops = (case.route.hangs and problem.when_loading) or (strict and CODES[problem.code].severity != "note")
        new = [subject for subject in problem.subjects if policy.is_new((problem.code, subject))]
        if new or (stops and error is None):
            diagnostic = diagnose(case, problem, stops)
            shown[problem.code] += bool(new)
            if new and shown[problem.code] <= MOST_OF_ONE_CODE:
                publish(diagnostic)
            if stops and error is None:
                error = ParallelCallError(diagnostic)
    return error


def diagnose(case: Case, problem: Problem, stops_call: bool = False) -> Diagnostic:
    # The names on the path, nearest to the call first: the user wrote one of them on the line.
    names = [match[0] for part in (*problem.path[1:], *problem.path[:1]) if (match := re.match(r"\w+", part))]
    defined_in = tuple(
        DefinedIn(name, cell.cell_id, cell.count, line) for name, (cell, line) in problem.defined_in.items()
    )
    return Diagnostic(
        problem.code,
        problem.message,
        " → ".join(problem.path),
        problem.help,
        problem.notes,
        locate(case.sites, names) if case.sites else None,
        defined_in,
        _fix(case, problem),
        stops_call,
    )


def _fix(case: Case, problem: Problem) -> Fix | None:
    remedy = problem.marking
    cells = {place.cell for place in problem.defined_in.values() if not place.cell.portable}
    if remedy is None or not cells:
        return None
    mark = tuple(CellToMark(cell.cell_id, cell.count, cell.raw) for cell in case.sources.cells if cell in cells)
    rerun = CellToRun(case.sites[-1].cell.cell_id, case.sites[-1].cell.count) if case.sites else None
    return Fix(mark, rerun, remedy.remake, remedy.add, remedy.new_pool)
