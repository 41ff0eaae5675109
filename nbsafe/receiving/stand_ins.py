"""Functions that stand in for a definition, and pass on unchanged the parcel that they came in."""

from __future__ import annotations

import sys
import threading
from types import ModuleType
from typing import Any, NoReturn

from nbsafe.definitions.registry import Definition
from nbsafe.pickling import entry_points
from nbsafe.wire.errors import NotPortableError
from nbsafe.wire.records import CLUSTER, FORMAT, Cargo, Reference


class _StandIn:
    def __init__(self, target: Reference, cargo: Cargo) -> None:
        self._target, self._cargo = target, cargo
        self.__name__ = self.__qualname__ = target.name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return entry_points.restore_object, (FORMAT, tuple(self._target), tuple(self._cargo))


class BrokenFunction(_StandIn):
    def __init__(self, problem: str, target: Reference, cargo: Cargo) -> None:
        super().__init__(target, cargo)
        self._problem = problem

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotPortableError(self._problem)


class Relay(_StandIn):
    """Dask's local scheduler unpickles a task in the kernel and pickles it again later, when values have moved on."""

    def __init__(self, definition: Definition, target: Reference, cargo: Cargo) -> None:
        super().__init__(target, cargo)
        self._definition = definition
        self.__wrapped__ = definition.parts[target.path]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Happens in a cluster of threads. The notebook's own function serves unless what it reads has changed."""
        definition, origin = self._definition, entry_points.origins.get(self._target.session)
        if origin and origin.capture(CLUSTER).cargo((definition.key,))[1] != self._cargo.manifest:
            definition = entry_points.replicate(self._target, self._cargo)
        return definition.parts[self._target.path](*args, **kwargs)


class _Steps:
    """Answers each step of a qualified name such as `Outer.method`, and gives the object at the last."""

    def __init__(self, obj: object, remaining: int) -> None:
        self._next = _Steps(obj, remaining - 1) if remaining else obj

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "_next")


class _Handover(ModuleType):
    local = threading.local()

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or "steps" not in vars(self.local):
            raise AttributeError(name)
        return getattr(vars(self.local).pop("steps"), name)


_HANDOVER = sys.modules[f"{__name__}_handover"] = _Handover(f"{__name__}_handover")


def hand_over(obj: object, target: Reference) -> str:
    """The name of a module in which this thread's unpickler will find `obj`, once."""
    _HANDOVER.local.steps = _Steps(obj, target.depth)
    return _HANDOVER.__name__
