"""Functions that stand in for a definition, and pass on unchanged the parcel that they came in."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from nbsafe.definitions.registry import Definition
from nbsafe.errors import NotPortableError
from nbsafe.hooks import upcalls
from nbsafe.snapshot.pickling import entry_points
from nbsafe.snapshot.records import FORMAT, Reference, Snapshot


class _StandIn:
    def __init__(self, target: Reference, snapshot: Snapshot) -> None:
        self._target, self._snapshot = target, snapshot
        self.__name__ = self.__qualname__ = target.name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return entry_points.restore_object, (FORMAT, tuple(self._target), tuple(self._snapshot))


class BrokenFunction(_StandIn):
    def __init__(self, problem: str, target: Reference, snapshot: Snapshot) -> None:
        super().__init__(target, snapshot)
        self._problem = problem

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotPortableError(self._problem)


class Relay(_StandIn):
    """Dask's local scheduler unpickles a task in the kernel and pickles it again later, when values have moved on."""

    def __init__(
        self,
        definition: Definition,
        target: Reference,
        snapshot: Snapshot,
        replicate: Callable[[Reference, Snapshot], Definition],
    ) -> None:
        super().__init__(target, snapshot)
        self._definition, self._replicate = definition, replicate
        self.__wrapped__ = definition.parts[target.path]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Happens in a cluster of threads. The notebook's own function serves unless what it reads has changed."""
        definition = self._definition
        if upcalls.has_changed(definition, self._snapshot):
            definition = self._replicate(self._target, self._snapshot)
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
