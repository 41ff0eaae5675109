"""Keeps, of the failures that the walk foresees, only those that the library's pickler or a real worker bears out.

The walk is a model. It may choose what to look at and explain a failure, but a false alarm from it would stop a
notebook that works. What is dropped here is not lost: if the call does fail, the adapter reports that. This runs in the
kernel, before a call.

| The walk foresees | The evidence | Without it |
| --- | --- | --- |
| The pickler will raise | A trial with the library's own pickler does | Nothing is said |
| A worker lacks a name | The trial's bytes ask for that name in `__main__` | As below |
| A worker fails to load it | The real worker's failure, if its adapter hears of that | A warning that stops nothing |
"""

from __future__ import annotations

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import variables
from nbsafe.guard.rules import running
from nbsafe.guard.workers import files
from nbsafe.libraries import pickles, trials


def confirmed_failures(call: CheckedCall, *, trusts_model: bool) -> list[Problem]:
    """The reasons why the task will not reach its worker, as far as the evidence supports them.

    The trial pickle is made only if a failure is foreseen, so most calls do not pay for one. A problem that keeps
    `when_loading` may stop the call. With `trusts_model`, the walk is believed about what a worker will fail to load.
    """
    route, problems = call.route, running.failures(call)
    if not problems:
        return []
    # A pickler that the user has replaced gets no trial. It is taken to succeed, and its bytes to name nothing.
    data = trials.pickled(route, call.objects) if route.trial else b""
    if data is not None:
        call.found.obstacles = [each for each in call.found.obstacles if each.stage != "sending"]
        problems = running.failures(call)
        if trusts_model or _names_what_workers_lack(call, data):
            return problems
        if route.reports or not route.trial:  # the real worker decides, and its failure is explained then
            return [problem for problem in problems if not problem.when_loading]
    # Either the library will raise its own error, or there is enough for a warning but not to stop the call.
    return [problem._replace(when_loading=False) for problem in problems]


def _names_what_workers_lack(call: CheckedCall, data: bytes) -> bool:
    """Whether the library's own bytes ask for a name in `__main__` that no worker has.

    Code that a worker has run may have defined any name there, so if it will report its failure, it is left to do so.
    """
    route, pool = call.route, call.pool
    if route.reports and (pool.initializer.exists or (route.hangs and pool.has_had_tasks)):
        return False
    return any(workers_lack(call, name) for name in pickles.main_references(data))


def workers_lack(call: CheckedCall, qualified_name: str) -> bool:
    """Whether the `__main__` that workers start with certainly has no such name, though the notebook has.

    A forked worker lacks a name that was first bound after the fork. A spawned one lacks every name of the notebook's,
    unless it runs a main file that may define it.
    """
    name = qualified_name.partition(".")[0]
    if call.is_forked:
        at_fork = call.pool.at_fork()
        return name in variables() and at_fork is not None and name not in at_fork.variables
    return name in variables() and not files.workers_may_define(call.route, name)
