"""What the kernel recorded about a portable definition, as plain objects. Only this file reads its record."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import Path, Step
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import Record


class Slot(NamedTuple):
    """An attribute, default or closure variable that running the statement again may not restore."""

    definition: Definition
    path: Path
    step: Step
    value: Any
    is_original: bool  # the notebook has not put another object there

    @property
    def part(self) -> Any:
        return self.definition.parts[self.path]


def _record(definition: Definition) -> Record:
    record: Record | None = definition.record
    assert record is not None
    return record


def order(definition: Definition) -> tuple[int, int]:
    return definition.recipe.order, definition.recipe.serial


def usage(definition: Definition) -> Usage:
    return _record(definition).usage


def related(definition: Definition) -> list[Definition]:
    """What was registered on it or for it."""
    return list(_record(definition).registrants.values())


def slots(definition: Definition) -> list[Slot]:
    found = [Slot(definition, *slot, value, is_original) for slot, value, is_original in _record(definition).state()]
    return [slot for slot in found if not type(slot.value).__module__.startswith("nbsafe.compiled.")]


def globals_read(definition: Definition) -> dict[str, object]:
    """The globals that the statement read as it ran, with the values that they had then, where those were kept."""
    values = {name: _input(definition, name) for name in _record(definition).inputs if isinstance(name, str)}
    return {name: definition.namespace.get(name, ABSENT) if then is ABSENT else then for name, then in values.items()}


def site_values(definition: Definition) -> dict[int, object]:
    """By the site's number: the defaults, class attributes and decorators' arguments that were kept."""
    values = {number: _input(definition, number) for number in _record(definition).inputs if isinstance(number, int)}
    return {number: None if value is ABSENT else value for number, value in values.items()}  # it has been replaced


def _input(definition: Definition, key: str | int) -> object:
    value = _record(definition).inputs[key].value_then(definition.owner)
    return ABSENT if type(value) is Placeholder else value


def made_by_setups(origin: Origin) -> dict[int, str]:
    """By id: the names of the connections and the like that set-up cells made."""
    return {key: name for key, (_, name) in origin.setups.resources().items()}


def bound_by(setup: Definition, origin: Origin) -> dict[str, object]:
    """What a set-up cell leaves in its names. One that the notebook has bound again since holds something unknown."""
    return {name: origin.namespace[name] if origin.setups.owns(name) else object() for name in setup.recipe.binds}
