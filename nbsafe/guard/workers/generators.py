"""Finds random generators and reads their state, without moving or seeding one.

A worker does that around a task (see `../look.py`), and the kernel to compare a worker's generator with its own. It
imports no library: a worker that has not imported `numpy.random` yet will seed it afresh.
"""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions.parts import own_variables
from nbsafe.guard.objects import is_a, reachable_from

_CLASSES = [
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("random", "Random"),
    ("torch", "Generator"),
]
# The generators behind `np.random.normal()` and the like, as the user spells them. The first and last are private.
LIBRARIES_OWN = {
    "np.random": ("numpy.random.mtrand", "_rand"),
    "torch.default_generator": ("torch", "default_generator"),
    "random": ("random", "_inst"),
}
_FURTHEST = 1 << 20  # bytes of a Mersenne Twister's stream that are searched, which takes about 2 ms


class GeneratorState(NamedTuple):
    """A random generator's state, with enough detail to tell drawing from seeding."""

    digest: int  # equal for two generators that will give the same numbers
    seed: object = None  # what drawing leaves as it is and seeding changes, where there is such a thing
    words: tuple[int, ...] = ()  # of a Mersenne Twister, which has no such thing; the last is its position in them


class GeneratorMove(NamedTuple):
    """A random generator that a task has moved, as its worker tells the kernel."""

    name: str
    seeder: str
    start: int  # digests of its state
    end: int
    is_drawn: bool  # False if the task may have seeded it instead


class NamedGenerator(NamedTuple):
    """A generator, with the user's name for it."""

    generator: Any
    name: str  # of the global that is or holds it, or "np.random" and the like for a library's own
    is_nested: bool  # it is somewhere inside that global

    @property
    def seeder(self) -> str:
        """The method by which each task can get numbers of its own. It is "" if the name does not lead to that."""
        if self.is_nested:
            return ""
        return next((method for method in ("manual_seed", "seed") if hasattr(self.generator, method)), "spawn")

    def move_since(self, before: GeneratorState) -> GeneratorMove | None:
        """How it has moved since it had this state, or None if it has not."""
        after = state_of(self.generator)
        if after.digest == before.digest:
            return None
        is_drawn = after.seed == before.seed
        if before.words:  # what it gives next must be somewhere in what it was going to give
            is_drawn = _stream(after.words, 16) in _stream(before.words, _FURTHEST)
        return GeneratorMove(self.name, self.seeder, before.digest, after.digest, is_drawn)


def imported(module: str, name: str) -> Any:
    """A module's attribute, or None if the module has not been imported."""
    return own_variables(sys.modules.get(module)).get(name)


def only_generators(objects: Iterable[object]) -> list[Any]:
    """Those that are generators of NumPy, `random` or PyTorch. A `SystemRandom` has no state to share."""
    classes = tuple(filter(None, (imported(*place) for place in _CLASSES)))
    return [each for each in objects if issubclass(type(each), classes) and not is_a(each, random.SystemRandom)]


def generators_in(namespaces: list[dict[str, Any]], names: Iterable[str]) -> Iterator[NamedGenerator]:
    """The libraries' own generators, and those at any depth in these globals."""
    seen: dict[int, object] = {}
    values = [(name, imported(*place)) for name, place in LIBRARIES_OWN.items()]
    values += [(name, namespace[name]) for name in names for namespace in namespaces if name in namespace]
    for name, value in values:
        held = reachable_from(
            value, seen, lambda obj: [*vars(obj).values()] if is_a(obj, type) else gc.get_referents(obj)
        )
        yield from (NamedGenerator(each, name, each is not value) for each in only_generators(held))


def state_of(generator: Any) -> GeneratorState:
    if hasattr(generator, "initial_seed"):  # PyTorch's
        return GeneratorState(_digest(generator.get_state().tolist()), generator.initial_seed())
    if is_a(generator, random.Random):
        words = generator.getstate()[1]
        return GeneratorState(_digest(words), words=words)
    state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        words = (*state["state"]["key"].tolist(), state["state"]["pos"])
        return GeneratorState(_digest(words), words=words)
    return GeneratorState(_digest(state), state["state"].get("inc"))  # PCG64's increment is set only by seeding


def _digest(state: object) -> int:
    return xxhash.xxh3_128_intdigest(repr(state).encode())


def _stream(words: tuple[int, ...], size: int) -> bytes:
    """The next `size` bytes that a Mersenne Twister in this state would give. NumPy's has the same form of state."""
    twister = random.Random(0)
    twister.setstate((3, words, None))
    return twister.randbytes(size)
