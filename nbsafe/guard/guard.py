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

import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MethodType
from typing import Any

from nbsafe.diagnostics.catalogue import is_note
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.guard import evidence, reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import own_name
from nbsafe.guard.rules import nb105_cannot_rebuild, nb201_nb202_answer, running
from nbsafe.guard.sources import Sources
from nbsafe.guard.walk import walker
from nbsafe.guard.watch import CellWatch
from nbsafe.guard.workers.pools import PoolState
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.listener import Objects, Returned, TaskWatcher
from nbsafe.snapshot.route import Route, StartMethod

# A loop of like calls is checked this many times, and from then on for about a hundredth of its running time.
_ALWAYS_CHECKED = 3
_REST = 100
_IF_SPAWNED = "this is how the call would go on Windows and macOS; here its workers are forked"


class Guard:
    """Checks calls and explains failures, and remembers what it must of each pool and of the running cell.

    There is one for each shell. It holds pools only weakly, and no task once its check has ended. `settings` has
    the options of `%config NBSafe`.
    """

    def __init__(self, sources: Sources, settings: Any) -> None:
        self.sources, self.settings = sources, settings
        self._pools: weakref.WeakKeyDictionary[object, PoolState] = weakref.WeakKeyDictionary()
        self._watch = CellWatch(None)
        # For each loop of like calls in the running cell: how often it was checked, and until when it rests.
        self._loops: dict[Hashable, tuple[int, float]] = {}

    @property
    def is_strict(self) -> bool:
        return bool(self.settings.guard == "raise")

    def departing(self, route: Route, objects: Objects) -> ParallelCallError | TaskWatcher | None:
        """Checks the call, unless it is one of a loop that has been checked lately.

        Gives the error that is to stop the call; or a function that is to see each task as it goes; or None.

        A check takes a few milliseconds, and a sampler may make a call every millisecond. A bad task that slips through
        is still explained when the library fails on it.
        """
        if self._watch.cell is not self.sources.current:
            self._watch, self._loops = CellWatch(self.sources.current), {}
        loop, started = _likeness(route, objects), time.perf_counter()
        checks, rest_until = self._loops.get(loop, (0, 0.0))
        if checks >= _ALWAYS_CHECKED and started < rest_until and "initializer" not in objects:
            return None
        answer = self._check(self._walk(route, objects, thorough=False))
        if not isinstance(answer, ParallelCallError):
            self._loops[loop] = checks + 1, started + _REST * (time.perf_counter() - started)
        return answer

    def _check(self, call: CheckedCall) -> ParallelCallError | TaskWatcher | None:
        """Runs the rules, and shows what they find.

        A pool's start is a call too, whose objects are its initializer and `initargs`. What that initializer does is
        remembered, since it may give the pool's tasks something that they would otherwise lack.
        """
        pool, watcher = call.pool, None
        pool.latest_sites, pool.latest_task = call.sites, own_name(call.objects.get("task"))
        pool.initializer.learn(call.found, call.objects)
        problems = evidence.confirmed_failures(call, trusts_model=self.is_strict)
        will_run = not any(problem.when_loading for problem in problems)
        if will_run:
            problems += running.differences(call)
        if will_run and "initializer" in call.objects:
            pool.initializer.exists = True
        elif will_run:
            pool.has_had_tasks = True
            with surviving("watching what a call's tasks change"):
                certain, watcher = self._watch.begin(call, strict=self.is_strict, with_notes=not problems)
                problems += certain
        # A note would only distract from a warning about the same call.
        problems = [problem for problem in problems if not is_note(problem.code)] or problems
        if self.settings.assume_spawn and call.is_forked:
            problems += self._as_if_spawned(call)
        return self.report(call, problems) or watcher

    def _as_if_spawned(self, forked: CheckedCall) -> list[Problem]:
        """Checks a forked call again as if its workers were spawned, for the `assume_spawn` option.

        The call does work here, so none of these problems counts as a hang.
        """
        route = forked.route._replace(start_method="spawn", inherited=False)
        call = self._walk(route, forked.objects, thorough=False)
        # There, locks would have been made for spawned workers too.
        call.found.obstacles = [each for each in call.found.obstacles if each.reason != walker.MADE_FOR_FORK]
        problems = evidence.confirmed_failures(call, trusts_model=True) + running.differences(call)
        return [each._replace(notes=[*each.notes, _IF_SPAWNED], when_loading=False) for each in problems]

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        """Names the object on which the library's pickler failed. The library raises its own error, so nothing hangs.

        A replaced pickler may well send what the walk expects a worker not to load, so that is left unsaid.
        """
        call = self._walk(route._replace(hangs=False), objects)
        self.report(call, [each for each in running.failures(call) if route.trial or not each.when_loading])

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> ParallelCallError | None:
        """Explains a worker's failure to load a task: by a name or module that it lacks, or else as NB105."""
        call = self._walk(route, objects)
        problems = [problem for problem in running.failures(call) if problem.when_loading]
        return self.report(call, problems or [nb105_cannot_rebuild.explain(call, raised)])

    def sending_names(self, route: Route, named: Objects) -> ParallelCallError | None:
        """Reports the names in the library's real pickle that workers certainly lack. Otherwise it is silent."""
        call = self._walk(route._replace(by_name=True, trial=None), named)
        is_missing = any(evidence.workers_lack(call, name) for name in named)
        return self.report(call, [each for each in running.failures(call) if is_missing and each.when_loading])

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None
    ) -> ParallelCallError | None:
        call = self._walk(route, {})
        return self.report(call, [nb201_nb202_answer.explain(call, kind, error, culprit)])

    def workers_started(self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None) -> None:
        """Notes what a worker that starts now will hold. For a cluster it means a restart, so all is forgotten."""
        if start_method == "cluster":
            self._pools.pop(pool, None)
        else:
            self._state_of(pool).add_worker(has_ended, self.sources if start_method == "fork" else None)

    def retires_workers(self, pool: object) -> bool:
        return self._state_of(pool).forget_workers_if_outdated()

    def _state_of(self, pool: object | None) -> PoolState:
        """What is remembered of this pool. A single process has no pool, and gets a blank state that is not kept."""
        return PoolState() if pool is None else self._pools.setdefault(pool, PoolState())

    def _walk(self, route: Route, objects: Objects, *, thorough: bool = True) -> CheckedCall:
        """Walks the objects, and gathers all that the rules need into a `CheckedCall`.

        The lines that lead to the call come from this thread's stack. A pool's own thread has none there, so they then
        come from the pool's latest call; or else from the stack of the thread that runs the cell.
        """
        pool, cell = self._state_of(route.pool), self.sources.current
        # Dask's route always says "cluster", though a local cluster may have forked its workers.
        if route.start_method == "cluster" and any(group.at_fork for group in pool.groups):
            route = route._replace(start_method="fork")
        sites = self.sources.lines_on_stack(sys._getframe()) or pool.latest_sites
        if cell and not sites:
            sites = self.sources.lines_on_stack(sys._current_frames().get(cell.thread))
        found = walker.walk(route, objects, pool, thorough=thorough)
        return CheckedCall(route, self.sources, sites, objects, found, pool)

    def report(self, call: CheckedCall, problems: Iterable[Problem]) -> ParallelCallError | None:
        return reporting.report(call, problems, strict=self.is_strict)


def _likeness(route: Route, objects: Objects) -> Hashable:
    """Equal for the calls of one loop: the same code, by the same route, with arguments of the same classes."""
    task, args = objects.get("task"), objects.get("args")
    while type(task) is MethodType or type(task) is functools.partial:
        task = task.__func__ if type(task) is MethodType else task.func
    code = id(task.__code__) if type(task) is FunctionType else own_name(task) or id(type(task))
    classes = tuple(id(type(each)) for each in (args if type(args) is tuple else objects.values()))
    return route.call, route.start_method, code, classes
