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


def state_of(generator: Any) -> State:
    if hasattr(generator, "initial_seed"):
        return State(bytes(generator.get_state().tolist()), generator.initial_seed())
    if hasattr(generator, "getstate"):
        words = generator.getstate()[1]
        return State(pickle.dumps(words), words)
    state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
    inner = state["state"]
    is_twister = state["bit_generator"] == "MT19937"
    return State(pickle.dumps(state), (*inner["key"].tolist(), inner["pos"]) if is_twister else None)


def follows(later: State, earlier: State) -> bool:
    """True if drawing led from one to the other. False if seeding did, or a great many draws."""
    if type(earlier.seed) is not tuple or type(later.seed) is not tuple:
        return later.seed == earlier.seed
    return later.seed[:-1] == earlier.seed[:-1] or _stream(later.seed, 16) in _stream(earlier.seed, _FURTHEST)


def _stream(words: tuple[int, ...], size: int) -> bytes:
    import random

    twister = random.Random(0)
    twister.setstate((3, words, None))
    return twister.randbytes(size)
