"""`nbsafe.check` and `%portable check`: load an object in a really spawned process, as Windows and macOS would.

The process decides whether the object loads. The walk explains why not, and adds what would fail only once it is used,
such as a connection that a portable function reads as a global. The new process runs `check_worker.py`, and the rest
runs in the caller's.
"""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard import check_worker, reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import notebook, own_name, variable_of
from nbsafe.guard.rules import running
from nbsafe.guard.sources import ShellSources
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.paths import Visit
from nbsafe.libraries import trials
from nbsafe.libraries.hooks import unwatched
from nbsafe.snapshot.route import Route

_TRIAL = functools.partial(trials.with_class, ForkingPickler, at_start=True)
_ROUTE = Route("multiprocessing", "pickle", "spawn", starts_process=True, trial=_TRIAL)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """True if a spawned worker can load and use the object. Its repr says what is wrong, or else what was checked."""

    diagnostics: tuple[Diagnostic, ...]
    checked: str

    def __bool__(self) -> bool:
        return not self.diagnostics

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics)) or f"ok: a newly spawned worker loaded {self.checked}"


def check(obj: object, *, timeout: float = 60.0) -> CheckReport:
    """Sends `obj` to a newly spawned process with multiprocessing's pickler, and reports what goes wrong.

    The object is loaded but not called. The process is ended after `timeout` seconds.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    sources, objects = ShellSources.here().sources, {"object": obj}
    found = walker.walk(_ROUTE, objects, thorough=True)
    call = CheckedCall(_ROUTE, sources, sources.lines_on_stack(sys._getframe()), objects, found)
    failure = _send_to_new_process(obj, timeout)
    if failure is None:
        # It loaded, so the walk was wrong about any obstacle to that. But a global of portable code that cannot
        # travel loads as a placeholder, and fails only when it is used.
        found.obstacles = [each for each in found.obstacles if each.visit.in_global]
        problems = [problem for problem in running.failures(call) if not problem.when_loading]
    else:
        problems = running.failures(call) or [failure]
    diagnostics = tuple(reporting.diagnose(call, problem) for problem in problems + running.differences(call))

    name = variable_of(obj) or own_name(obj)
    checked = f"`{name}`" if name else f"this `{type(obj).__name__}`"
    if reads := quoted(read.key for read in found.reads if read.key in notebook() and read.key != name):
        checked += f", with {reads}"
    return CheckReport(diagnostics, f"{checked}; it was not called" if callable(obj) or found.functions else checked)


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
    context, words = multiprocessing.get_context("spawn"), Visit(obj, "object").words()
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="nbsafe-check-") as folder, ours, theirs:
        path = os.path.join(folder, "object.pickle")
        process = context.Process(target=check_worker.load, args=(_PickleFile(obj, path), theirs), daemon=True)
        try:
            _start_unnoticed(process)
        except Exception as error:
            if not os.path.exists(path):
                raise  # no process can be started here, whatever the object
            note = f"pickling it raised `{type(error).__name__}`"
            return Problem("NB103", "it cannot be sent to workers", words, [note], "try `pickle.dumps` to see why")
        try:
            if not wait([ours, process.sentinel], timeout):
                message, note = "a worker did not finish loading it", f"it was ended after {timeout:g} s"
                advice = "look for slow work in `__setstate__` or at the top of a module, or allow more time"
            elif not ours.poll():
                process.join()
                message, note = "a worker ended while loading it", f"its exit code was {process.exitcode}"
                advice = 'look at `__setstate__`; in a script, put the call under `if __name__ == "__main__":`'
            else:
                message, note, advice = "a worker cannot load it", ours.recv(), "fix that error, or send plain data"
        finally:
            process.kill()
            process.join()
    return Problem("NB105", message, words, [note], advice) if note else None


def _start_unnoticed(process: Any) -> None:
    """Starts it without the guard checking this call too, and without a trace on the user's later calls."""
    default = multiprocessing.get_start_method(allow_none=True)
    # JupyterLab's debugger would rewrite the child's command line, and the child would wait for it to attach.
    without_debugger = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)
    try:
        with unwatched(), without_debugger():
            process.start()
    finally:  # spawning fixes the default start method, and a later `set_start_method` would fail
        multiprocessing.set_start_method(default, force=True)
