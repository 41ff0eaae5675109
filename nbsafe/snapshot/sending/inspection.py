"""Questions about what would travel, for the guard and for `%portable`. Nothing is sent."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.snapshot.pickling.by_value import goes_by_value, method_goes_by_function
from nbsafe.snapshot.records import POOL
from nbsafe.snapshot.sending.origin import Origin, kernels

__all__ = [
    "goes_by_value",
    "goes_with",
    "is_made_by_import",
    "is_made_by_setup",
    "method_goes_by_function",
    "pickled_size",
    "reads_of",
    "setup_sources",
    "why_not_sendable",
]


def reads_of(obj: object) -> dict[str, object]:
    """The globals that a definition or a notebook function reads directly, and that would be sent with it."""
    found = _usage(obj)
    if found is None:
        return {}
    usage, namespace = found
    origin = registry.owner_of(namespace)
    names = [name for name in usage.reads if not (isinstance(origin, Origin) and origin.is_own_in_workers(name))]
    return {name: namespace[name] for name in names if name in namespace}


def _usage(obj: Any) -> tuple[Usage, dict[str, Any]] | None:
    definition = obj if type(obj) is Definition else registry.definition_of(obj)
    if definition is not None and definition.record is not None:
        return definition.record.usage, definition.namespace
    if type(obj) is FunctionType and (parts.is_notebook_function(obj) or obj.__globals__.get("__name__") == "__main__"):
        return usage_of(obj.__code__), obj.__globals__
    return None


def goes_with(value: object, functions: list[FunctionType]) -> bool:
    """Whether it is a module's container, and the kernel's changes to it go with the portable ones among these."""
    from nbsafe.snapshot.sending import snapshots

    definitions = {found[0]: None for found in map(registry.locate, functions) if found}
    for origin in kernels():
        if (container := origin.imports.containers.get(id(value))) and (
            own := [each for each in definitions if each.owner is origin]
        ):
            return container.key in snapshots.versions_of(origin, [*own])
    return False


def setup_sources() -> list[str]:
    return [setup.source for origin in kernels() for setup in origin.setups]


def why_not_sendable(value: object) -> BaseException | None:
    """Why some part of it would not reach a local worker as a global."""
    return None if type(value) in parts.ATOMS else _dump(value).error


class Measurement(NamedTuple):
    size: int | None  # bytes as pickled; None if some part cannot be sent
    definitions: list[Definition]  # the portable definitions that it holds
    reads: list[str]  # the globals read by the notebook functions that it holds by value


def measure(value: object) -> Measurement:
    """What a trial pickle shows of a value. Large arrays are not copied."""
    dump = _dump(value)
    reads = [name for usage in dump.notes.usages for name in usage.reads]
    return Measurement(None if dump.error else dump.size, dump.notes.definitions, reads)


def pickled_size(value: object) -> int | None:
    """None if some part of it cannot be sent. Large arrays are measured without being copied."""
    dump = _dump(value)
    return None if dump.error else dump.size


def _dump(value: object) -> Any:
    from nbsafe.snapshot.pickling.reducing import Notes
    from nbsafe.snapshot.pickling.values import Dump

    origin = next(reversed(kernels()))
    names = [resource.name for resource in origin.setups.resources().values()]
    own = [origin.namespace[name] for name in names]
    return Dump(value, Notes(origin.session, POOL), [(own, names)] if own else [], sys.getrecursionlimit())


def is_made_by_setup(value: object) -> bool:
    """A global that holds it gets the worker's own instead."""
    return any(id(value) in origin.setups.resources() for origin in kernels())


def is_made_by_import(holder: object, entry: object) -> bool:
    """Whether a module's container has held this entry since its import, so that a worker has its own."""
    containers = (origin.imports.containers.get(id(holder)) for origin in kernels())
    return any(container is not None and container.had_at_import(entry) for container in containers)
