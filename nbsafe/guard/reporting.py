"""Turns a rule's problem into a diagnostic, with its place in the notebook, and shows it once in each run of a cell."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from nbsafe.diagnostics.catalogue import is_note
from nbsafe.diagnostics.model import CellToMark, CellToRun, DefinedIn, Diagnostic, Fix, ParallelCallError
from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import is_ignored, locate
from nbsafe.guard.rules.advice import line_that_loads_nbsafe

MOST_OF_ONE_CODE = 3


def report(call: CheckedCall, problems: Sequence[Problem], *, strict: bool) -> ParallelCallError | None:
    """Shows what the running cell has not shown yet. Gives the error that should end the call, if any.

    A call is ended if it would hang; and with `strict`, at any warning. That holds even for a problem that has been
    shown already. One that the user has silenced, by a setting or a comment, is not shown and ends nothing.
    """
    policy, error = Policy.here(), None
    shown: Counter[str] = Counter()
    for problem in problems:
        if policy.silences(problem.code) or is_ignored(call.sites, problem.code):
            continue
        would_hang = call.route.hangs and problem.when_loading
        stops = would_hang or (strict and not is_note(problem.code))
        new_subjects = [subject for subject in problem.subjects if policy.is_new((problem.code, subject))]
        if new_subjects and shown[problem.code] < MOST_OF_ONE_CODE:
            shown[problem.code] += 1
            publish(diagnose(call, problem, stops))
        if stops and error is None:
            error = ParallelCallError(diagnose(call, problem, stops))
    return error


def diagnose(call: CheckedCall, problem: Problem, stops_call: bool = False) -> Diagnostic:
    """Makes the diagnostic for a problem, by adding its place in the notebook and its fix. It shows nothing."""
    # The user wrote one of the path's names on the line. The root, such as "task", is nbsafe's word, so it comes last.
    parts = (*problem.path[1:], *problem.path[:1])
    names = [match[0] for part in parts if (match := re.match(r"\w+", part))]
    places = problem.defined_in.items()
    return Diagnostic(
        code=problem.code,
        message=problem.message,
        path=" → ".join(problem.path),
        help=problem.help,
        notes=problem.notes,
        location=locate(call.sites, names) if call.sites else None,
        defined_in=tuple(DefinedIn(name, cell.cell_id, cell.count, line) for name, (cell, line) in places),
        fix=_fix(call, problem),
        stops_call=stops_call,
    )


def _fix(call: CheckedCall, problem: Problem) -> Fix | None:
    """What JupyterLab's button, or a bare `%portable add`, is to do.

    None if marking is not the remedy, or if no cell that the problem names is still unmarked.
    """
    unmarked = {place.cell for place in problem.defined_in.values() if not place.cell.portable}
    if problem.marking is None or not unmarked:
        return None
    cells = [cell for cell in call.sources.cells if cell in unmarked and not line_that_loads_nbsafe(cell)]
    calling = call.sites[-1].cell if call.sites else None
    return Fix(
        mark=tuple(CellToMark(cell.cell_id, cell.count, cell.raw) for cell in cells),
        rerun=CellToRun(calling.cell_id, calling.count) if calling else None,
        add=problem.marking.add,
        new_pool=problem.marking.new_pool,
    )
