"""The guard at the moment of a call: what to check, how often, and whether to stop the call."""

from __future__ import annotations

import contextvars
import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any, Protocol

from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import evidence, reporting
from nbsafe.guard.case import Case
from nbsafe.guard.locating import Site, sites_of
from nbsafe.guard.objects import own_name
from nbsafe.guard.rules import checks, nb103_unsendable_object, nb105_cannot_rebuild, nb201_result, nb202_exception
from nbsafe.guard.rules import nb310_repeated_draws as nb310
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.sources import Sources
from nbsafe.guard.walk import traversal
from nbsafe.guard.walk.frontier import Limits
from nbsafe.guard.walk.survey import Survey
from nbsafe.guard.workers.inheritance import kernel_state
from nbsafe.guard.workers.pools import Pools
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.listener import Follower, Objects, Returned
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.tasks.kernel.host import Host

# A loop of like calls is checked this many times, and from then on for about a hundredth of its running time.
ALWAYS_CHECKED = 8
_REST = 100
_IF_SPAWNED = "this is how the call would go on Windows and macOS; here its workers are forked"


class GuardSettings(Protocol):
    guard: Any
    assume_spawn: Any


@dataclass
class _Repeats:
    count: int = 0
    rest_until: float = 0.0


class Guard:
    def __init__(self, sources: Sources, settings: GuardSettings) -> None:
        self.sources, self.settings = sources, settings
        self.pools = Pools()
        self._repeats: dict[Hashable, _Repeats] = {}
        self._repeats_cell = sources.current
        # For failures that a pool's own thread reports: where the pool was last called, and with which task.
        self._latest: weakref.WeakKeyDictionary[object, tuple[list[Site], str | None]] = weakref.WeakKeyDictionary()

    @property
    def is_strict(self) -> bool:
        return bool(self.settings.guard == "raise")

    def departing(self, route: Route, objects: Objects) -> ParallelCallError | Follower | None:
        if self._repeats_cell is not self.sources.current:
            self._repeats, self._repeats_cell = {}, self.sources.current
        likeness = _likeness(route, objects)
        repeats = self._repeats.get(likeness) or self._repeats.setdefault(likeness, _Repeats())
        started = time.perf_counter()
        if started < repeats.rest_until:
            return None
        error, follower = self._check(route, objects)
        repeats.count += 1
        if error is None and repeats.count >= ALWAYS_CHECKED:
            now = time.perf_counter()
            repeats.rest_until = now + _REST * (now - started)
        return follower if error is None else error

    def _check(self, route: Route, objects: Objects) -> tuple[ParallelCallError | None, Follower | None]:
        sites, follower = self._sites(route), None
        if route.pool is not None and "initializer" not in objects:
            self._latest[route.pool] = (sites, own_name(objects.get("task")))
        case = self.case(route, objects, sites)
        case.pool.note_initializer(case.survey, objects)
        problems = evidence.confirmed(case, checks.FAILURES + checks.DIFFERENCES, trusts_model=self.is_strict)
        if not any(problem.when_loading for problem in problems):  # else workers will not get to run it
            case.pool.has_initializer |= "initializer" in objects
            case.pool.has_had_tasks |= "initializer" not in objects
            if "initializer" not in objects:
                with surviving("checking a call's random numbers"):
                    draws, follower = nb310.check(case, lambda: self._reporter(case), strict=self.is_strict)
                    problems += draws
                problems += checks.run(checks.HAZARDS, case)
        problems = problems or checks.run(checks.ADVISORIES, case)
        if self.settings.assume_spawn and route.start_method == "fork":
            imagined = self.case(route._replace(start_method="spawn", inherited=False, hangs=False), objects, sites)
            # There, locks would have been made for spawned workers too.
            imagined.survey.obstacles = [each for each in imagined.survey.obstacles if each.cause != "fork_lock"]
            found = evidence.confirmed(imagined, checks.IN_A_NEW_PROCESS, trusts_model=True)
            problems += [replace(each, notes=(*each.notes, _IF_SPAWNED), when_loading=False) for each in found]
        return self.report(case, problems), follower

    def _reporter(self, case: Case) -> Callable[[Problem], None]:
        """Shows a problem under this call's cell, later and from any thread. It keeps none of the call's objects."""
        bare = Case(Route(case.route.call), {}, Survey(), self.sources, case.sites, self.pools.of(None))
        context = contextvars.copy_context()  # where ipykernel keeps the request that output answers

        def report(problem: Problem) -> None:
            with Host.here().output_lock:  # so that no worker is forked with a stream's lock held
                context.copy().run(self.report, bare, [problem])

        return report

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        case = self.case(route._replace(hangs=False), objects, self._sites(route), traversal.AFTER_A_FAILURE)
        problems = checks.run(checks.FAILURES, case)
        if route.trial is None:  # the walk only resembles this pickler, which may well send what the walk would not
            problems = [problem for problem in problems if not problem.when_loading]
        if not problems and any(isinstance(each, RecursionError) for each in (error, error.__cause__)):
            problems = [nb103_unsendable_object.too_deep(case)]
        self.report(case, problems)

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> ParallelCallError | None:
        case = self.case(route, objects, self._sites(route), traversal.AFTER_A_FAILURE)
        problems = [problem for problem in checks.run(checks.FAILURES, case) if problem.when_loading]
        return self.report(case, problems or [nb105_cannot_rebuild.unforeseen(case, raised)])

    def sending_names(self, route: Route, named: Objects) -> ParallelCallError | None:
        case = self.case(route._replace(by_name=True), named, self._sites(route), traversal.AFTER_A_FAILURE)
        if not any(evidence.workers_lack(case, name) for name in named):
            return None
        return self.report(case, [problem for problem in checks.run(checks.FAILURES, case) if problem.when_loading])

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None
    ) -> ParallelCallError | None:
        sites = self._sites(route)
        task = self._latest.get(route.pool, ([], None))[1] if route.pool is not None else None
        case = Case(route, {}, Survey(), self.sources, sites, self.pools.of(route.pool))
        explain = nb202_exception.explain if kind == "exception" else nb201_result.explain
        return self.report(case, [explain(case, task, error, culprit)])

    def workers_started(self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None) -> None:
        if start_method == "cluster":
            self.pools.forget(pool)
        else:
            inherits = (lambda: kernel_state(self.sources)) if start_method == "fork" else None
            self.pools.of(pool).add_worker(has_ended, inherits)

    def retires_workers(self, pool: object) -> bool:
        return self.pools.of(pool).forget_workers_if_outdated()

    def case(
        self, route: Route, objects: Objects, sites: Sequence[Site], limits: Limits = traversal.BEFORE_A_CALL
    ) -> Case:
        pool = self.pools.of(route.pool)
        if route.start_method == "cluster" and pool.was_forked:
            route = route._replace(start_method="fork")
        return Case(route, objects, traversal.survey(route, objects, limits), self.sources, sites, pool)

    def _sites(self, route: Route) -> list[Site]:
        sites = sites_of(sys._getframe(), self.sources)
        if not sites and route.pool is not None:
            sites = self._latest.get(route.pool, ([], None))[0]
        cell = self.sources.current
        return sites or sites_of(sys._current_frames().get(cell.thread) if cell else None, self.sources)

    def report(self, case: Case, problems: Sequence[Problem]) -> ParallelCallError | None:
        return reporting.report(case, problems, strict=self.is_strict)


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
