"""Follows a call beyond its first task, for the two rules that need to: NB310 and NB401. It runs in the kernel.

A shared generator does harm only if there is a second task, and only a worker can see what a task changes. So the guard
gives the adapter a function to call with each task as it goes. That adds a `Look` to the first few.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType

from nbsafe.definitions.source.cell import Cell
from nbsafe.guard import reporting
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.look import Look, Looks
from nbsafe.guard.objects import is_a
from nbsafe.guard.rules import nb310_repeated_draws as nb310
from nbsafe.guard.rules import nb401_lost_write as nb401
from nbsafe.guard.walk import walker
from nbsafe.guard.workers.generators import GeneratorMove
from nbsafe.hooks.state import context_for_output
from nbsafe.libraries.listener import TaskWatcher
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.task import Surrounding
from nbsafe.tasks.mailbox import OUTPUT_LOCK

_ARGUMENTS_WALKED = 20  # of the second task, or chunk
_LOOKS_KEPT = 64  # results may come in long after their cell has ended


class CellWatch:
    """Makes the watcher for each call of one cell, and remembers what those calls have in common.

    A loop of `submit`s is many calls of one task each. Only across them can it be seen that two tasks were given the
    same generator.
    """

    def __init__(self, cell: Cell | None) -> None:
        self.cell = cell
        self._given: dict[tuple[int, int], object] = {}  # generators that tasks took along, by their id and state
        self._looks: dict[CodeType, _LookAtTask] = {}  # all the cell's calls of one function share a look

    def begin(self, call: CheckedCall, *, strict: bool, with_notes: bool) -> tuple[list[Problem], TaskWatcher | None]:
        """Gives the problems that the first task shows already, and a function that is to see each task as it goes.

        That function is None if there is nothing to watch for. Where a worker can look at its task, the globals are
        left to it. Where none can, they are judged here, from the walk and the source.

        With `strict` the call must be stopped before it begins, so a second task is assumed.
        """
        if not call.found.functions:
            return [], None
        route, report, task = call.route, _reporter(call), call.found.codes[0]
        # The adapter of a `Process` or a `DataLoader` has no tasks in hand. An unmarked one is wrapped only if forked.
        shows_tasks = call.can_take_settings and "task" in call.objects
        can_look = call.settings_follow or (shows_tasks and call.is_forked and route.pickler != "dask")
        if can_look and task not in self._looks and _is_worth_a_look(call):
            self._looks[task] = _LookAtTask(call, report, with_notes)
        look = self._looks.get(task) if can_look else None

        copied = nb310.copied_generators(call, with_globals=strict or not can_look)
        surely_many = route.call != "Process.start" and (strict or not shows_tasks)
        # A generator is reported at once if an earlier call took it along in the same state, or if every task has it
        # and a second one cannot be waited for.
        problems = [each.problem for each in copied if each.key in self._given or (surely_many and each.is_for_all)]
        self._given.update({each.key: each.generator for each in copied})
        numbers = itertools.count(1)

        def watch(function: object, arguments: Sequence[object]) -> list[Surrounding]:
            if next(numbers) == 2 and copied:  # report the generators that the second task shares with the first
                objects = {"task": function, "args": tuple(itertools.islice(arguments, _ARGUMENTS_WALKED))}
                reached = {id(visit.obj) for visit in walker.walk(route, objects).instances}
                report([each.problem for each in copied if each.is_for_all or id(each.generator) in reached])
            return look.for_next_task(is_graph=function is None) if look else []

        return problems + ([] if can_look else nb401.from_source(call)), watch if copied or look else None


def _reporter(call: CheckedCall) -> Callable[[list[Problem]], None]:
    """Gives what shows problems under this call's cell, later and from any thread. It keeps none of its objects."""
    bare, context = CheckedCall(Route(call.route.call), call.sources, call.sites), context_for_output()

    def report(problems: list[Problem]) -> None:
        with OUTPUT_LOCK:  # so that no worker is forked with a stream's lock held
            context.copy().run(reporting.report, bare, problems, strict=False)

    return report


def _globals_used(call: CheckedCall) -> list[str]:
    """The globals that the task reads or assigns, but for modules."""
    read = {visit.key for visit in call.found.reads if not is_a(visit.obj, ModuleType)}
    return sorted(read | call.found.assigned)


def _is_worth_a_look(call: CheckedCall) -> bool:
    """False if the task uses no global, and the libraries' own generators will be seeded afresh in each worker."""
    inherits_generator = call.is_forked and ("numpy.random" in sys.modules or "torch" in sys.modules)
    return bool(_globals_used(call) or inherits_generator or call.pool.initializer.exists or call.setup_source)


class _LookAtTask:
    """The look at one task function in one cell, and the judging of what comes back. It holds no user's object."""

    def __init__(self, call: CheckedCall, report: Callable[[list[Problem]], None], with_notes: bool) -> None:
        self._look, self._report = Look(os.urandom(8).hex(), _globals_used(call)), report
        self._draws, self._notes = nb310.ObservedDraws(call), nb401.notes_by_global(call) if with_notes else {}
        self._tasks = 0
        self._most = 4 * (call.route.workers or os.cpu_count() or 2)  # the chunks of a `Pool.map`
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
        if self._draws.repeats:  # the first result has come before the second task goes
            self._receive([], [])
        return [self._look]

    def _receive(self, moves: list[GeneratorMove], changed: list[str]) -> None:
        """Reports what a worker saw. A single task repeats no numbers, so NB310 is held back until a second goes."""
        self._draws.judge(moves)
        repeats = self._draws.repeats if self._tasks > 1 else []
        self._report([*repeats, *(self._notes[name] for name in changed if name in self._notes)])
