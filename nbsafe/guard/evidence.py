"""Keeps, of what the walk foresees, only what the library's real pickler or a real worker bears out.

The walk is a model. It may choose what to look at and explain a failure, but a false alarm from it would stop a
notebook that works. What is dropped here is not lost: if the call does fail, the adapter reports that.

| The walk foresees | The evidence | Without it |
| --- | --- | --- |
| The pickler will raise | A trial with the library's own pickler does | Nothing is said |
| A worker lacks a name | The trial's bytes ask for that name in `__main__` | As below |
| A worker fails to load it | The real worker's failure, if its adapter hears of that | A warning that stops nothing |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import variables
from nbsafe.guard.rules.running import Rule, run
from nbsafe.guard.walk.findings import Obstacle
from nbsafe.guard.workers import files
from nbsafe.libraries import pickles, trials


def confirmed(call: CheckedCall, rules: Sequence[Rule], *, trusts_model: bool = False) -> list[Problem]:
    """Runs these rules, and gives the problems that the evidence supports.

    The trial pickle is made only if a failure is foreseen, so most calls do not pay for one. A problem that keeps
    `when_loading` may stop the call. Obstacles that the trial disproves are removed from `call.found`.

    With `trusts_model`, the pickler is asked, but the walk is believed about what a worker will fail to load.
    """
    problems = run(rules, call)
    foresees_refusal = any(map(_makes_pickler_raise, call.found.obstacles))
    if not problems or not (foresees_refusal or _any_when_loading(problems)):
        return problems
    if call.route.trial is None:  # the user has replaced the pickler, so nothing can be confirmed
        return problems if trusts_model else _given_that_it_loads(_given_that_it_pickles(call, rules))
    with trials.pickled(call.route, call.objects) as data:
        if data is None:  # the library will raise its own error, so nothing can hang
            return [replace(problem, when_loading=False) for problem in problems]
        if foresees_refusal:
            problems = _given_that_it_pickles(call, rules)
        if trusts_model or not _any_when_loading(problems) or _names_what_workers_lack(call, data):
            return problems
    if call.route.reports:  # the real worker decides, and its failure is explained then
        return _given_that_it_loads(problems)
    return [replace(problem, when_loading=False) for problem in problems]  # enough for a warning, but not to stop


def _makes_pickler_raise(obstacle: Obstacle) -> bool:
    """Whether the library's pickler would raise on this obstacle, in the kernel.

    False for one that shows only in a worker: as the task is loaded, or once it runs.
    """
    shows_in_use = obstacle.visit.in_global is not None or obstacle.cause in ("left_behind", "overload")
    return not (obstacle.when_loading or obstacle.visit.if_marked or shows_in_use)


def _any_when_loading(problems: list[Problem]) -> bool:
    return any(problem.when_loading for problem in problems)


def _given_that_it_pickles(call: CheckedCall, rules: Sequence[Rule]) -> list[Problem]:
    """Drops the obstacles on which the pickler was expected to raise, and runs the rules again without them."""
    call.found.obstacles = [each for each in call.found.obstacles if not _makes_pickler_raise(each)]
    return run(rules, call)


def _given_that_it_loads(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.when_loading]


def _names_what_workers_lack(call: CheckedCall, data: bytes) -> bool:
    """Whether the library's own bytes ask for a name in `__main__` that no worker has.

    Code that a worker has run may have defined any name there, so if it will report its failure, it is left to do so.
    """
    route, pool = call.route, call.pool
    if route.reports and (pool.initializer.exists or (route.hangs and pool.has_had_tasks)):
        return False
    return any(workers_lack(call, name) for name in pickles.main_references(data))


def workers_lack(call: CheckedCall, qualified_name: str) -> bool:
    """Whether the `__main__` that workers start with certainly has no such name.

    A forked worker lacks a name that was first bound after the fork. A spawned one lacks every name of the notebook's,
    unless it runs a main file that may define it.
    """
    name = qualified_name.partition(".")[0]
    if name not in variables():
        return False
    if call.is_forked:
        at_fork = call.pool.at_fork()
        return at_fork is not None and name not in at_fork.variables
    return not files.workers_may_define(call.route, name)
