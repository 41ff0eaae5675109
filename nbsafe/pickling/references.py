"""How a portable object, or the namespace of a function, is written into someone else's pickle."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions import lookups, registry
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.pickling import entry_points
from nbsafe.wire.records import FORMAT, Path


class _Local(threading.local):
    packing: tuple[str, dict[str, Definition]] = ("", {})  # the session and the needs of the value being packed


_local = _Local()


def reduce_name(definition: Definition, path: Path) -> tuple[Any, ...]:
    lookups.answered(definition)
    return entry_points.restore_name, _arguments(definition, path)


def reduce_reference(obj: object) -> tuple[Any, ...] | None:
    """For reducers of objects that pickle does not save by name."""
    found = registry.locate(obj)
    return found and (entry_points.restore_object, _arguments(*found))


def _arguments(definition: Definition, path: Path) -> tuple[Any, ...]:
    session, needs = _local.packing
    if session == definition.owner.session:
        needs[definition.key] = definition
        cargo = None
    else:
        cargo = definition.owner.cargo_for((definition.key,), definition.namespace)
    return FORMAT, tuple(definition.reference(path)), cargo


@contextlib.contextmanager
def noting_needs(owner: Owner, needs: dict[str, Definition]) -> Iterator[None]:
    """A value's own reducer may run a second pickler; a definition met there joins the parcel being packed."""
    outer = _local.packing
    _local.packing = owner.session, needs
    try:
        yield
    finally:
        _local.packing = outer


def is_packing() -> bool:
    return bool(_local.packing[0])
