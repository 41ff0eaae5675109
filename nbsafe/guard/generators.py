"""Recognises random generators and reads their state, in the kernel or in a worker. It never moves or seeds one."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from nbsafe.guard.objects import attributes, is_a, reachable_from

# By the name that a message gives to the kind: the module and the name of the class.
_CLASSES = {
    "Generator": ("numpy.random", "Generator"),
    "RandomState": ("numpy.random", "RandomState"),
    "SeedSequence": ("numpy.random", "SeedSequence"),
    "Random": ("random", "Random"),
    "torch": ("torch", "Generator"),
}
# The generators behind `np.random.normal()` and the like, as the user spells them. The first and last are private.
_OF_LIBRARIES = {
    "np.random": ("numpy.random.mtrand", "_rand"),
    "torch.default_generator": ("torch", "default_generator"),
    "random": ("random", "_inst"),
}
_FURTHEST = 1 << 20  # bytes of a Mersenne Twister's stream that are searched, which takes about 2 ms


class GeneratorState(NamedTuple):
    digest: int  # equal for two generators that will give the same numbers
    seed: object = None  # what drawing leaves as it is and seeding changes, where there is such a thing
    words: tuple[int, ...] = ()  # of a Mersenne Twister, which has no such thing; the last is its position in them
    children: int = 0  # how many `spawn` has made


def _from_module(module: str, name: str) -> Any:
    """Without importing anything: a worker that has not imported `numpy.random` yet will seed it afresh."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def generator_classes() -> dict[str, type]:
    return {kind: cls for kind, place in _CLASSES.items() if (cls := _from_module(*place))}


def kind_of(obj: object, classes: dict[str, type]) -> str | None:
    """Which kind of generator it is, if any. `SystemRandom` has no state to share."""
    kind = next((kind for kind, cls in classes.items() if is_a(obj, cls)), None)
    return None if type(obj).__name__ == "SystemRandom" else kind


def library_generators() -> dict[str, Any]:
    return {name: found for name, place in _OF_LIBRARIES.items() if (found := _from_module(*place)) is not None}


def generators_in(value: object, seen: dict[int, object]) -> Iterator[tuple[str, Any]]:
    """The generators at any depth in a value, each with its kind."""
    classes = generator_classes()
    kinds: dict[int, str | None] = {}  # by the id of a class
    for each in reachable_from(value, seen, lambda obj: [] if kinds[id(type(obj))] else _held_by(obj)):
        if id(type(each)) not in kinds:
            kinds[id(type(each))] = kind_of(each, classes)
        if kind := kinds[id(type(each))]:
            yield kind, each


def _held_by(obj: object) -> list[Any]:
    return [*attributes(obj).values()] if is_a(obj, type) else gc.get_referents(obj)


def state_of(kind: str, generator: Any) -> GeneratorState:
    if kind == "torch":
        return GeneratorState(_digest(generator.get_state().tolist()), generator.initial_seed())
    if kind == "Random":
        _, words, _ = generator.getstate()
        return GeneratorState(_digest(words), words=words)
    if kind == "SeedSequence":
        return GeneratorState(_digest(generator.state), children=generator.n_children_spawned)
    state = generator.bit_generator.state if kind == "Generator" else generator.get_state(legacy=False)
    inner = state["state"]
    if state["bit_generator"] == "MT19937":
        words = (*inner["key"].tolist(), inner["pos"])
        return GeneratorState(_digest(words), words=words)
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    children = getattr(seeds, "n_children_spawned", 0)
    return GeneratorState(_digest((repr(state), children)), inner.get("inc"), children=children)


def _digest(state: object) -> int:
    return xxhash.xxh3_128_intdigest(repr(state).encode())


def words_drawn(earlier: GeneratorState, later: GeneratorState) -> float | None:
    """How far a generator has moved, or infinity if that is unknown. None after seeding, or after a great many."""
    if later.seed != earlier.seed:
        return None
    if not (earlier.words and later.words):
        return float("inf")
    if later.words[:-1] == earlier.words[:-1]:
        return later.words[-1] - earlier.words[-1]
    # The later state was reached by drawing only if what it gives next is somewhere in what the earlier one gives.
    place = _stream(earlier.words, _FURTHEST).find(_stream(later.words, 16))
    return None if place < 0 else place // 4


def _stream(words: tuple[int, ...], size: int) -> bytes:
    twister = random.Random(0)
    twister.setstate((3, words, None))
    return twister.randbytes(size)
