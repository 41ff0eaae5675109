"""Where a pickle calls in. Saved files name these functions, so they keep their names and arguments."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import modules, registry
from nbsafe.definitions.registry import Definition
from nbsafe.entry_points import entry_point
from nbsafe.hooks import upcalls
from nbsafe.snapshot.files import cluster_bytes
from nbsafe.snapshot.records import Reference, Snapshot, require_known_format

Fields = tuple[Any, ...]


@entry_point
def restore_name(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> str:
    """The name of a module in which pickle will find the object.

    `load` is one object for a whole plain pickle, and a new one each time that it is loaded.
    """
    require_known_format(version)
    target = Reference(*reference)
    found = upcalls.find_definition(target, snapshot and Snapshot(*snapshot), load)
    if isinstance(found, Definition):
        return modules.module_for_unpickler(found, target.path)
    return str(upcalls.hand_over(found, target))


@entry_point
def restore_object(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> object:
    require_known_format(version)
    target = Reference(*reference)
    found = upcalls.find_definition(target, snapshot and Snapshot(*snapshot), load)
    return found.parts[target.path] if isinstance(found, Definition) else found


@entry_point
def restore_namespace(
    version: int, session: str, snapshot: Fields | None, load: set[int] | None = None, made_in: str = ""
) -> dict[str, Any]:
    """The globals of a function that goes by value."""
    require_known_format(version)
    namespace: dict[str, Any] = upcalls.find_namespace(session, snapshot and Snapshot(*snapshot), load, made_in)
    return namespace


def begin_task() -> None:
    upcalls.begin_task()


def load_task(data: bytes) -> object:
    return upcalls.load_task(data)


def find_shared_arguments(session: str, shared: list[tuple[Any, ...]]) -> list[object]:
    found: list[object] = upcalls.find_shared_arguments(session, shared)
    return found


def load_arguments(shared: list[object], leaves: list[object], data: bytes) -> object:
    """A task and its arguments, around the objects that they share with the task's globals."""
    import io
    import pickle

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> object:
            return leaves[number] if number >= 0 else shared[~number]

    return Unpickler(io.BytesIO(data)).load()


class SharedArgument:
    """An argument of a Dask task that shares objects with its globals. A scheduler passes it on as it is."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def __reduce__(self) -> Fields:
        return load_shared_argument, self._fields

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Dask takes only a callable as a task. A worker never gets this far: it loads the method itself."""
        session, shared, leaves, data = self._fields
        method: Any = load_arguments(find_shared_arguments(session, shared), leaves, data)
        return method(*args, **kwargs)


def load_shared_argument(session: str, shared: list[Fields], leaves: list[object], data: bytes) -> object:
    if registry.kernel_of(session) or not cluster_bytes.instances_of("Worker"):
        return SharedArgument(session, shared, leaves, data)
    return load_arguments(find_shared_arguments(session, shared), leaves, data)
