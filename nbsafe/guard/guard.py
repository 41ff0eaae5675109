"""The guard as adapters see it: it checks a call as that begins, and explains the failures that they report.

    before a call    departing          walks the first task, runs the rules, and may stop the call
                     sending_names      the library's real pickle names something in `__main__`
    after a failure  cannot_pickle      the kernel could not pickle a task
                     cannot_load        a worker could not load a task
                     cannot_return      a result or an exception could not come back
    about a pool     workers_started    notes what a new worker holds
                     retires_workers    says whether the workers have an outdated module

These methods are those of `nbsafe.libraries.listener.GuardInterface`, which says when each is called. All run in the
kernel, and some on a pool's own thread. An error that should end a call is returned, and never raised: the adapters
take any exception from the guard for a fault of nbsafe's.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from nbsafe.diagnostics.catalogue import is_note
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import evidence, reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import CallSite, sites_of
from nbsafe.guard.objects import function_behind, own_name
from nbsafe.guard.rules import nb105_cannot_rebuild, nb201_nb202_answer
from nbsafe.guard.rules import running as rules
from nbsafe.guard.sources import Sources
from nbsafe.guard.walk import walker
from nbsafe.guard.walk.parts import WalkLimits
from nbsafe.guard.watch import CellWatchers, Report
from nbsafe.guard.workers.pools import PoolState
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import context_for_output
from nbsafe.libraries.listener import Objects, Returned, TaskWatcher
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.tasks.mailbox import OUTPUT_LOCK

# A loop of like calls is checked this many times, and from then on for about a hundredth of its running time.
ALWAYS_CHECKED = 3
_REST = 100
_IF_SPAWNED = "this is how the call would go on Windows and macOS; here its workers are forked"


class GuardSettings(Protocol):
    """The two `%config` options that the guard reads. Their class belongs to a layer above it."""

    guard: Any
    assume_spawn: Any


@dataclass
class _Loop:
    """How often one cell's like calls (see `_likeness`) have been checked, and until when they go unchecked."""

    checks: int = 0
    rest_until: float = 0.0


class _LatestCall(NamedTuple):
    """The lines that made a pool's latest checked call, and the name of its task.

    They are for a failure that a pool's own thread reports, when the notebook's stack no longer shows the call.
    """

    sites: list[CallSite]
    task: str | None


class Guard:
    """Checks calls and explains failures, and remembers what it must of each pool and of the running cell.

    There is one for each `%load_ext`. It holds pools only weakly, and no task once its check has ended.
    """

    def __init__(self, sources: Sources, settings: GuardSettings) -> None:
        self.sources, self.settings = sources, settings
        self._pools: weakref.WeakKeyDictionary[object, PoolState] = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[object, _LatestCall] = weakref.WeakKeyDictionary()  # by pool
        self._start_cell()

    def _start_cell(self) -> None:
        self._cell = self.sources.current
        self._loops: dict[Hashable, _Loop] = {}
        self._watches = CellWatchers()

    @property
    def is_strict(self) -> bool:
        return bool(self.settings.guard == "raise")

    # Before a call.

    def departing(self, route: Route, objects: Objects) -> ParallelCallError | TaskWatcher | None:
        """Checks the call, unless it is one of a loop that has been checked lately.

        Gives the error that is to stop the call; or a function that is to see each task as it goes; or None.

        A check takes a few milliseconds, and a sampler may make a call every millisecond. A bad task that slips through
        is still explained when the library fails on it.
        """
        if self._cell is not self.sources.current:
            self._start_cell()
        loop = self._loops.setdefault(_likeness(route, objects), _Loop())
        started = time.perf_counter()
        if started < loop.rest_until and "initializer" not in objects:  # the checks of a pool's tasks depend on that
            return None
        error, watch = self._check(route, objects)
        loop.checks += 1
        if error is None and loop.checks >= ALWAYS_CHECKED:
            now = time.perf_counter()
            loop.rest_until = now + _REST * (now - started)
        return error or watch

    def _check(self, route: Route, objects: Objects) -> tuple[ParallelCallError | None, TaskWatcher | None]:
        """Walks the objects, runs the rules and shows what they find. Gives the error and the watcher, if any.

        A pool's start is a call too, whose objects are its initializer and `initargs`. What that initializer does is
        remembered, since it may give the pool's tasks something that they would otherwise lack.
        """
        call, watch = self._walk(route, objects), None
        is_initializer = "initializer" in objects
        if route.pool is not None and not is_initializer:
            self._latest[route.pool] = _LatestCall(list(call.sites), own_name(objects.get("task")))
        call.pool.initializer.learn(call.found, objects)
        problems = evidence.confirmed(call, rules.FAILURES + rules.DIFFERENCES, trusts_model=self.is_strict)
        will_run = not any(problem.when_loading for problem in problems)
        if will_run and is_initializer:
            call.pool.initializer.exists = True
        elif will_run:
            call.pool.has_had_tasks = True
            problems += rules.run(rules.HAZARDS, call)
            with surviving("watching what a call's tasks change"):
                report = self._reporter(call, with_notes=not problems)
                certain, watch = self._watches.begin(call, report, strict=self.is_strict)
                problems += certain
        # If there is a warning, only the warnings are shown. Otherwise the rules that give notes are run too.
        problems = _without_notes(problems) or problems + rules.run(rules.NOTES, call)
        if self.settings.assume_spawn and call.is_forked:
            problems += self._as_if_spawned(call)
        return self.report(call, problems), watch

    def _as_if_spawned(self, forked: CheckedCall) -> list[Problem]:
        """Checks a forked call again as if its workers were spawned, for the `assume_spawn` option.

        The call does work here, so none of these problems counts as a hang.
        """
        call = self._walk(forked.route._replace(start_method="spawn", inherited=False, hangs=False), forked.objects)
        # There, locks would have been made for spawned workers too.
        call.found.obstacles = [each for each in call.found.obstacles if each.cause != "fork_lock"]
        problems = evidence.confirmed(call, rules.IN_A_NEW_PROCESS, trusts_model=True)
        return [replace(each, notes=(*each.notes, _IF_SPAWNED), when_loading=False) for each in problems]

    def _reporter(self, call: CheckedCall, *, with_notes: bool) -> Report:
        """Gives what shows problems under this call's cell, later and from any thread. It keeps none of its objects."""
        bare = CheckedCall(Route(call.route.call), self.sources, call.sites)
        context = context_for_output()

        def report(problems: Sequence[Problem]) -> None:
            if problems := problems if with_notes else _without_notes(problems):
                with OUTPUT_LOCK:  # so that no worker is forked with a stream's lock held
                    context.copy().run(reporting.report, bare, problems, strict=False)

        return report

    # After a failure.

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        """Names the object on which the library's pickler failed, by a far deeper walk than is made before a call.

        The library raises its own error, so nothing can hang and nothing is returned.
        """
        call = self._walk(route._replace(hangs=False), objects, walker.AFTER_A_FAILURE)
        problems = rules.run(rules.FAILURES, call)
        if route.trial is None:  # the walk only resembles this pickler, which may well send what the walk would not
            problems = [problem for problem in problems if not problem.when_loading]
        self.report(call, problems)

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> ParallelCallError | None:
        """Explains a worker's failure to load a task: by a name or module that it lacks, or else as NB105."""
        call = self._walk(route, objects, walker.AFTER_A_FAILURE)
        return self.report(call, _failures_to_load(call) or [nb105_cannot_rebuild.explain(call, raised)])

    def sending_names(self, route: Route, named: Objects) -> ParallelCallError | None:
        """Reports the names in the library's real pickle that workers certainly lack. Otherwise it is silent."""
        call = self._walk(route._replace(by_name=True), named, walker.AFTER_A_FAILURE)
        is_missing = any(evidence.workers_lack(call, name) for name in named)
        return self.report(call, _failures_to_load(call)) if is_missing else None

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None
    ) -> ParallelCallError | None:
        call, latest = CheckedCall(route, self.sources, self._sites(route)), self._latest_call(route)
        return self.report(call, [nb201_nb202_answer.explain(call, kind, latest.task, error, culprit)])

    # Pools.

    def workers_started(self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None) -> None:
        """Notes what a worker that starts now will hold. For a cluster it means a restart, so all is forgotten."""
        if start_method == "cluster":  # it has been restarted
            self._pools.pop(pool, None)
        else:
            self._state_of(pool).add_worker(has_ended, self.sources if start_method == "fork" else None)

    def retires_workers(self, pool: object) -> bool:
        return self._state_of(pool).forget_workers_if_outdated()

    # Shared by all of those.

    def _state_of(self, pool: object | None) -> PoolState:
        """What is remembered of this pool. A single process has no pool, and gets a blank state that is not kept."""
        return PoolState() if pool is None else self._pools.setdefault(pool, PoolState())

    def _latest_call(self, route: Route) -> _LatestCall:
        return (route.pool is not None and self._latest.get(route.pool)) or _LatestCall([], None)

    def _walk(self, route: Route, objects: Objects, limits: WalkLimits = walker.BEFORE_A_CALL) -> CheckedCall:
        """Walks the objects, and gathers all that the rules need into a `CheckedCall`."""
        pool = self._state_of(route.pool)
        # Dask's route always says "cluster", though a local cluster may have forked its workers.
        if route.start_method == "cluster" and any(group.at_fork for group in pool.groups):
            route = route._replace(start_method="fork")
        found = walker.walk(route, objects, limits, pool.is_inherited)
        return CheckedCall(route, self.sources, self._sites(route), objects, found, pool)

    def _sites(self, route: Route) -> list[CallSite]:
        """The notebook's lines that lead to the call, innermost first.

        They come from this thread's stack. A pool's own thread has none there, so they then come from the pool's latest
        call; or else from the stack of the thread that runs the cell.
        """
        sites, cell = sites_of(sys._getframe(), self.sources) or self._latest_call(route).sites, self.sources.current
        return sites or sites_of(sys._current_frames().get(cell.thread) if cell else None, self.sources)

    def report(self, call: CheckedCall, problems: Sequence[Problem]) -> ParallelCallError | None:
        return reporting.report(call, problems, strict=self.is_strict)


def _without_notes(problems: Sequence[Problem]) -> list[Problem]:
    """A note would only distract from a warning about the same call."""
    return [problem for problem in problems if not is_note(problem.code)]


def _failures_to_load(call: CheckedCall) -> list[Problem]:
    return [problem for problem in rules.run(rules.FAILURES, call) if problem.when_loading]


def _likeness(route: Route, objects: Objects) -> Hashable:
    """Equal for the calls of one loop: the same code, by the same route, with arguments of the same classes."""
    task = function_behind(objects.get("task"))
    code = id(task.__code__) if type(task) is FunctionType else own_name(task) or id(type(task))
    args = objects.get("args")
    classes = tuple(id(type(each)) for each in (args if type(args) is tuple else objects.values()))
    return route.call, route.start_method, code, classes
