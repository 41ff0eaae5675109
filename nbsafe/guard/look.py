"""Looks at what a task changes. Unlike the rest of the guard, this runs in the pool's workers.

Source cannot tell whether `model.step(x)` changes `model`, or whether `study.ask()` draws a random number. So once in
each cell, a worker notes the state of the globals that its task reads, runs the task, and tells the kernel what
differs:

    kernel: watch.py ── Look ──► worker: before, the task, after ── what changed ──► kernel: NB310, NB401

A global is compared by its fingerprint, and a random generator by its state.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_lazy_import
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.guard.workers.generators import GeneratorMove, generators_in, state_of
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.receiving.main_module import running_namespace
from nbsafe.snapshot.task import Surrounding, Task


class Looks(ProcessState):
    """This process's record of looks. A key stands for one task function in one run of a cell."""

    def __init__(self) -> None:
        self.tasks_seen: Counter[str] = Counter()  # in a worker, by key
        self.one_at_a_time = threading.Lock()
        self.receivers: dict[str, Callable[[list[GeneratorMove], list[str]], None]] = {}  # in the kernel, by key


class Look(Surrounding):
    """Surrounds a task in its worker, and tells the kernel which of the globals in `names` that task changed.

    It goes with the first few tasks of a call, and a worker looks at the first of those that it gets. At its second it
    looks at the generators again: under joblib and Dask, each task starts from the same state. It goes on looking at
    a global's generator until that has moved. Nothing is told of a task that raises. A global in which a generator has
    moved is listed only among the moves.
    """

    def __init__(self, key: str, names: list[str]) -> None:
        self.key, self.names = key, names

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        looks = Looks.here()
        # Two threads that share a generator both see it leave one state, though they get different numbers.
        if looks.tasks_seen[self.key] >= 2 or not looks.one_at_a_time.acquire(blocking=False):
            yield
            return
        try:
            names, namespaces = [] if looks.tasks_seen[self.key] else self.names, _namespaces()
            names = [name for name in names if not any(is_lazy_import(each.get(name)) for each in namespaces)]
            looks.tasks_seen[self.key] += 1
            generators = [(each, state_of(each.generator)) for each in generators_in(namespaces, self.names)]
            before = {name: _fingerprints(name, namespaces) for name in names}
            yield
            moves = [move for each, state in generators if (move := each.move_since(state))]
            if not moves and any(each.name in self.names for each, _ in generators):
                looks.tasks_seen[self.key] = 1  # a sweep may begin with its control case, which draws nothing
            changed = [name for name in names if _fingerprints(name, namespaces) != before[name]]
        finally:
            looks.one_at_a_time.release()
        if moves or changed:
            task.tell(_receive, self.key, moves, sorted(set(changed) - {move.name for move in moves}))


def _receive(key: str, moves: list[GeneratorMove], changed: list[str]) -> None:
    """Runs in the kernel, and hands what a worker saw to whatever is still waiting for this key."""
    if receiver := Looks.here().receivers.get(key):
        receiver(moves, changed)


def _fingerprints(name: str, namespaces: list[dict[str, Any]]) -> list[int]:
    return [fingerprint(each[name], inside_libraries=True) for each in namespaces if name in each]


def _namespaces() -> list[dict[str, Any]]:
    """Where the task's globals may be: in a replica, or in the notebook's own namespace if the worker was forked."""
    if (own := running_namespace.get()) is not None:  # on Dask, each thread's task has a replica to itself
        return [own]
    owners = [*registry.replicas.values(), *registry.origins.values()]
    found = [*(owner.namespace for owner in owners), vars(sys.modules["__main__"])]
    return list({id(namespace): namespace for namespace in found}.values())
