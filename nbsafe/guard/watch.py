"""The guard at the moment of a call: what to check, how often, and whether to stop the call."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Protocol

from nbsafe.diagnostics.catalogue import CODES
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.diagnostics.output import policy, publish
from nbsafe.guard import judging, obstacles, returns, stale, walk
from nbsafe.guard.frontier import Limits
from nbsafe.guard.locating import Site, is_ignored, sites_of
from nbsafe.guard.objects import own_name
from nbsafe.guard.pools import Pools
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.sources import CellLog
from nbsafe.guard.survey import Survey
from nbsafe.senders.listener import Objects, Returned
from nbsafe.wire.route import Route, StartMethod

# A loop of like calls is checked this many times, and from then on for about a hundredth of its running time.
ALWAYS_CHECKED = 8
_REST = 100
MOST_OF_ONE_CODE = 3


class GuardSettings(Protocol):
    guard: Any
    assume_spawn: Any


@dataclass
class _Repeats:
    count: int = 0
    rest_until: float = 0.0


class Guard:
    def __init__(self, log: CellLog, settings: GuardSettings) -> None:
        self.log, self.settings = log, settings
        self.pools = Pools()
        self.shell_thread = threading.main_thread().ident or 0
        self._repeats: dict[Hashable, _Repeats] = {}
        self._repeats_cell = log.current
        # For failures that a pool's own thread reports: where the pool was last called, and with which task.
        self._latest: weakref.WeakKeyDictionary[object, tuple[list[Site], str | None]] = weakref.WeakKeyDictionary()

    def departing(self, route: Route, objects: Objects) -> ParallelCallError | None:
        if self._repeats_cell is not self.log.current:
            self._repeats, self._repeats_cell = {}, self.log.current
        likeness = _likeness(route, objects)
        repeats = self._repeats.get(likeness) or self._repeats.setdefault(likeness, _Repeats())
        started = time.perf_counter()
        if started < repeats.rest_until:
            return None
        error = self._check(route, objects)
        repeats.count += 1
        if error is None and repeats.count >= ALWAYS_CHECKED:
            now = time.perf_counter()
            repeats.rest_until = now + _REST * (now - started)
        return error

    def _check(self, route: Route, objects: Objects) -> ParallelCallError | None:
        sites = self._sites(route)
        if route.pool is not None and "initializer" not in objects:
            self._latest[route.pool] = (sites, own_name(objects.get("task")))
        case = self.case(route, objects, sites)
        stale.remember_initializer(case)
        problems = judging.run(judging.FAILURES + judging.DIFFERENCES, case) or judging.run(judging.ADVISORIES, case)
        if self.settings.assume_spawn and route.start_method == "fork":
            imagined = self.case(judging.as_if_spawned(route), objects, sites)
            # There, locks would have been made for spawned workers too.
            imagined.survey.obstacles = [each for each in imagined.survey.obstacles if each.cause != "fork_lock"]
            problems += map(judging.only_if_spawned, judging.run(judging.IN_A_NEW_PROCESS, imagined))
        return self.report(problems, sites, route.hangs)

    def failed(self, route: Route, objects: Objects, error: BaseException) -> ParallelCallError | None:
        sites = self._sites(route)
        case = self.case(route, objects, sites, walk.AFTER_A_FAILURE)
        problems = judging.run(judging.FAILURES, case)
        if not problems and any(isinstance(each, RecursionError) for each in (error, error.__cause__)):
            problems = [obstacles.too_deep(case)]
        return self.report(problems, sites, route.hangs)

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None
    ) -> ParallelCallError | None:
        sites = self._sites(route)
        task = self._latest.get(route.pool, ([], None))[1] if route.pool is not None else None
        case = Case(route, {}, Survey(), self.log, sites, self.pools.of(route.pool))
        return self.report([returns.explain(case, task, error, kind, culprit)], sites, route.hangs)

    def workers_started(self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None) -> None:
        if start_method == "cluster":
            self.pools.forget(pool)
        else:
            inherits = (lambda: judging.kernel_state(self.log)) if start_method == "fork" else None
            self.pools.of(pool).add_worker(has_ended, inherits)

    def case(self, route: Route, objects: Objects, sites: Sequence[Site], limits: Limits = walk.BEFORE_A_CALL) -> Case:
        return Case(route, objects, walk.survey(route, objects, limits), self.log, sites, self.pools.of(route.pool))

    def _sites(self, route: Route) -> list[Site]:
        sites = sites_of(sys._getframe(), self.log)
        if not sites and route.pool is not None:
            sites = self._latest.get(route.pool, ([], None))[0]
        return sites or sites_of(sys._current_frames().get(self.shell_thread), self.log)

    def report(self, problems: Sequence[Problem], sites: Sequence[Site], hangs: bool) -> ParallelCallError | None:
        """Shows what the running cell has not shown yet. Gives the error that should stop the call, if any."""
        error = None
        shown: Counter[str] = Counter()
        for problem in problems:
            if policy.silences(problem.code) or is_ignored(sites, problem.code):
                continue
            is_warning = CODES[problem.code].severity != "note"
            stops = (hangs and problem.when_loading) or (is_warning and self.settings.guard == "raise")
            new = [subject for subject in problem.subjects if policy.is_new((problem.code, subject))]
            if new or (stops and error is None):
                diagnostic = judging.diagnose(problem, sites, self.log, stops)
                shown[problem.code] += bool(new)
                if new and shown[problem.code] <= MOST_OF_ONE_CODE:
                    publish(diagnostic)
                if stops and error is None:
                    error = ParallelCallError(diagnostic)
        return error


def _likeness(route: Route, objects: Objects) -> Hashable:
    """Equal for the calls of one loop: the same code, for the same workers, with arguments of the same classes."""
    task: Any = objects.get("task")
    args = objects.get("args")
    cls = type(task)
    if cls is MethodType or cls is functools.partial:
        task = task.__func__ if cls is MethodType else task.func
    identity = id(task.__code__) if type(task) is FunctionType else own_name(task) or id(type(task))
    kinds = tuple(map(id, map(type, args if type(args) is tuple else objects.values())))
    return route.call, id(route.pool), identity, kinds
