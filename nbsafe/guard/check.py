"""`nbsafe.check` and `%portable check`: load an object in a really spawned process, as Windows and macOS would.

The process decides whether the object loads. The walk explains why not, and adds what would fail only once it is used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard import new_process, reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import CallSite
from nbsafe.guard.objects import is_notebook_function, notebook, own_name
from nbsafe.guard.rules import running as rules
from nbsafe.guard.sources import ShellLog, Sources
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.snapshot.route import Route

_ROOT = "object"
_ROUTE = Route("multiprocessing", "pickle", "spawn", starts_process=True)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """True if a spawned worker can load and use the object. Its repr says what is wrong, or else what was checked."""

    diagnostics: tuple[Diagnostic, ...]
    checked: str = "it"

    def __bool__(self) -> bool:
        return not self.diagnostics

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics)) or f"ok: a newly spawned worker loaded {self.checked}"


def check(obj: object, *, timeout: float = 60.0) -> CheckReport:
    """Sends `obj` to a newly spawned process with multiprocessing's pickler, and reports what goes wrong.

    The object is loaded but not called. The process is ended after `timeout` seconds.
    """
    return examine(obj, timeout, Sources(ShellLog.here().log))


def examine(
    obj: object, timeout: float, sources: Sources, sites: Sequence[CallSite] = (), expression: str = ""
) -> CheckReport:
    """`expression` is what the user typed for the object."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    objects = {_ROOT: obj}
    call = CheckedCall(_ROUTE, sources, sites, objects, walker.walk(_ROUTE, objects, walker.AFTER_A_FAILURE))
    failure = _send_to_new_process(obj, timeout)
    if failure is None:
        in_use = [each for each in call.found.obstacles if each.visit.in_global and not each.visit.if_marked]
        call.found.obstacles = in_use
        problems = [problem for problem in rules.run(rules.IN_A_NEW_PROCESS, call) if not problem.when_loading]
    else:
        problems = rules.run(rules.IN_A_NEW_PROCESS, call)
        if not any(problem.code.startswith("NB1") for problem in problems):  # the walk cannot explain it
            problems.insert(0, replace(failure, path=call.namer.parts(ObjectPath(obj, "root", _ROOT))))
    diagnostics = tuple(reporting.diagnose(call, problem) for problem in problems)
    return CheckReport(diagnostics, _what_was_checked(call, obj, expression))


def _what_was_checked(call: CheckedCall, obj: object, expression: str) -> str:
    name = expression or call.namer.variable(obj) or own_name(obj)
    what = f"`{name}`" if name else f"this `{type(obj).__name__}`"
    reads = [read.name for read in call.found.reads if read.name in notebook() and read.name != name]
    along = f", with {quoted(reads)}" if reads else ""
    has_code = callable(obj) or any(is_notebook_function(visit.obj) for visit in call.found.functions)
    return f"{what}{along}{'; it was not called' if has_code else ''}"


def _send_to_new_process(obj: object, timeout: float) -> Problem | None:
    kind, detail = new_process.load(lambda file: ForkingPickler(file).dump(obj), timeout)
    if kind == "loaded":
        return None
    if kind == "unsent":
        message, note = "it cannot be sent to workers", f"pickling it raised `{detail}`"
        return Problem("NB103", (), message, (), (note,), "run `pickle.dumps` on it to see the traceback")
    if kind == "slow":
        message, note = "a worker did not finish loading it", f"it was ended after {timeout:g} s"
        advice = "look for slow work in `__setstate__` or at the top of a module, or allow more time"
    elif kind == "died":
        message, note = "a worker ended while loading it", f"its exit code was {detail}"
        advice = 'look at what `__setstate__` does; in a script, put the call under `if __name__ == "__main__":`'
    else:
        message, note, advice = "a worker cannot load it", detail, "fix that error, or send plain data instead"
    return Problem("NB105", (), message, (), (note,), advice)
