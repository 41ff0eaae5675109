"""Objects that stand in for a portable function, and are pickled again just as they came.

Dask's scheduler unpickles each task and pickles it again for a worker, perhaps much later. A local cluster's scheduler
runs in the kernel, where the notebook's values will have moved on by then. So there a task's function is a stand-in
that holds the snapshot of its call.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from nbsafe.definitions.registry import Definition
from nbsafe.errors import NotPortableError
from nbsafe.snapshot import tables
from nbsafe.snapshot.files import cluster_bytes
from nbsafe.snapshot.pickling import entry_points
from nbsafe.snapshot.records import FORMAT, GROUP, Reference, Snapshot


def is_dask_worker() -> bool:
    return bool(cluster_bytes.instances_of("Worker"))


class _StandIn:
    def __init__(self, target: Reference, snapshot: Snapshot) -> None:
        self._target, self._snapshot = target, snapshot
        self.__name__ = self.__qualname__ = target.name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return entry_points.restore_object, (FORMAT, tuple(self._target), tuple(self._snapshot))


class BrokenFunction(_StandIn):
    """A function that could not be made here. It may yet work on a worker, if this is only the scheduler."""

    def __init__(self, problem: str, target: Reference, snapshot: Snapshot) -> None:
        super().__init__(target, snapshot)
        self._problem = problem

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotPortableError(self._problem)


class RelayedFunction(_StandIn):
    """A portable function of a Dask task, in the kernel that sent it."""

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
        """The scheduler may try a function, to learn what it returns. The notebook's own serves if it still can."""
        definition = self._replicate(self._target, self._snapshot) if self._is_outdated() else self._definition
        return definition.parts[self._target.path](*args, **kwargs)

    def _is_outdated(self) -> bool:
        from nbsafe.snapshot.sending import origin, snapshots  # workers are spared the sending side

        sent, _ = tables.decode(self._snapshot)
        kernel = origin.origin_for(self._definition.owner)
        present = snapshots.take(kernel, self._snapshot.delivery, (self._definition,)).nodes
        keys = [key for key in present if not key.startswith(GROUP)]
        return any(key not in sent or sent[key].version != present[key].version for key in keys)


# Pickle wants a module's name from the tag, and then looks the object up in that module. A stand-in is in none.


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
    """Return the name of a module in which this thread's unpickler will find `obj`, once."""
    _HANDOVER.local.steps = _Steps(obj, target.depth)
    return _HANDOVER.__name__
