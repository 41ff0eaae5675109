"""Reads the state of a random generator, and never moves it."""

from __future__ import annotations

import pickle
import sys
from typing import Any, NamedTuple

_CLASSES = (
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("random", "Random"),
    ("torch", "Generator"),
)
_FURTHEST = 1 << 20  # bytes of a Mersenne Twister's stream, which take about 2 ms


class State(NamedTuple):
    data: bytes  # equal for two generators that will give the same numbers
    seed: object  # the seed, or Mersenne Twister's words; None if only assigning to its state could seed it again


def is_generator(obj: object) -> bool:
    classes = (vars(sys.modules[module]).get(name) for module, name in _CLASSES if sys.modules.get(module))
    return any(cls and issubclass(type(obj), cls) for cls in classes) and type(obj).__name__ != "SystemRandom"


def is_seed_sequence(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("numpy.random"), "__dict__", {}).get("SeedSequence")


def state_of(generator: Any) -> State:
    if is_seed_sequence(generator):
        return State(pickle.dumps(generator), None)
    if hasattr(generator, "initial_seed"):
        return State(bytes(generator.get_state().tolist()), generator.initial_seed())
    if hasattr(generator, "getstate"):
        words = generator.getstate()[1]
        return State(pickle.dumps(words), words)
    state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
    inner = state["state"]
    is_twister = state["bit_generator"] == "MT19937"
    return State(pickle.dumps(state), (*inner["key"].tolist(), inner["pos"]) if is_twister else None)


def distance(earlier: State, later: State) -> float | None:
    """How many words were drawn in between, or infinity if that is unknown. None after seeding, or a great many."""
    if type(earlier.seed) is not tuple or type(later.seed) is not tuple:
        return float("inf") if later.seed == earlier.seed else None
    if later.seed[:-1] == earlier.seed[:-1]:
        return int(later.seed[-1] - earlier.seed[-1])
    place = _stream(earlier.seed, _FURTHEST).find(_stream(later.seed, 16))
    return None if place < 0 else place // 4


def _stream(words: tuple[int, ...], size: int) -> bytes:
    import random

    twister = random.Random(0)
    twister.setstate((3, words, None))
    return twister.randbytes(size)
