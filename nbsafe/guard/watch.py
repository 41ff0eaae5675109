"""Follows a call beyond its first task, for the two rules that need to: NB310 and NB401. It runs in the kernel.

A shared generator does harm only if there is a second task, and only a worker can see what a task changes. So the guard
gives the adapter a `CallWatcher`. That is shown each task as it goes, and adds a `Look` to the first few.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from types import ModuleType

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.look import Look, Looks, Observation
from nbsafe.guard.objects import is_a, is_notebook_function, notebook
from nbsafe.guard.rules import nb310_repeated_draws as nb310
from nbsafe.guard.rules import nb401_lost_write as nb401
from nbsafe.guard.walk import walker
from nbsafe.libraries import pool_sizes
from nbsafe.snapshot.task import Surrounding

Report = Callable[[Sequence[Problem]], object]  # shows problems under the call's cell, from any thread

_ARGUMENTS_WALKED = 20  # of the second task, or chunk
_LOOKS_KEPT = 64  # results may come in long after their cell has ended


def worker_can_look(call: CheckedCall) -> bool:
    """Whether the call's tasks can take a `Look` along. An unmarked task is wrapped only if it is forked."""
    if call.route.pickler == "dask":
        return call.settings_follow
    return shows_its_tasks(call) and (call.is_forked or call.found.has_portable)


def shows_its_tasks(call: CheckedCall) -> bool:
    """Whether the adapter has the tasks in hand one by one, as that of a `Process` or a `DataLoader` does not."""
    return call.route.takes_settings and not call.route.starts_process and "task" in call.objects


class CellWatchers:
    """What is remembered of one cell's calls."""

    def __init__(self) -> None:
        self._given: dict[int, nb310.CopiedGenerator] = {}  # to an earlier task, by the generator's id
        self._looks: dict[Hashable, _Looking | None] = {}  # by the task's code

    def begin(self, call: CheckedCall, report: Report, *, strict: bool) -> tuple[list[Problem], CallWatcher | None]:
        """Gives what the first task shows already, and what is to see the others.

        With `strict` the call must be stopped before it begins, so a second task is assumed.
        """
        can_look = worker_can_look(call)
        copied = nb310.copied_generators(call, with_globals=strict or not can_look)
        is_one_of_many = call.route.call != "Process.start" and (strict or not shows_its_tasks(call))
        problems = [each.problem for each in copied if self._is_repeat(each) or (is_one_of_many and each.is_for_all)]
        looking = None
        if can_look and call.found.functions:
            key = call.found.codes[0]
            if key not in self._looks:
                self._looks[key] = _Looking(call, report) if _is_worth_a_look(call) else None
            looking = self._looks[key]
        elif not can_look:
            problems += nb401.from_source(call)
        return problems, CallWatcher(call, copied, looking, report) if copied or looking else None

    def _is_repeat(self, copied: nb310.CopiedGenerator) -> bool:
        """Whether an earlier task of this cell took the same generator along, in the same state."""
        earlier, self._given[id(copied.generator)] = self._given.get(id(copied.generator)), copied
        return earlier is not None and earlier.state == copied.state


class CallWatcher:
    """Is called with each task of one call, and gives what is to surround that task."""

    def __init__(
        self, call: CheckedCall, copied: list[nb310.CopiedGenerator], looking: _Looking | None, report: Report
    ) -> None:
        self._route, self._copied, self._looking, self._report = call.route, copied, looking, report
        self._tasks = 0

    def __call__(self, function: object, arguments: Sequence[object]) -> list[Surrounding]:
        """`function` is None for a whole Dask graph, whose tasks are not known one by one."""
        self._tasks += 1
        if self._tasks == 2 and self._copied:
            objects = {"task": function, "args": tuple(islice(arguments, _ARGUMENTS_WALKED))}
            reached = {id(visit.obj) for visit in walker.walk(self._route, objects).instances}
            self._report([each.problem for each in self._copied if each.is_for_all or id(each.generator) in reached])
        return self._looking.for_next_task(count=1 if function is not None else 2) if self._looking else []


def _names_to_look_at(call: CheckedCall) -> tuple[str, ...]:
    functions = [visit.obj for visit in call.found.functions if is_notebook_function(visit.obj)]
    names = dict.fromkeys(name for function in functions for name in global_use(function.__code__).names)
    assigned = call.pool.initializer.assigns.union(*(global_use(each.__code__).assigned for each in functions))
    return tuple(
        name for name in names if name in assigned or (name in notebook() and not is_a(notebook()[name], ModuleType))
    )


def _is_worth_a_look(call: CheckedCall) -> bool:
    """False if the task reads no global, and the libraries' own generators will be seeded afresh in each worker."""
    inherits_generator = call.is_forked and not sys.modules.keys().isdisjoint(("numpy.random", "torch"))
    return bool(_names_to_look_at(call) or inherits_generator or call.pool.initializer.exists or call.setup_source)


class _Looking:
    """The look at one task function in one cell, and the judging of what comes back. It holds no user's object."""

    def __init__(self, call: CheckedCall, report: Report) -> None:
        self._look, self._report = Look(os.urandom(8).hex(), _names_to_look_at(call)), report
        self._draws, self._writes = nb310.ObservedDraws(call), nb401.ObservedWrites(call)
        self._tasks = 0
        self._most = 4 * (pool_sizes.of(call.route.pool) or os.cpu_count() or 2)  # the chunks of a `Pool.map`
        self._lock = threading.Lock()
        receivers = Looks.here().receivers
        receivers[self._look.key] = self._receive
        if len(receivers) > _LOOKS_KEPT:
            del receivers[next(iter(receivers))]

    def for_next_task(self, count: int) -> list[Surrounding]:
        if self._tasks >= self._most:
            return []
        with self._lock:
            self._tasks += count
            problems = self._draws.problems(self._tasks)  # the first result may have come before the second task goes
        self._report(problems)
        return [self._look]

    def _receive(self, observation: Observation) -> None:
        with self._lock:
            self._draws.add(observation.moves)
            problems = self._draws.problems(self._tasks)
        self._report([*problems, *self._writes.problems(observation.changed)])
