"""Looks at what a task changes. This is the only part of the guard that runs in a worker.

Source cannot tell whether `model.step(x)` changes `model`, or whether `study.ask()` draws a random number. So once in
each cell, a worker notes the state of the globals that its task reads, runs the task, and tells the kernel what
differs:

    kernel: watch.py ── Look ──► worker: before, the task, after ── Observation ──► kernel: NB310, NB401
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.guard import generators
from nbsafe.guard.generators import GeneratorState
from nbsafe.guard.objects import MISSING
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.receiving.main_module import running_namespace
from nbsafe.snapshot.task import Surrounding, Task


class GeneratorMove(NamedTuple):
    """A random generator that a task has moved."""

    name: str  # of the global that is or holds it, or "np.random" and the like for a library's own
    kind: str
    is_nested: bool  # it is somewhere inside that global
    start: int  # digests of its state
    end: int
    words_drawn: float | None  # None if the task may have seeded it


class Observation(NamedTuple):
    moves: list[GeneratorMove]
    changed: list[str]  # the globals that the task changed in any other way


class Looks(ProcessState):
    def __init__(self) -> None:
        self.tasks_seen: Counter[str] = Counter()  # in a worker, by key
        self.one_at_a_time = threading.Lock()
        self.receivers: dict[str, Callable[[Observation], None]] = {}  # in the kernel, by key


class Look(Surrounding):
    """Goes with the first few tasks of a call. A worker looks at the first of those that it gets.

    At its second it looks at the generators again: under joblib and Dask, each task starts from the same state.
    """

    def __init__(self, key: str, names: tuple[str, ...]) -> None:
        self.key, self.names = key, names

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        looks = Looks.here()
        # Two threads that share a generator both see it leave one state, though they get different numbers.
        if looks.tasks_seen[self.key] >= 2 or not looks.one_at_a_time.acquire(blocking=False):
            yield
            return
        try:
            looks.tasks_seen[self.key] += 1
            before = _Before(self.names, only_generators=looks.tasks_seen[self.key] > 1)
            yield
            observation = before.compare()
        finally:
            looks.one_at_a_time.release()
        if observation.moves or observation.changed:
            task.tell(_receive, self.key, observation)


def _receive(key: str, observation: Observation) -> None:
    """In the kernel."""
    if receiver := Looks.here().receivers.get(key):
        receiver(observation)


class _SeenGenerator(NamedTuple):
    name: str
    kind: str
    generator: Any
    is_nested: bool
    state: GeneratorState


def generators_of(namespaces: list[dict[str, Any]], names: tuple[str, ...]) -> Iterator[_SeenGenerator]:
    """The libraries' own generators, and those in these globals."""
    seen: dict[int, object] = {}
    values = [*generators.library_generators().items()]
    values += [(name, namespace[name]) for namespace in namespaces for name in names if name in namespace]
    for name, value in values:
        for kind, generator in generators.generators_in(value, seen):
            yield _SeenGenerator(name, kind, generator, generator is not value, generators.state_of(kind, generator))


class _Before:
    """The task's globals as it finds them."""

    def __init__(self, names: tuple[str, ...], *, only_generators: bool) -> None:
        self._names, self._namespaces = () if only_generators else names, _namespaces()
        self._generators = list(generators_of(self._namespaces, names))
        self._fingerprints = self._take_fingerprints()

    def _take_fingerprints(self) -> dict[str, list[int]]:
        return {
            name: [fingerprint(each.get(name, MISSING), inside_libraries=True) for each in self._namespaces]
            for name in self._names
        }

    def compare(self) -> Observation:
        moves = []
        for name, kind, generator, is_nested, before in self._generators:
            after = generators.state_of(kind, generator)
            # Every copy's next child is the same. But of several children, each task may pick its own.
            if after.digest != before.digest and after.children <= before.children + 1:
                drawn = generators.words_drawn(before, after)
                moves.append(GeneratorMove(name, kind, is_nested, before.digest, after.digest, drawn))
        moved = {move.name for move in moves}
        now = self._take_fingerprints()
        return Observation(moves, [name for name in now if now[name] != self._fingerprints[name] and name not in moved])


def _namespaces() -> list[dict[str, Any]]:
    """Where the task's globals may be: in a replica, or in the notebook's own namespace if the worker was forked."""
    if (own := running_namespace.get()) is not None:  # on Dask, each thread's task has a replica to itself
        return [own]
    owners = [*registry.replicas.values(), *registry.origins.values()]
    found = [*(owner.namespace for owner in owners), vars(sys.modules["__main__"])]
    return list({id(namespace): namespace for namespace in found}.values())
