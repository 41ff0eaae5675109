"""One `Pool`'s workers. The pool replaces one that dies, but would wait for ever for the task that it had."""

from __future__ import annotations

import importlib
from collections.abc import Container
from typing import Any

from nbsafe.libraries.multiprocessing.pool_worker import PLACE, Inbox, Start


class Crew:
    def __init__(self, package: str, size: int, unanswered: Container[tuple[int, int]]) -> None:
        self._arena: Any = importlib.import_module(f"{package}.heap").Arena(size * PLACE.size)
        self._package, self._size, self._unanswered = package, size, unanswered
        self._workers: dict[int, Any] = {}  # by offset in the arena
        self._early_deaths: dict[int, int] | None = {}  # None once some worker has taken a task

    def equip(self, worker: Any) -> None:
        """Called before each worker starts, on the thread that has just buried any dead ones."""
        if (arena := self._arena) is None:
            return
        tasks, results, initializer, initargs, task_limit, *rest = worker._args
        for offset, earlier in list(self._workers.items()):
            job, index = PLACE.unpack_from(arena.buffer, offset)
            if job >= 0:
                self._early_deaths = None
            if (code := earlier.exitcode) is None:
                continue
            del self._workers[offset]
            if self._early_deaths is not None:
                self._early_deaths[offset] = self._early_deaths.get(offset, 0) + 1
            if (job, index) in self._unanswered and (code != 0 or task_limit is None):
                # Through the pipe, so that it comes after the real answer if there is one.
                results.put((job, index, (False, RuntimeError(f"the worker died in this task, with exit code {code}"))))

        offset = min(set(range(0, self._size * PLACE.size, PLACE.size)) - self._workers.keys())
        PLACE.pack_into(arena.buffer, offset, -1, -1)
        self._workers[offset] = worker
        inbox = Inbox(tasks, arena, offset)
        if initializer is not None and self._none_can_start():
            initializer, initargs = inbox.initialize, (Start(self._package, initializer, initargs),)
        worker._args = (inbox, results, initializer, initargs, task_limit, *rest)

    def disband(self) -> None:
        """Frees the shared memory's descriptors, even if the user keeps the closed pool."""
        self._arena = None

    def _none_can_start(self) -> bool:
        """Every worker has died twice before its first task. Until then, another try might have helped."""
        deaths = self._early_deaths or {}
        return len(deaths) == self._size and min(deaths.values()) >= 2
