"""How a portable object is written into a pickle."""

from __future__ import annotations

import io
import pickle
from typing import Any

from nbsafe.definitions import lookups, registry
from nbsafe.definitions.registry import Definition
from nbsafe.hooks import upcalls
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import entry_points, loading
from nbsafe.snapshot.records import Path


def reduce_name(definition: Definition, path: Path) -> tuple[Any, ...]:
    lookups.answered(definition)
    return _reduce(definition, path, entry_points.restore_name, loading.find_needed_module)


def reduce_reference(obj: object) -> tuple[Any, ...] | None:
    """For reducers of objects that pickle does not save by name."""
    found = registry.locate(obj)
    return found and _reduce(*found, entry_points.restore_object, loading.find_needed_part)


class Pickler(pickle.Pickler):
    """Plain pickle, but for looking a portable object up by its name, where it takes an interrupt for a wrong name."""

    def reducer_override(self, obj: object) -> Any:
        return reduce_reference(obj) or NotImplemented


def dumps(obj: object) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(obj)
    return file.getvalue()


def _reduce(definition: Definition, path: Path, with_snapshot: object, inside_value: object) -> tuple[Any, ...]:
    notes = current.state.thread.notes
    if notes is not None and notes.session == definition.owner.session:
        return inside_value, (notes.position_of(definition), path)
    return with_snapshot, upcalls.refer_to_part(definition, path)


def is_packing() -> bool:
    """Whether nbsafe is pickling, or looking through, a value of the notebook's on this thread."""
    return current.state.thread.notes is not None
