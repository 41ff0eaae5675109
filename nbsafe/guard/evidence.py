"""Keeps, of what the walk foresees, only what the library's real pickler or a real worker bears out.

The walk is a model. It may choose what to look at and explain a failure, but a false alarm from it would stop a
notebook that works. What is dropped here is not lost: if the call does fail, the adapter reports that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nbsafe.guard.case import Case
from nbsafe.guard.objects import variables
from nbsafe.guard.rules import checks
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import Obstacle
from nbsafe.guard.workers import main_file
from nbsafe.libraries import pickles, trials

_SECONDS_FOR_A_PROBE = 30


def confirmed(case: Case, rules: Sequence[checks.Check], *, trusts_model: bool = False) -> list[Problem]:
    """What these rules find. With `trusts_model`, the pickler is still asked, but not a worker."""
    problems = checks.run(rules, case)
    if not problems or not (any(map(_is_in_pickle, case.survey.obstacles)) or any(map(_is_loading, problems))):
        return problems
    if case.route.trial is None:
        return problems if trusts_model else _if_it_loads(_if_it_pickles(case, rules))
    with trials.pickled(case.route, case.objects) as data:
        if data is None:  # the library will raise its own error, so nothing can hang
            return [replace(problem, when_loading=False) for problem in problems]
        problems = _if_it_pickles(case, rules)
        if trusts_model or not any(map(_is_loading, problems)) or _fails_to_load(case, data):
            return problems
    return _if_it_loads(problems)


def _is_in_pickle(obstacle: Obstacle) -> bool:
    """Whether it would make the library's pickler raise. The others show only in a worker."""
    is_at_use = obstacle.visit.carried_as is not None or obstacle.cause in ("left_behind", "overload")
    return not (obstacle.when_loading or obstacle.visit.if_marked or is_at_use)


def _is_loading(problem: Problem) -> bool:
    return problem.when_loading


def _if_it_pickles(case: Case, rules: Sequence[checks.Check]) -> list[Problem]:
    case.survey.obstacles = [each for each in case.survey.obstacles if not _is_in_pickle(each)]
    return checks.run(rules, case)


def _if_it_loads(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.when_loading]


def _fails_to_load(case: Case, data: bytes) -> bool:
    route, pool = case.route, case.pool
    # Code that a worker has run may have defined any name there. If the worker will say so itself, it decides.
    may_have_more = route.reports and (pool.has_initializer or (route.hangs and pool.has_had_tasks))
    if not may_have_more and any(workers_lack(case, name) for name in pickles.main_references(data)):
        return True
    if route.reports:
        return False
    from nbsafe.guard import probe

    fork, unpickler = route.start_method == "fork", "dill" if route.pickler == "dill" else "pickle"
    outcome = probe.load(lambda file: file.write(data), _SECONDS_FOR_A_PROBE, fork=fork, unpickler=unpickler)
    return outcome.kind in ("raised", "died")


def workers_lack(case: Case, qualified_name: str) -> bool:
    """Whether the `__main__` that workers start with certainly has no such name."""
    name, route = qualified_name.partition(".")[0], case.route
    if name not in variables():
        return False
    if route.start_method == "fork":
        workers = case.pool.oldest()
        return workers is not None and workers.inherited is not None and name not in workers.inherited
    return not (main_file.is_run_by_workers(route) and main_file.may_define(name))
