"""Keeps `color is RED` true in a worker when a task gets, as an argument, an object that it also reads as a global.

Globals are pickled apart from arguments, so the two would arrive as two copies.
"""

from __future__ import annotations

import copyreg
import sys
import weakref
from collections import Counter
from typing import Any

from nbsafe.pickling import entry_points, references
from nbsafe.sending import submission
from nbsafe.sending.snapshot import Capture
from nbsafe.wire.records import FORMAT, GLOBAL

Place = tuple[Any, ...]  # a global's name, and perhaps a position in it
_users: Counter[type] = Counter()


class SharedArguments:
    def __init__(self) -> None:
        self.places: dict[int, tuple[object, Capture, Place]] = {}
        self._indexed: set[str] = set()
        self._kinds: set[type] = set()
        weakref.finalize(self, _release, self._kinds).atexit = False

    def match(self, instances: list[object], capture: Capture) -> None:
        for key, taken in list(capture.taken.items()):
            if key.startswith(GLOBAL) and key not in self._indexed and not taken.packed.error:
                self._indexed.add(key)
                self._index(key[len(GLOBAL) :], taken.value, capture)
        for kind in {type(instance) for instance in instances if id(instance) in self.places} - self._kinds:
            if copyreg.dispatch_table.setdefault(kind, _reduce) is _reduce:
                self._kinds.add(kind)
                _users[kind] += 1

    def _index(self, name: str, value: Any, capture: Capture) -> None:
        for position, member in enumerate(entry_points.members_of(value)):
            if type(member).__eq__ is object.__eq__:
                self.places.setdefault(id(member), (member, capture, (name, position)))
        self.places[id(value)] = (value, capture, (name,))


def _release(kinds: set[type]) -> None:
    for kind in kinds:
        _users[kind] -= 1
        if not _users[kind]:
            del _users[kind]
            copyreg.dispatch_table.pop(kind, None)


def _reduce(obj: object) -> Any:
    current = submission.current()
    is_for_the_task = not references.is_packing() and sys._getframe(1).f_globals.get("__name__") != "copy"
    found = current.shared.places.get(id(obj)) if current and current.shared and is_for_the_task else None
    if found is None:
        return obj.__reduce_ex__(4)
    _, capture, place = found
    return entry_points.restore_global, (FORMAT, capture.origin.session, capture.cargo((GLOBAL + place[0],)), *place)
