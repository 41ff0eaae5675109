"""Runs every check on a call, and gives each problem its place in the notebook."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nbsafe.diagnostics.model import CellToMark, CellToRun, DefinedIn, Diagnostic, Fix
from nbsafe.guard import advisories, module_state, modules, obstacles, options, returns, stale
from nbsafe.guard.locating import Site, locate
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.sources import CellLog
from nbsafe.runtime.faults import log_fault
from nbsafe.wire.route import Route

Check = Callable[[Case], Iterable[Problem]]

FAILURES: tuple[Check, ...] = (obstacles.problems, modules.not_importable, stale.forked_before_edit)
DIFFERENCES: tuple[Check, ...] = (
    returns.certain_to_fail,
    stale.frozen_globals,
    stale.overwritten_by_tasks,
    modules.other_version,
    module_state.assigned,
    module_state.environment_changed,
    options.set_in_kernel_alone,
)
IN_A_NEW_PROCESS: tuple[Check, ...] = (
    obstacles.problems,
    modules.not_importable,
    stale.frozen_globals,
    module_state.assigned,
    options.set_in_kernel_alone,
)
ADVISORIES: tuple[Check, ...] = (advisories.lost_writes, advisories.large_globals)

_IF_SPAWNED = "this is how the call would go on Windows and macOS; here its workers are forked"


def run(checks: Iterable[Check], case: Case) -> list[Problem]:
    problems: list[Problem] = []
    for check in checks:
        try:
            problems.extend(check(case))
        except Exception:
            log_fault(f"checking {case.route.call}")
    return problems


def as_if_spawned(route: Route) -> Route:
    return route._replace(start_method="spawn", inherited=False, hangs=False)


def only_if_spawned(problem: Problem) -> Problem:
    return replace(problem, notes=(*problem.notes, _IF_SPAWNED), when_loading=False)


def kernel_state(log: CellLog) -> dict[object, int]:
    """What a worker that is forked now inherits."""
    return {**stale.notebook_state(), **module_state.assigned_state(log), **options.option_state()}


def diagnose(problem: Problem, sites: Sequence[Site], log: CellLog, stops_call: bool = False) -> Diagnostic:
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
        locate(sites, names) if sites else None,
        defined_in,
        _fix(problem, sites, log),
        stops_call,
    )


def _fix(problem: Problem, sites: Sequence[Site], log: CellLog) -> Fix | None:
    cells = {place.cell for place in problem.defined_in.values() if not place.cell.is_portable}
    if not problem.marking_fixes or not cells:
        return None
    mark = tuple(CellToMark(cell.cell_id, cell.count, cell.raw) for cell in log.cells if cell in cells)
    caller = sites[-1].cell if sites else None
    return Fix(mark, CellToRun(caller.cell_id, caller.count) if caller else None, problem.remake)
