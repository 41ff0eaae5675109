"""The calls that a tag pickles as, when a snapshot goes with it. They run in whichever process loads the pickle.

Their arguments are plain tuples, so that a pickle names no record's class. cloudpickle's files hold these calls, so the
arguments must keep their meaning.
"""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import modules
from nbsafe.definitions.registry import Definition
from nbsafe.entry_points import entry_point
from nbsafe.hooks import upcalls
from nbsafe.snapshot.records import Reference, Snapshot, require_known_format

Fields = tuple[Any, ...]


@entry_point
def restore_name(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> str:
    """Make or find a definition, and give the name of a module in which pickle will find it.

    Pickle saves a function or class as its module's name and its own. This call stands where the module's name would,
    so the definition exists by the time that the unpickler looks it up.

    `load` is one object for the whole of a copy, and a new one each time that it is loaded.
    """
    require_known_format(version)
    target = Reference(*reference)
    found = upcalls.find_definition(target, snapshot and Snapshot(*snapshot), load)
    if isinstance(found, Definition):
        return modules.module_for_unpickler(found, target.path)
    return str(upcalls.hand_over(found, target))


@entry_point
def restore_object(version: int, reference: Fields, snapshot: Fields | None, load: set[int] | None = None) -> object:
    """The same, for an object that pickle does not save by name: give the object itself."""
    require_known_format(version)
    target = Reference(*reference)
    found = upcalls.find_definition(target, snapshot and Snapshot(*snapshot), load)
    return found.parts[target.path] if isinstance(found, Definition) else found


@entry_point
def restore_namespace(version: int, session: str, snapshot: Fields | None) -> dict[str, Any]:
    """Give the globals of a function that goes by value."""
    require_known_format(version)
    namespace: dict[str, Any] = upcalls.find_namespace(session, snapshot and Snapshot(*snapshot))
    return namespace
