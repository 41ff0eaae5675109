"""Which random generators a task's own code draws from, other than those that it makes for itself."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.source.bytecode import Chain, chains_of, global_use
from nbsafe.guard.objects import ATOMS, CONTAINERS, MISSING, attributes, class_attribute, is_a, is_users_own
from nbsafe.guard.walk import parts
from nbsafe.guard.walk.survey import INITIALIZERS, Means, Survey, Visit
from nbsafe.guard.walk.trail import Trail
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks.generators import is_generator, is_seed_sequence

# After one of these, a copy of a generator no longer gives what the others do.
_MOVES = frozenset({"set_state", "setstate", "set_bit_generator", "bit_generator", "advance", "jumped"})
_NOT_DRAWS = frozenset({"spawn", "get_state", "getstate", "device"})
_MOST_FIELDS = 20  # of an argument that a task unpacks
_MOST_OBJECTS = 2_000


class Draw(NamedTuple):
    generator: Any
    name: str  # as the code spells it: "rng", "self.rng", "np.random"
    function: Any
    trail: Trail  # to the function
    holder: Trail  # to the global, or else the argument of the call, that leads to the generator
    means: Means  # how the generator gets to a worker
    module: object  # the name of the last module on the way to it
    is_copied: bool  # else each worker makes its own, or each task picks its own

    @property
    def is_on_task(self) -> bool:
        """It is part of what the call was given, and not of a global."""
        return not any(map(_is_global, self.holder.upwards()))


def draws_in(survey: Survey, objects: Objects) -> Iterator[Draw]:
    task, arguments = _bound(objects)
    for function, visit in survey.functions:
        if visit.trail.root in INITIALIZERS:
            continue
        given = arguments if function is task else {}
        for chain in chains_of(function.__code__):
            for holder in _holders(chain, function, visit, given):
                if (draw := _follow(chain, holder, function, visit)) and not _is_compiled(visit.trail):
                    yield draw


def holds(objects: list[object], generator: object) -> bool:
    """Whether a task, given as its function and arguments, takes this very generator along."""
    seen: set[int] = set()
    while objects and len(seen) < _MOST_OBJECTS:
        level = {id(each): each for each in objects[:_MOST_OBJECTS] if type(each) not in ATOMS and id(each) not in seen}
        if id(generator) in level:
            return True
        seen.update(level)
        objects = [part for each in level.values() for part in _held_by(each)]
    return False


def _held_by(obj: Any) -> list[object]:
    if type(obj) is FunctionType:
        return [part.obj for part in parts.of_function(Trail(obj, "root", ""), obj)]
    if type(obj) in (*CONTAINERS, MethodType, functools.partial) or is_a(obj, tuple):
        return gc.get_referents(obj)[:_MOST_OBJECTS]
    is_record = is_users_own(obj) or type(obj).__name__ in ("SimpleNamespace", "Namespace")
    return list(attributes(obj).values()) if is_record and not is_a(obj, type) and not is_a(obj, ModuleType) else []


def reseeds(name: str) -> bool:
    """For a function or method. Libraries each have their own: `manual_seed`, `set_seed`, `seed_everything`."""
    return name in _MOVES or "seed" in name.split("_") or "reseed" in name.split("_")


def is_numpys_own(generator: object) -> bool:
    return generator is attributes(sys.modules.get("numpy.random.mtrand")).get("_rand")


def is_pythons_own(generator: object) -> bool:
    return generator is attributes(sys.modules.get("random")).get("_inst")


def _bound(objects: Objects) -> tuple[object, dict[str, object]]:
    """The function that the first task calls, and its arguments by the names of its parameters."""
    task: Any = objects.get("task")
    args, kwargs = objects.get("args"), objects.get("kwargs")
    given = list(args[:_MOST_FIELDS]) if isinstance(args, list | tuple) else []
    named = dict(kwargs) if type(kwargs) is dict else {}
    while type(task) is functools.partial:
        task, given, named = task.func, [*task.args, *given], {**task.keywords, **named}
    if type(task) is MethodType:
        task, given = task.__func__, [task.__self__, *given]
    if type(task) is not FunctionType:
        return None, {}
    code = task.__code__
    return task, {**dict(zip(code.co_varnames[: code.co_argcount], given, strict=False)), **named}


def _holders(chain: Chain, function: FunctionType, visit: Visit, given: dict[str, object]) -> list[Trail]:
    """What the first name of the chain may stand for."""
    head, code = chain.path[0], function.__code__
    if chain.is_global:
        return [visit.trail.to(function.__globals__.get(head, MISSING), "name", head)]
    if code.co_varnames[:1] == (head,) and (instance := _instance_behind(visit.trail)):
        return [instance]
    if head in given:
        return [Trail(given[head], "root", "args")]
    if head in code.co_freevars or (given and head in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
        return [part for part in parts.of_function(visit.trail, function) if part.key == head]
    # As in `step, rng = item`, and then `rng.normal()`.
    fields = (field for each in given.values() for field in _fields(each)) if len(chain.path) == 2 else ()
    return [Trail(each, "root", "args") for each in fields if is_generator(each) and hasattr(each, chain.path[1])]


def _fields(argument: Any) -> list[object]:
    """Those of a record. A list of generators is for each task to pick its own from."""
    if type(argument) not in (tuple, list, dict) or len(argument) > _MOST_FIELDS:
        return []
    fields = list(argument.values() if type(argument) is dict else argument)
    return fields if sum(map(is_generator, fields)) == 1 else []


def _follow(chain: Chain, holder: Trail, function: FunctionType, visit: Visit) -> Draw | None:
    obj, means, module = holder.obj, visit.means, function.__globals__.get("__name__")
    for length in range(1, len(chain.path) + 1):
        rest = chain.path[length:]
        if is_a(obj, ModuleType):
            means, module = "imported", vars(obj).get("__name__")
        elif is_generator(obj) or is_seed_sequence(obj):
            is_drawn = is_generator(obj) and (_is_draw(rest[0]) if rest else not chain.is_only_kept)
            # Every copy's next child is the same. Of several, each task may pick its own.
            if not (is_drawn or (rest == ("spawn",) and chain.number == 1)):
                return None
            name = ".".join(chain.path[:length])
            return Draw(obj, name, function, visit.trail, holder, means, module, _is_copied(holder, visit))
        elif type(obj).__name__ in ("method", "builtin_function_or_method"):  # `np.random.normal` is one
            method: Any = obj
            if not (is_generator(method.__self__) and _is_draw(method.__name__)):
                return None
            name = ".".join(chain.path[: length - 1] or chain.path[:1])
            return Draw(method.__self__, name, function, visit.trail, holder, means, module, _is_copied(holder, visit))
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


@functools.lru_cache(maxsize=512)
def _is_draw(method: str) -> bool:
    return not (method in _NOT_DRAWS or method.startswith("_") or reseeds(method))


def _is_compiled(trail: Trail) -> bool:
    """numba's code draws from a state of its own, which it seeds again in each process."""
    return "numba" in sys.modules and any(compiled.describe(step.obj) for step in trail.upwards())
