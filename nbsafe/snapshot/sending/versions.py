"""Tells one state of a value from the next, so that a worker keeps its copy until the kernel's changes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container

from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.sending.groups import Groups


class Version:
    """What one key held when a snapshot last read it."""

    def __init__(self, value: object, resets: int, definition: Definition | None) -> None:
        self.value, self.resets = value, resets
        self.definition: Callable[[], Definition | None] | None = weakref.ref(definition) if definition else None
        self.dump: Dump | None = None  # unless it is in a group
        self.text, self.since = "", 0


class Versions:
    """The groups and versions for one kind of delivery."""

    def __init__(self, delivery: str) -> None:
        self.groups = Groups(delivery)
        self.latest: dict[str, Version] = {}
        self.large_names: set[str] = set()  # that workers may hold a copy of
        self.has_garbage = False

    def observe(self, key: str, value: object, resets: int, definition: Definition | None) -> Version:
        last = self.latest.get(key)
        if last is not None and last.value is value and last.resets == resets:
            return last
        group = self.groups.owners.get(id(last.value)) if last else None
        if last is not None and group is not None and last.value is value:
            self.groups.discard([group])  # it was reset, so workers must load it afresh
        self.has_garbage |= group is not None
        version = self.latest[key] = Version(value, resets, definition)
        if last is not None:
            version.text, version.since = last.text, last.since
        return version

    def states(self) -> dict[str, tuple[int, str]]:
        return {key: (version.resets, version.text) for key, version in self.latest.items() if version.text}

    def have_changed_since(self, states: dict[str, tuple[int, str]]) -> bool:
        """Whether any of those values has, other than by a reset."""
        pairs = ((self.latest.get(key), *state) for key, state in states.items())
        return any(now is not None and now.resets == resets and now.text != text for now, resets, text in pairs)

    def release_unbound(self, namespace: dict[str, object], in_use: Container[str] = ()) -> None:
        """Lets go of values that the notebook no longer has."""
        for key, version in list(self.latest.items()):
            if key in in_use:
                continue
            if key.startswith(GLOBAL):
                if namespace.get(key[len(GLOBAL) :], ABSENT) is not version.value:
                    self.observe(key, ABSENT, version.resets, None)  # remembered, in case it hid a built-in name
            elif version.definition is not None and not _is_in_use(version.definition(), version, self.groups):
                del self.latest[key]
        self.groups.keep_only(version.value for version in self.latest.values())
        self.has_garbage = False


def _is_in_use(definition: Definition | None, version: Version, groups: Groups) -> bool:
    """A replaced definition's values may refer back to it, and must not keep it alive."""
    if definition is None or not (definition.is_current or definition.name in ("", "_")):
        return False
    return id(version.value) not in groups.owners or definition.record is None or definition.record.holds(version.value)
