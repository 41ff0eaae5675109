"""The globals and attributes that classes see, where tasks wait and overlap.

Each view has its own functions, but all share one class, whose methods read the replica's own namespace. That has the
newest values. While a task runs, those of its own call stand in for them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.graphs import reachable
from nbsafe.snapshot import records
from nbsafe.snapshot.receiving.node_table import is_lasting
from nbsafe.snapshot.records import GLOBAL, Node, Path, Recipe, Step, Value

_AS_DEFINED = ""  # the version of a slot that no snapshot has set


class Global:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self.name = namespace, name

    def get(self) -> object:
        return self._namespace.get(self.name, ABSENT)

    def set(self, value: object) -> None:
        if value is ABSENT:
            self._namespace.pop(self.name, None)
        else:
            self._namespace[self.name] = value


class Slot:
    def __init__(self, owner: Definition, path: Path, step: Step) -> None:
        self.owner, self._part, self._step = owner, owner.parts[path], step

    def get(self) -> object:
        value = dict(parts.slots_of(self._part)).get(self._step, ABSENT)
        return value if value is ABSENT else parts.value_to_send(self._part, self._step, value)

    def set(self, value: object) -> None:
        parts.set_slot(self._part, self._step, value)


class Claim:
    """What the classes in one snapshot reach."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        recipes = [node.body for node in nodes.values() if isinstance(node.body, Recipe)]
        self.classes = {recipe.serial: recipe.name for recipe in recipes if recipe.kind == "class"}
        reached = records.closure(map(records.definition_key, self.classes), nodes)
        self.globals = {key: node for key, node in reached.items() if key.startswith(GLOBAL)}
        self.slots = {
            key: node
            for key, node in reached.items()
            if isinstance(node.body, Value) and node.body.slot and node.body.slot[0] in self.classes
        }
        self.hold_functions = {key for key in self.globals if _holds_functions(key, nodes)}

    def covers(self, key: str, variable: Global | Slot) -> bool:
        return variable.owner.recipe.serial in self.classes if isinstance(variable, Slot) else key in self.globals

    def disagreements(self, other: Claim) -> list[str]:
        """The names that both reach, at different values."""
        keys = self.globals.keys() & other.globals.keys()
        names = [key[len(GLOBAL) :] for key in keys if self.globals[key].version != other.globals[key].version]
        for key, node in {**self.slots, **other.slots}.items():
            assert isinstance(node.body, Value) and node.body.slot is not None
            serial, path, step = node.body.slot
            ours, theirs = (each.slots[key].version if key in each.slots else _AS_DEFINED for each in (self, other))
            if ours != theirs and serial in self.classes and serial in other.classes:
                names.append(self.classes[serial] + parts.label_of(path, step))
        return names


def _holds_functions(key: str, nodes: Mapping[str, Node]) -> bool:
    """Functions belong to one view, so the same version of such a value is not the same in another."""
    keys = reachable([key], lambda each: nodes[each].needs if each in nodes and not is_lasting(nodes[each]) else ())
    held = [nodes[each] for each in keys if each in nodes and not is_lasting(nodes[each])]
    return any(isinstance(node.body, Recipe) or node.body.holds_functions for node in held)


class _SetAside(NamedTuple):
    variable: Global | Slot
    newest: object
    version_in_place: str


class ClassValues:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.newest: dict[str, Node] = {}
        self._namespace = namespace
        self._claims: list[Claim] = []  # of the running tasks
        self._set_aside: dict[str, _SetAside] = {}
        self._as_defined: weakref.WeakKeyDictionary[Definition, dict[str, tuple[Path, Step, object]]]
        self._as_defined = weakref.WeakKeyDictionary()

    def set_global(self, key: str, value: object) -> None:
        self._set_newest(key, Global(self._namespace, key[len(GLOBAL) :]), value)

    def set_slot(self, key: str, owner: Definition, path: Path, step: Step, value: object) -> None:
        slot, first = Slot(owner, path, step), self._as_defined.setdefault(owner, {})
        if key not in first:
            first[key] = path, step, slot.get()
        self._set_newest(key, slot, value)

    def _set_newest(self, key: str, variable: Global | Slot, value: object) -> None:
        if self._is_claimed(key, variable):
            self._set_aside[key] = _SetAside(variable, value, self._version_in_place(key))
        else:
            variable.set(value)

    def _is_claimed(self, key: str, variable: Global | Slot) -> bool:
        return any(claim.covers(key, variable) for claim in self._claims)

    def _version_in_place(self, key: str) -> str:
        if key in self._set_aside:
            return self._set_aside[key].version_in_place
        return self.newest[key].version if key in self.newest else _AS_DEFINED

    def take(
        self, claim: Claim, classes: list[Definition], view: dict[str, Any], load: Callable[[str], object]
    ) -> bool:
        """Puts a task's values in place. True if any was not there."""
        changes: list[tuple[str, Global | Slot, str, object]] = []
        for key, node in claim.globals.items():
            variable = Global(self._namespace, key[len(GLOBAL) :])
            value = view.get(variable.name, ABSENT)
            if node.version != self._version_in_place(key) or (
                key in claim.hold_functions and value is not variable.get()
            ):
                changes.append((key, variable, node.version, value))
        for owner in classes:
            for key, (path, step, first) in self._as_defined.get(owner, {}).items():
                version = claim.slots[key].version if key in claim.slots else _AS_DEFINED
                if version != self._version_in_place(key):
                    changes.append((key, Slot(owner, path, step), version, load(key) if version else first))
        for key, place, version, value in changes:
            newest = self._set_aside[key].newest if key in self._set_aside else place.get()
            self._set_aside[key] = _SetAside(place, newest, version)
            place.set(value)
        self._claims.append(claim)
        return bool(changes)

    def release(self, claim: Claim) -> bool:
        """Puts back the newest values that no running task holds off. True if there were any."""
        self._claims.remove(claim)
        free = [key for key, each in self._set_aside.items() if not self._is_claimed(key, each.variable)]
        for key in free:
            variable, newest, _ = self._set_aside.pop(key)
            variable.set(newest)
        return bool(free)
