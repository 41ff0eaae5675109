"""Which random generators a task draws from, other than those that it is given or makes for itself."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbsafe.analysis.bytecode import Chain, chains_of, global_use
from nbsafe.compiled import inspection as compiled
from nbsafe.guard.objects import MISSING, attributes, class_attribute, is_a, own_name
from nbsafe.guard.walk.survey import INITIALIZERS, Means, Survey, Visit
from nbsafe.guard.walk.trail import Trail
from nbsafe.sending import inspection

_CLASSES = (
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("random", "Random"),
    ("torch", "Generator"),
)
# After one of these, a copy of a generator no longer gives what the others do.
_MOVES = frozenset({"set_state", "setstate", "set_bit_generator", "bit_generator", "advance", "jumped"})
_NOT_DRAWS = frozenset({"spawn", "get_state", "getstate", "device"})


class Draw(NamedTuple):
    generator: Any
    name: str  # as the code spells it: "rng", "self.rng", "np.random"
    function: Any
    trail: Trail  # to the function
    holder: Trail  # to the global, or else the argument of the call, that leads to the generator
    means: Means  # how the generator gets to a worker
    module: object  # the name of the last module on the way to it

    @property
    def is_on_task(self) -> bool:
        """It is part of what the call was given, and not of a global."""
        return not any(map(_is_global, self.holder.upwards()))


def draws_in(survey: Survey) -> Iterator[Draw]:
    for function, visit in survey.functions:
        if visit.trail.root in INITIALIZERS:
            continue
        for chain in chains_of(function.__code__):
            if (draw := _follow(chain, function, visit)) and not _is_compiled(visit.trail):
                yield draw


def reseeds(name: str) -> bool:
    """For a function or method. Libraries each have their own: `manual_seed`, `set_seed`, `seed_everything`."""
    return name in _MOVES or "seed" in name.split("_") or "reseed" in name.split("_")


def is_numpys_own(generator: object) -> bool:
    return generator is attributes(sys.modules.get("numpy.random.mtrand")).get("_rand")


def is_pythons_own(generator: object) -> bool:
    return generator is attributes(sys.modules.get("random")).get("_inst")


def state_of(generator: Any) -> int:
    if hasattr(generator, "bit_generator"):
        return hash(repr(generator.bit_generator.state))
    state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    return hash(pickle.dumps(state.tolist() if hasattr(state, "tolist") else state))


def _follow(chain: Chain, function: FunctionType, visit: Visit) -> Draw | None:
    head, means = chain.path[0], visit.means
    if chain.is_global:
        holder: Trail | None = visit.trail.to(function.__globals__.get(head, MISSING), "name", head)
    else:
        holder = _instance_behind(visit.trail) if function.__code__.co_varnames[:1] == (head,) else None
    if holder is None:
        return None
    obj, module = holder.obj, function.__globals__.get("__name__")
    for length in range(1, len(chain.path) + 1):
        rest = chain.path[length:]
        if is_a(obj, ModuleType):
            means, module = "imported", vars(obj).get("__name__")
        elif _is_generator(obj):
            is_drawn = _is_draw(rest[0]) if rest else not chain.is_only_kept
            name = ".".join(chain.path[:length])
            return (
                Draw(obj, name, function, visit.trail, holder, means, module)
                if is_drawn and _is_copied(holder, visit)
                else None
            )
        elif type(obj).__name__ in ("method", "builtin_function_or_method"):  # `np.random.normal` is one
            method: Any = obj
            if not (_is_generator(method.__self__) and _is_draw(method.__name__) and _is_copied(holder, visit)):
                return None
            name = ".".join(chain.path[: length - 1] or chain.path[:1])
            return Draw(method.__self__, name, function, visit.trail, holder, means, module)
        if not rest or (obj := _attribute(obj, rest[0])) is MISSING:
            break
    return None


def _attribute(obj: object, name: str) -> object:
    """Without running any code, which might import `numpy.random` and so change the answer."""
    try:
        own = vars(obj) if is_a(obj, type) else object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        own = {}
    return own[name] if name in own else class_attribute(type(obj), name) or MISSING


def _instance_behind(method: Trail) -> Trail | None:
    """The walk comes to a method through the class of an object, and that object is then its `self`."""
    steps = list(method.upwards())[1:]
    if method.step != "attribute" or not steps or not is_a(steps[0].obj, type):
        return None
    return next((step for step in steps if not is_a(step.obj, type)), None) if steps[0].step == "hidden" else None


def _is_copied(holder: Trail, visit: Visit) -> bool:
    """Not if each worker makes its own in a set-up cell, or if it is one of a list from which a task picks its own."""
    for step in holder.upwards():
        if step.step in ("item", "key"):
            return False
        if _is_global(step) and step.parent:
            is_sent = step.key in inspection.reads_of(step.parent.obj) and not inspection.is_made_by_setup(step.obj)
            return is_sent or visit.means not in ("carried", "replayed")
    return True


def _is_global(step: Trail) -> bool:
    """A function's defaults and closure are named too, but another task's function may have others."""
    reader = step.parent and step.parent.obj
    return step.step == "name" and type(reader) is FunctionType and step.key in global_use(reader.__code__).names


def _is_generator(obj: object) -> bool:
    classes = (vars(sys.modules[module]).get(name) for module, name in _CLASSES if sys.modules.get(module))
    return any(cls and is_a(obj, cls) for cls in classes) and own_name(type(obj)) != "SystemRandom"


@functools.lru_cache(maxsize=512)
def _is_draw(method: str) -> bool:
    return not (method in _NOT_DRAWS or method.startswith("_") or reseeds(method))


def _is_compiled(trail: Trail) -> bool:
    """numba's code draws from a state of its own, which it seeds again in each process."""
    return "numba" in sys.modules and any(compiled.describe(step.obj) for step in trail.upwards())
