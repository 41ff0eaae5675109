"""`nbsafe.check` and `%portable check`: load an object in a really spawned process, as Windows and macOS would.

The process decides whether the object loads. The walk explains why not, and adds what would fail only once it is used,
such as a connection that a portable function reads as a global. The new process runs `check_worker.py`, and the rest
runs in the caller's.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard import check_worker, reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import CallSite
from nbsafe.guard.objects import is_notebook_function, notebook, own_name
from nbsafe.guard.rules import running as rules
from nbsafe.guard.sources import ShellLog, Sources
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.libraries.hooks import unwatched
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
    """Does the work of `check`, and of `%portable check`, which also knows the line that asks.

    `expression` is what the user typed for the object. Nothing is shown here: the report holds the diagnostics.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    objects = {_ROOT: obj}
    call = CheckedCall(_ROUTE, sources, sites, objects, walker.walk(_ROUTE, objects, walker.AFTER_A_FAILURE))
    failure = _send_to_new_process(obj, timeout)
    if failure is None:
        # It loaded, so the walk was wrong about any obstacle to that. But a global of portable code that cannot
        # travel loads as a placeholder, and fails only when it is used.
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
    """The end of the "ok" message: the object's name, the globals that it reads, and that it was not called."""
    name = expression or call.namer.variable(obj) or own_name(obj)
    what = f"`{name}`" if name else f"this `{type(obj).__name__}`"
    reads = [read.name for read in call.found.reads if read.name in notebook() and read.name != name]
    along = f", with {quoted(reads)}" if reads else ""
    has_code = callable(obj) or any(is_notebook_function(visit.obj) for visit in call.found.functions)
    return f"{what}{along}{'; it was not called' if has_code else ''}"


class _PickleFile:
    """Writes the object to a file when it is itself pickled, and arrives as that file's path.

    That is while the process starts, the only time when locks and queues may travel. The bytes go through a file
    because `start` would block for good if the child died with a large pickle left to read.
    """

    def __init__(self, obj: object, path: str) -> None:
        self._obj, self._path = obj, path

    def __reduce__(self) -> tuple[Any, ...]:
        with open(self._path, "wb") as file:
            ForkingPickler(file).dump(self._obj)
        return str, (self._path,)


def _send_to_new_process(obj: object, timeout: float) -> Problem | None:
    """Has a newly spawned process load the object. Gives None if it did, and otherwise what went wrong.

    The object may not pickle (NB103). Or the process may run out of time, die, or report an error (NB105).
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="nbsafe-check-") as folder, ours, theirs:
        path = os.path.join(folder, "object.pickle")
        process = context.Process(target=check_worker.load, args=(_PickleFile(obj, path), theirs), daemon=True)
        try:
            _start_unnoticed(process)
        except Exception as error:
            if not os.path.exists(path):
                raise  # no process can be started here, whatever the object
            note, advice = f"pickling it raised `{type(error).__name__}`", "run `pickle.dumps` on it to see why"
            return Problem("NB103", (), "it cannot be sent to workers", (), (note,), advice)
        try:
            if not wait([ours, process.sentinel], timeout):
                message, note = "a worker did not finish loading it", f"it was ended after {timeout:g} s"
                advice = "look for slow work in `__setstate__` or at the top of a module, or allow more time"
            elif not ours.poll():
                process.join()
                message, note = "a worker ended while loading it", f"its exit code was {process.exitcode}"
                advice = 'look at `__setstate__`; in a script, put the call under `if __name__ == "__main__":`'
            elif note := ours.recv():
                message, advice = "a worker cannot load it", "fix that error, or send plain data instead"
            else:
                return None
        finally:
            process.kill()
            process.join()
            process.close()
    return Problem("NB105", (), message, (), (note,), advice)


def _start_unnoticed(process: Any) -> None:
    """Starts it without the guard checking this call too, and without a trace on the user's later calls."""
    had_no_default = multiprocessing.get_start_method(allow_none=True) is None
    # JupyterLab's debugger would rewrite the child's command line, and the child would wait for it to attach.
    without_debugger = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    try:
        with unwatched(), without_debugger():
            process.start()
    finally:
        if had_no_default:  # spawning fixes the default start method, and a later `set_start_method` would fail
            multiprocessing.set_start_method(None, force=True)
