"""Answers, in the kernel, questions about what would go to a worker. Nothing is sent.

The guard and `%portable` ask here rather than work it out for themselves, so that they agree with the sender.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.snapshot.pickling.reducing import Notes
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, POOL
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import Origin, kernels


def reads_of(obj: Any) -> dict[str, object]:
    """The globals that a definition or a notebook function reads directly, and that would be sent with it."""
    definition = obj if type(obj) is Definition else registry.definition_of(obj)
    if definition is not None and definition.record is not None:
        names, namespace = definition.record.usage.reads, definition.namespace
    elif type(obj) is FunctionType and (
        parts.is_notebook_function(obj) or obj.__globals__.get("__name__") == "__main__"
    ):
        names, namespace = usage_of(obj.__code__).reads, obj.__globals__
    else:
        return {}
    origin = registry.owner_of(namespace)
    sent = (name for name in names if not (isinstance(origin, Origin) and origin.is_own_in_workers(name)))
    return {name: namespace[name] for name in sent if name in namespace}


def resets() -> dict[str, int]:
    """How often the notebook has reset each global, as with `grid[:] = 0`. Each time, workers are sent it again."""
    counts = {}
    for origin in kernels():
        origin.before_snapshot()
        counts.update({key.removeprefix(GLOBAL): count for key, count in origin.resets.copy().items()})
    return counts


# What goes with a task.


def goes_with(value: object, functions: Iterable[FunctionType]) -> bool:
    """Whether it is a module's container, and the kernel's changes to it go with the portable ones among these."""
    containers = filter(None, (origin.imports.containers.get(id(value)) for origin in kernels()))
    return any(container.key in _keys_sent_with(functions) for container in containers)


def sends_global(functions: Iterable[FunctionType], name: str, *, in_main: bool = False) -> bool:
    """Whether the portable ones among these bring this global to a worker; with `in_main`, to its `__main__`."""
    keys = _keys_sent_with(functions)
    has_it = GLOBAL + name in keys or (bool(keys) and is_bound_by_setup(name))
    return has_it and (not in_main or CONTEXT + "main" in keys)


def _keys_sent_with(functions: Iterable[FunctionType]) -> set[str]:
    """The keys of the nodes, other than groups, that a local task would bring for the portable ones among these."""
    definitions = dict.fromkeys(found[0] for found in map(registry.locate, functions) if found)
    for origin in kernels():
        if own := [each for each in definitions if each.owner is origin]:
            return set(snapshots.versions_of(origin, [*own]))
    return set()


# Whether one value can go.


class Measurement(NamedTuple):
    """What a trial pickle has shown of one value."""

    size: int | None  # bytes as pickled; None if some part cannot be sent
    definitions: list[Definition]  # the portable definitions that it holds
    reads: list[str]  # the globals read by the notebook functions that it holds by value


def measure(value: object) -> Measurement:
    """What a trial pickle shows of a value. Large arrays are not copied."""
    dump = _dump(value)
    reads = [name for usage in dump.notes.usages for name in usage.reads]
    return Measurement(None if dump.error else dump.size, dump.notes.definitions, reads)


def why_not_sendable(value: object) -> BaseException | None:
    """The error that would keep some part of it from reaching a local worker as a global. None if all of it can go."""
    return None if type(value) in parts.ATOMS else _dump(value).error


def _dump(value: object) -> Dump:
    """Pickles it as a snapshot would, leaving out the objects that set-up cells make in each worker."""
    origin = kernels()[-1]
    names = [resource.name for resource in origin.setups.resources().values()]
    own = [origin.namespace[name] for name in names]
    return Dump(value, Notes(origin.session, POOL), [(own, names)] if own else [], sys.getrecursionlimit())


# What a worker makes for itself.


def setup_sources() -> list[str]:
    return [setup.source for origin in kernels() for setup in origin.setups]


def is_bound_by_setup(name: str) -> bool:
    """Whether each worker has its own value for this global, from a set-up cell."""
    return any(origin.setups.owns(name) for origin in kernels())


def is_made_by_setup(value: object) -> bool:
    """Whether it cannot travel, and a set-up cell made it. A global that holds it gets the worker's own instead."""
    return any(id(value) in origin.setups.resources() for origin in kernels())


def is_imported(name: str) -> bool:
    """Whether this global holds what `from ... import` gave it, so that a worker imports its own."""
    return any(name in origin.namespace and origin.is_imported(name, origin.namespace[name]) for origin in kernels())


def is_made_by_import(holder: object, entry: object) -> bool:
    """Whether a module's container has held this entry since its import, so that a worker has its own."""
    containers = (origin.imports.containers.get(id(holder)) for origin in kernels())
    return any(container is not None and container.had_at_import(entry) for container in containers)
