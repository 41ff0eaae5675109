"""Asking first: loads an object in a really spawned process, as a worker on Windows or macOS would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.guard import probe, reporting
from nbsafe.guard.case import Case
from nbsafe.guard.cell_log import ShellLog
from nbsafe.guard.locating import Site
from nbsafe.guard.rules import checks
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.sources import Sources
from nbsafe.guard.walk import traversal
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers.pools import PoolMemory
from nbsafe.snapshot.route import Route

_ROOT = "object"


@dataclass(frozen=True, repr=False)
class Report:
    """True if a spawned worker can load and use the object. Its repr says what is wrong."""

    diagnostics: tuple[Diagnostic, ...]

    def __bool__(self) -> bool:
        return not self.diagnostics

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics)) or "ok: a newly spawned worker loaded it"


def check(obj: object, *, timeout: float = 60.0) -> Report:
    """Sends `obj` to a newly spawned process with multiprocessing's pickler, and reports what goes wrong.

    The object is loaded but not called. The process is ended after `timeout` seconds.
    """
    return examine(obj, timeout, Sources(ShellLog.here().log), ())


def examine(obj: object, timeout: float, sources: Sources, sites: Sequence[Site]) -> Report:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    route = Route("multiprocessing", "pickle", "spawn", starts_process=True)
    objects = {_ROOT: obj}
    case = Case(
        route, objects, traversal.survey(route, objects, traversal.AFTER_A_FAILURE), sources, sites, PoolMemory()
    )
    failure = _send_to_new_process(obj, timeout)
    if failure is None:  # the worker has the last word on loading; what is left are failures that come with use
        case.survey.obstacles = [
            each for each in case.survey.obstacles if each.visit.carried_as and not each.visit.if_marked
        ]
    problems = checks.run(checks.IN_A_NEW_PROCESS, case)
    if failure is None:
        problems = [problem for problem in problems if not problem.when_loading]
    elif not any(problem.code < "NB200" for problem in problems):
        path = case.namer.parts(Trail(obj, "root", _ROOT))
        problems.insert(0, replace(failure, path=path))
    return Report(tuple(reporting.diagnose(case, problem) for problem in problems))


def _send_to_new_process(obj: object, timeout: float) -> Problem | None:
    outcome = probe.load(lambda file: ForkingPickler(file).dump(obj), timeout)
    match outcome:
        case probe.Outcome("unsent", raised):
            advice = "run `pickle.dumps` on it to see the traceback"
            return _failure("NB103", "it cannot be sent to workers", f"pickling it raised `{raised}`", advice)
        case probe.Outcome("slow", _):
            advice = "look for slow work in `__setstate__` or at the top of a module, or allow more time"
            return _failure("NB105", "a worker did not finish loading it", f"it was ended after {timeout:g} s", advice)
        case probe.Outcome("died", code):
            advice = 'look at what `__setstate__` does; in a script, put the call under `if __name__ == "__main__":`'
            return _failure("NB105", "a worker ended while loading it", f"its exit code was {code}", advice)
        case probe.Outcome("raised", note):
            return _failure("NB105", "a worker cannot load it", note, "fix that error, or send plain data instead")
    return None


def _failure(code: str, message: str, note: str, advice: str) -> Problem:
    return Problem(code, (), message, (), (note,), advice)
