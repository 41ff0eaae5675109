"""Looks at what a task changes. Unlike the rest of the guard, this runs in the pool's workers.

Source cannot tell whether `model.step(x)` changes `model`, or whether `study.ask()` draws a random number. So once in
each cell, a worker notes the state of the globals that its task reads, runs the task, and tells the kernel what
differs:

    kernel: watch.py ── Look ──► worker: before, the task, after ── Observation ──► kernel: NB310, NB401

A global is compared by its fingerprint, and a random generator by its state. The kernel also uses the functions that
find and read generators, to compare a worker's with its own.
"""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import registry
from nbsafe.guard.objects import MISSING, attributes, is_a, reachable_from
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.receiving.main_module import running_namespace
from nbsafe.snapshot.task import Surrounding, Task

# By the name that the help knows the kind by: the module and the name of the class.
_GENERATOR_CLASSES = {
    "Generator": ("numpy.random", "Generator"),
    "RandomState": ("numpy.random", "RandomState"),
    "Random": ("random", "Random"),
    "torch": ("torch", "Generator"),
}
# The generators behind `np.random.normal()` and the like, as the user spells them. The first and last are private.
_LIBRARY_GENERATORS = {
    "np.random": ("numpy.random.mtrand", "_rand"),
    "torch.default_generator": ("torch", "default_generator"),
    "random": ("random", "_inst"),
}
_FURTHEST = 1 << 20  # bytes of a Mersenne Twister's stream that are searched, which takes about 2 ms


class GeneratorMove(NamedTuple):
    """A random generator that a task has moved."""

    name: str  # of the global that is or holds it, or "np.random" and the like for a library's own
    kind: str
    is_nested: bool  # it is somewhere inside that global
    start: int  # digests of its state
    end: int
    is_drawn: bool  # False if the task may have seeded it instead


class Observation(NamedTuple):
    """What one task changed, as its worker tells the kernel."""

    moves: list[GeneratorMove]
    changed: list[str]  # the globals that the task changed in any other way


class Looks(ProcessState):
    """This process's record of looks. A key stands for one task function in one run of a cell."""

    def __init__(self) -> None:
        self.tasks_seen: Counter[str] = Counter()  # in a worker, by key
        self.one_at_a_time = threading.Lock()
        self.receivers: dict[str, Callable[[Observation], None]] = {}  # in the kernel, by key


class Look(Surrounding):
    """Surrounds a task in its worker, and tells the kernel which of the globals in `names` that task changed.

    It goes with the first few tasks of a call, and a worker looks at the first of those that it gets. At its second it
    looks at the generators again: under joblib and Dask, each task starts from the same state. Nothing is told of a
    task that raises.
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
    """Runs in the kernel, and hands a worker's observation to whatever is still waiting for this key."""
    if receiver := Looks.here().receivers.get(key):
        receiver(observation)


class _Before:
    """The state of the task's globals and of the random generators, taken just before the task runs."""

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
        """What has changed since. A global in which a generator has moved is listed only among the moves."""
        moves = []
        for name, kind, generator, is_nested, before in self._generators:
            after = state_of(kind, generator)
            if after.digest != before.digest:
                moves.append(
                    GeneratorMove(name, kind, is_nested, before.digest, after.digest, _is_drawn(before, after))
                )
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


# Random generators. Nothing here moves or seeds one.


class GeneratorState(NamedTuple):
    """A random generator's state, with enough detail for `_is_drawn` to tell drawing from seeding."""

    digest: int  # equal for two generators that will give the same numbers
    seed: object = None  # what drawing leaves as it is and seeding changes, where there is such a thing
    words: tuple[int, ...] = ()  # of a Mersenne Twister, which has no such thing; the last is its position in them


class _SeenGenerator(NamedTuple):
    name: str
    kind: str
    generator: Any
    is_nested: bool
    state: GeneratorState


def _from_module(module: str, name: str) -> Any:
    """A module's attribute, or None if the module has not been imported.

    It must not import anything: a worker that has not imported `numpy.random` yet will seed it afresh.
    """
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def library_generators() -> dict[str, Any]:
    """The global generators of NumPy, PyTorch and `random`, as far as this process has imported those."""
    return {name: found for name, place in _LIBRARY_GENERATORS.items() if (found := _from_module(*place)) is not None}


def generator_kinds() -> Callable[[object], str | None]:
    """Gives a function that says which kind of generator an object is, if any. It asks once for each class."""
    classes = {kind: cls for kind, place in _GENERATOR_CLASSES.items() if (cls := _from_module(*place))}
    known: dict[int, str | None] = {id(random.SystemRandom): None}  # that one has no state to share

    def kind_of(obj: object) -> str | None:
        if id(type(obj)) not in known:
            known[id(type(obj))] = next((kind for kind, cls in classes.items() if is_a(obj, cls)), None)
        return known[id(type(obj))]

    return kind_of


def generators_of(namespaces: list[dict[str, Any]], names: tuple[str, ...]) -> Iterator[_SeenGenerator]:
    """The libraries' own generators, and those at any depth in these globals."""
    seen: dict[int, object] = {}
    kind_of = generator_kinds()

    def held_by(obj: object) -> list[Any]:
        return [*attributes(obj).values()] if is_a(obj, type) else gc.get_referents(obj)

    values = [*library_generators().items()]
    values += [(name, namespace[name]) for namespace in namespaces for name in names if name in namespace]
    for name, value in values:
        for each in reachable_from(value, seen, held_by):
            if kind := kind_of(each):
                yield _SeenGenerator(name, kind, each, each is not value, state_of(kind, each))


def state_of(kind: str, generator: Any) -> GeneratorState:
    """Reads a generator's state without moving it. `kind` is a key of `_GENERATOR_CLASSES`."""
    if kind == "torch":
        return GeneratorState(_digest(generator.get_state().tolist()), generator.initial_seed())
    if kind == "Random":
        _, words, _ = generator.getstate()
        return GeneratorState(_digest(words), words=words)
    state = generator.bit_generator.state if kind == "Generator" else generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        words = (*state["state"]["key"].tolist(), state["state"]["pos"])
        return GeneratorState(_digest(words), words=words)
    # PCG64's increment is set by seeding, and drawing leaves it alone.
    return GeneratorState(_digest(state), state["state"].get("inc"))


def _digest(state: object) -> int:
    return xxhash.xxh3_128_intdigest(repr(state).encode())


def _is_drawn(earlier: GeneratorState, later: GeneratorState) -> bool:
    """Whether drawing led from one state to the other. False after seeding, and after a great many draws."""
    if not (earlier.words and later.words):
        return later.seed == earlier.seed
    # What the later state gives next must be somewhere in what the earlier one gives.
    return _stream(later.words, 16) in _stream(earlier.words, _FURTHEST)


def _stream(words: tuple[int, ...], size: int) -> bytes:
    """The next `size` bytes that a Mersenne Twister in this state would give. NumPy's has the same form of state."""
    twister = random.Random(0)
    twister.setstate((3, words, None))
    return twister.randbytes(size)
