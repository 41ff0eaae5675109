"""Tells one state of a value from the next, so that a worker keeps its copy until the kernel's changes.

This is what the kernel remembers between snapshots: the last value of each global, attribute and input that it sent,
and the groups that hold their objects. It must not keep alive what the notebook has dropped, so it is tidied after
each cell.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Container

from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.sending.groups import Groups

_SHARE_OF_TIME = 0.02  # the most that looking for dropped data may take


class Version:
    """What one node held when a snapshot last read it."""

    def __init__(self, value: object, resets: int, definition: Definition | None) -> None:
        self.value, self.resets = value, resets
        self.definition = weakref.ref(definition) if definition else None  # whose attribute or input it is
        self.dump: Dump | None = None  # unless the value is in a group
        self.text = ""  # the node's version
        self.since = 0  # the clock's time when that was first seen


class Versions:
    """The versions and groups for one kind of delivery."""

    def __init__(self, delivery: str) -> None:
        self.groups = Groups(delivery)
        self.latest: dict[str, Version] = {}  # by the node's key
        self.large_names: set[str] = set()  # globals that workers should drop once the notebook has deleted them
        self.has_garbage = False  # a value has been replaced, so some group may be unused
        self._next_look = 0.0

    def observe(self, key: str, value: object, resets: int, definition: Definition | None) -> Version:
        """Return the last version if this is the same object and has not been reset since, and otherwise a new one."""
        last = self.latest.get(key)
        if last is not None and last.value is value and last.resets == resets:
            return last
        version = Version(value, resets, definition)
        if last is not None:
            version.text, version.since = last.text, last.since
            if group := self.groups.owners.get(id(last.value)):
                self.has_garbage = True
                if last.value is value:
                    self.groups.discard([group])  # it was reset, so workers must load it afresh
        self.latest[key] = version
        return version

    def release_unbound(self, namespace: dict[str, object], in_use: Container[str] = ()) -> None:
        """Let go of the values that the notebook no longer has under their names, and of unused groups.

        `in_use` are the keys that the snapshot being built has read. Those are left alone.
        """
        for key, version in list(self.latest.items()):
            if key in in_use:
                continue
            if key.startswith(GLOBAL):
                if namespace.get(key.removeprefix(GLOBAL), ABSENT) is not version.value:
                    self.observe(key, ABSENT, version.resets, None)  # remembered, in case it hid a built-in name
            elif version.definition is not None and not self._is_held_by(version.definition(), version.value):
                del self.latest[key]
        self.groups.keep_only(version.value for version in self.latest.values())
        self.has_garbage = False

    def _is_held_by(self, definition: Definition | None, value: object) -> bool:
        """Whether a definition is still in use, and may still have this value as an input or in a slot.

        A replaced definition's values may refer back to it, and must not keep it alive.
        """
        if definition is None or not (definition.is_current or definition.name in ("", "_")):
            return False
        return id(value) not in self.groups.owners or definition.record is None or definition.record.holds(value)

    def release_dropped(self, reader: Reader) -> None:
        """Let go of the groups that have changed in place, as by `del splits["train"]`, and so of their old contents.

        That takes a look at every object. After a slow look the next one waits, so that a run of short cells is not
        slowed down.
        """
        started = time.monotonic()
        if started >= self._next_look:
            self.groups.discard([group for group in self.groups.all if group.contents.has_let_go(reader)])
            seconds = time.monotonic() - started
            self._next_look = started + seconds / _SHARE_OF_TIME if seconds > 0.005 else 0.0
