"""Follows a call beyond its first task, for the two rules that need to: NB310 and NB401. It runs in the kernel.

A shared generator does harm only if there is a second task, and only a worker can see what a task changes. So the guard
gives the adapter a function to call with each task as it goes. That adds a `Look` to the first few.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.look import Look, Looks, Observation
from nbsafe.guard.objects import is_a, is_notebook_function, notebook
from nbsafe.guard.rules import nb310_repeated_draws as nb310
from nbsafe.guard.rules import nb401_lost_write as nb401
from nbsafe.guard.walk import walker
from nbsafe.libraries.listener import TaskWatcher
from nbsafe.snapshot.task import Surrounding

Report = Callable[[Sequence[Problem]], object]  # shows problems under the call's cell, from any thread

_ARGUMENTS_WALKED = 20  # of the second task, or chunk
_LOOKS_KEPT = 64  # results may come in long after their cell has ended


class CellWatchers:
    """Makes the watcher for each call of one cell, and remembers what those calls have in common.

    A loop of `submit`s is many calls of one task each. Only across them can it be seen that two tasks were given the
    same generator.
    """

    def __init__(self) -> None:
        self._given: dict[tuple[int, int], object] = {}  # generators that tasks took along, by their id and state
        self._looks: dict[CodeType, _LookAtTask] = {}

    def begin(self, call: CheckedCall, report: Report, *, strict: bool) -> tuple[list[Problem], TaskWatcher | None]:
        """Gives the problems that the first task shows already, and a function that is to see each task as it goes.

        That function is None if there is nothing to watch for. Where a worker can look at its task, the globals are
        left to it. Where none can, they are judged here, from the walk and the source.

        With `strict` the call must be stopped before it begins, so a second task is assumed.
        """
        route = call.route
        # The adapter of a `Process` or a `DataLoader` has no tasks in hand. An unmarked one is wrapped only if forked.
        shows_tasks = route.surrounds_tasks and not route.starts_process and "task" in call.objects
        can_look = call.settings_follow or (shows_tasks and call.is_forked and route.pickler != "dask")
        copied = nb310.copied_generators(call, with_globals=strict or not can_look)
        surely_many = route.call != "Process.start" and (strict or not shows_tasks)
        # A generator is reported at once if an earlier call took it along in the same state, or if every task has it
        # and a second one cannot be waited for.
        problems = [each.problem for each in copied if each.key in self._given or (surely_many and each.is_for_all)]
        self._given.update({each.key: each.generator for each in copied})
        look = self._look_for(call, report) if can_look else None
        problems += [] if can_look else nb401.from_source(call)
        numbers = itertools.count(1)

        def watch(function: object, arguments: Sequence[object]) -> list[Surrounding]:
            # At the second task, report the generators that it shares with the first.
            if next(numbers) == 2 and copied:
                objects = {"task": function, "args": tuple(itertools.islice(arguments, _ARGUMENTS_WALKED))}
                reached = {id(visit.obj) for visit in walker.walk(route, objects).instances}
                report([each.problem for each in copied if each.is_for_all or id(each.generator) in reached])
            return look.for_next_task(is_graph=function is None) if look else []

        return problems, watch if copied or look else None

    def _look_for(self, call: CheckedCall, report: Report) -> _LookAtTask | None:
        """The look at this call's task function, which all of the cell's calls of that function share.

        None if the task reads no global, and the libraries' own generators will be seeded afresh in each worker.
        """
        codes = [visit.obj.__code__ for visit in call.found.functions if is_notebook_function(visit.obj)]
        assigned = call.pool.initializer.assigns.union(*(global_use(code).assigned for code in codes))
        used = dict.fromkeys(name for code in codes for name in global_use(code).names)
        data = {name for name in used.keys() & notebook().keys() if not is_a(notebook()[name], ModuleType)}
        names = tuple(name for name in used if name in data or name in assigned)
        inherits_generator = call.is_forked and not sys.modules.keys().isdisjoint(("numpy.random", "torch"))
        may_be_seeded = inherits_generator or call.pool.initializer.exists or call.setup_source
        if not call.found.functions or not (names or may_be_seeded):
            return None
        task = call.found.codes[0]
        return self._looks.get(task) or self._looks.setdefault(task, _LookAtTask(call, names, report))


class _LookAtTask:
    """The look at one task function in one cell, and the judging of what comes back. It holds no user's object."""

    def __init__(self, call: CheckedCall, names: tuple[str, ...], report: Report) -> None:
        self._look, self._report = Look(os.urandom(8).hex(), names), report
        self._draws, self._notes = nb310.ObservedDraws(call), nb401.notes_by_global(call)
        self._tasks = 0
        self._most = 4 * (call.route.workers or os.cpu_count() or 2)  # the chunks of a `Pool.map`
        self._lock = threading.Lock()
        receivers = Looks.here().receivers
        receivers[self._look.key] = self._receive
        if len(receivers) > _LOOKS_KEPT:
            del receivers[next(iter(receivers))]

    def for_next_task(self, is_graph: bool) -> list[Surrounding]:
        """Counts a task that is about to go, and gives the `Look` to send with it; or nothing, once enough have gone.

        A whole Dask graph comes as one task, and is taken to have several.
        """
        if self._tasks >= self._most:
            return []
        self._tasks += 2 if is_graph else 1
        self._receive(Observation([], []))  # the first result may have come before the second task goes
        return [self._look]

    def _receive(self, observation: Observation) -> None:
        with self._lock:
            problems = self._draws.judge(observation.moves, has_second_task=self._tasks > 1)
        self._report([*problems, *(self._notes[name] for name in observation.changed if name in self._notes)])
