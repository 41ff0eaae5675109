"""Watches one statement run, and keeps what a worker needs to run it the same way."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection, Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, find_parts, is_code, is_instance, is_plain_data, own_variables, slots_of
from nbsafe.definitions.source.inputs import ARGUMENT, ATTRIBUTE
from nbsafe.notebook.recording.candidates import Candidate, Reading
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.values import not_sent
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.sending import inspection
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import Given

_LONG_REGISTRY = 256


class _Seen(NamedTuple):
    value: object
    given: Input

    def as_input(self, made: object = None) -> Input:
        # Once a large default or attribute is replaced, its first value no longer matters and can be freed.
        slots = (value for part in find_parts(made, ()).values() for _, value in slots_of(part))
        if self.given.is_large and any(value is self.value for value in slots):
            self.given.hold_weakly()
        return self.given


class Witness:
    """Values are pickled before the statement runs, since a decorator may change what it reads."""

    def __init__(
        self, origin: Origin, bound_by_setup: Collection[str] = (), earlier: Mapping[str, object] | None = None
    ) -> None:
        """`earlier` are the values that some names had when the statement ran, if that was some time ago."""
        self._earlier = earlier or {}
        self._origin, self._bound_by_setup = origin, bound_by_setup
        self._direct: dict[str, _Seen] = {}
        self._indirect: dict[str, _Seen] = {}  # read by the notebook's functions that it calls
        self._sites: dict[int, _Seen] = {}

    def see_names(self, reading: Reading) -> None:
        for name in reading.names:
            if name not in self._direct and (value := self._value(name)) is not ABSENT:
                self._direct[name] = self._indirect.get(name) or self._see_global(name, value)
        values = {name: self._direct[name].value for name in reading.names if name in self._direct}
        hooks = [hook for value in values.values() if is_instance(value, type) for hook in _subclassing_hooks(value)]
        self.see_reads_of([*hooks, *(value for name, value in values.items() if name in reading.called)])

    def see_reads_of(self, callees: list[object]) -> None:
        for callee in callees:  # the list grows as it is read
            for name in _reads_of(callee):
                if name not in self._indirect and (value := self._value(name)) is not ABSENT:
                    self._indirect[name] = self._direct.get(name) or self._see_global(name, _shortened(value))
                    callees += [value] if callable(value) else []

    def see_site(self, number: int, value: object) -> None:
        self._sites[number] = self._see(value)

    def conclude(self, candidate: Candidate, made: object) -> tuple[Given, Reading]:
        """Decides which sites a worker evaluates again, and so which names it needs."""
        given = Given()
        for number, seen in self._sites.items():
            role, reads, is_lookup, attribute, _ = candidate.sites[number]
            if seen.given.error or any(map(self._is_own_in_workers, reads)):
                continue
            is_plain = is_plain_data(seen.value) and not seen.given.definitions and not seen.given.usages
            if not is_plain and is_lookup and reads and self._is_imported(reads[0]):
                given.identities.add(id(seen.value))
                given.imported.add(id(seen.value))  # a library's marker or registry: a copy would be some other object
                continue
            if not is_plain and (
                role == ARGUMENT or (role == ATTRIBUTE and not _survives(seen.value, attribute, made))
            ):
                continue
            may_hold_the_class = candidate.kind == "class" and (seen.given.holds_classes or seen.given.usages)
            if not may_hold_the_class:
                given.inputs[number] = seen.as_input(made)
            if not may_hold_the_class or not is_instance(seen.value, FunctionType | type):
                given.identities.add(id(seen.value))  # either way its present value is sent
        reading = candidate.reading(frozenset(number for number in given.inputs if isinstance(number, int)))
        self.see_names(reading)
        self.add_names(given, reading.names)
        return given, reading

    def add_names(self, given: Given, names: Iterable[str]) -> None:
        # What is too large or cannot travel is left out: the function that reads it brings its present value.
        indirect = {
            name: seen for name, seen in self._indirect.items() if not seen.given.error and not seen.given.is_large
        }
        for name, seen in {**indirect, **{name: self._direct[name] for name in names if name in self._direct}}.items():
            given.identities.add(id(seen.value))
            if seen.given.error is None:
                given.inputs[name] = seen.as_input()
            else:
                given.unsendable.add(id(seen.value))
                given.inputs[name] = self._see(OnLoad(Placeholder, not_sent(f"`{name}`", seen.given.error))).given

    def _value(self, name: str) -> object:
        is_left_out = name in ("__name__", "__builtins__") or self._is_own_in_workers(name)
        return ABSENT if is_left_out else self._earlier.get(name, self._origin.namespace.get(name, ABSENT))

    def _is_imported(self, name: str) -> bool:
        return self._origin.is_imported(name, self._origin.namespace.get(name))

    def _is_own_in_workers(self, name: str) -> bool:
        is_setups = name in self._bound_by_setup or self._origin.is_own_in_workers(name)
        return is_setups and not is_code(self._origin.namespace.get(name))

    def _see_global(self, name: str, value: object) -> _Seen:
        source = self._origin.import_source(name, value)
        if source is not None and not is_code(value) and not is_plain_data(value):
            # A library's registry or marker: a copy would be no use.
            return _Seen(value, self._see(OnLoad(loading.import_name, *source)).given)
        return self._see(value)

    def _see(self, value: object) -> _Seen:
        return _Seen(value, Input(value, self._origin))


def _survives(value: object, attribute: str, made: object) -> bool:
    """Whether it is simply the attribute's value, rather than a descriptor or an order to the metaclass."""
    if hasattr(type(value), "__get__") or hasattr(type(value), "__set_name__"):
        return False
    classes = [made, *(each for each in own_variables(made).values() if is_instance(each, type))]
    if isinstance(made, enum.EnumMeta) and attribute in made.__members__:
        return getattr(made.__members__[attribute], "value", None) is value
    return any(own_variables(cls).get(attribute, ABSENT) is value for cls in classes)


def _subclassing_hooks(base: type) -> list[object]:
    hooks = [
        own_variables(cls).get(name) for cls in base.__mro__ for name in ("__init_subclass__", "__class_getitem__")
    ]
    return [*(getattr(hook, "__func__", hook) for hook in hooks if hook is not None), type(base)]


def _reads_of(callee: object) -> dict[str, object]:
    """The globals that calling it, or one of its methods, may read."""
    owner = callee if isinstance(callee, type) else type(callee)
    classes = [cls for cls in owner.__mro__ if cls.__module__ == "__main__" or registry.is_portable(cls)]
    members = [getattr(member, "__func__", member) for cls in classes for member in own_variables(cls).values()]
    wrapped = own_variables(callee).get("__wrapped__")
    readers = [callee, wrapped, *(member for member in members if isinstance(member, FunctionType))]
    return {name: value for reader in readers for name, value in inspection.reads_of(reader).items()}


def _shortened(value: Any) -> object:
    """Keeping a long registry once for each of its entries would take quadratic time. Its present value follows."""
    if type(value) in (list, dict) and len(value) > _LONG_REGISTRY:
        if type(value) is list and registry.is_portable(value[-1]):
            return value[:8]
        if type(value) is dict and registry.is_portable(next(reversed(value.values()))):
            return dict(itertools.islice(value.items(), 8))
    return value
