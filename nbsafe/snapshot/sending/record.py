"""What the kernel remembers about a definition: what it was made from, and how it looked when new."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from nbsafe.definitions import parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.source.inputs import names_in_annotations
from nbsafe.definitions.source.statements import parse_statement
from nbsafe.definitions.statements import compile_statement
from nbsafe.graphs import reachable
from nbsafe.snapshot.pickling.contents import Contents, Walk, is_walked
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.records import PLAIN, Path, Recipe, Step
from nbsafe.snapshot.sending.inputs import Input

Slot = tuple[Path, Step]
_BOUND = (BuiltinMethodType, MethodType, MethodWrapperType)
_CONTAINERS = (list, dict, set, bytearray)


class Given:
    """What a statement saw as it ran."""

    def __init__(self) -> None:
        self.inputs: dict[str | int, Input] = {}  # by global name or site number
        self.identities: set[int] = set()  # of the objects that it was handed, and so did not make
        self.imported: set[int] = set()  # those among them that a worker imports for itself
        self.unsendable: set[int] = set()  # those among them that a worker can neither get nor make
        # For a statement that ran some time ago: the slots that have changed since, and whether each was there then.
        self.altered: dict[Slot, bool] = {}


class Record:
    def __init__(self, definition: Definition, given: Given) -> None:
        self._definition = definition
        self.inputs = given.inputs
        self.registrants: dict[str, Definition] = {}  # by their source
        self.clearings = 0  # calls to `cache_clear`, which workers follow
        self.watched: dict[Slot, Contents] = {}  # containers that the statement made, until they change
        self._remade: dict[Slot, object] = {}  # a worker gets these by running the statement
        self._sent: dict[Slot, int] = {}  # with the id of the value that the slot began with
        self._unsendable: dict[Slot, bool] = {}
        present = dict(self._slots())
        self._born_with = {slot for slot in present if given.altered.get(slot, True)}
        made = {id(part) for part in definition.parts.values()}
        for slot, value in self._slots():
            if (
                id(value) not in made
                and id(value) not in given.imported
                and self._is_data(slot, value, given.identities)
            ):
                self._sent[slot] = 0 if id(value) in given.unsendable else id(value)
                continue
            self._remade[slot] = value
            if type(value) in _CONTAINERS and self._is_the_users(slot, value):
                self.watched[slot] = Walk([value], self._reader()).contents()
        for slot in given.altered:
            if slot[0] in definition.parts and self._is_the_users(slot, present.get(slot, parts.ABSENT)):
                self._start_sending(slot)
                self._sent[slot] = 0

    def _reader(self) -> Reader:
        return Reader(self._definition.owner.session, PLAIN)

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of_statement(self._definition.recipe)

    def state(self, reader: Reader | None = None) -> Iterator[tuple[Slot, object, bool]]:
        """Each slot that a worker must take from the kernel, its value, and whether it is the one it began with."""
        present = dict(self._slots())
        for slot, value in present.items():
            if slot in self._sent or (self._has_changed(slot, value, reader) and self._is_the_users(slot, value)):
                first = self._start_sending(slot)
                yield slot, parts.value_to_send(self._definition.parts[slot[0]], slot[1], value), first == id(value)
        for slot in [*self._sent, *self._remade]:
            if slot not in present and self._is_the_users(slot, parts.ABSENT):
                yield slot, parts.ABSENT, False

    def _start_sending(self, slot: Slot) -> int:
        """From now on, so that a change can be taken back."""
        self._remade.pop(slot, None)
        self.watched.pop(slot, None)
        return self._sent.setdefault(slot, 0)

    def cannot_travel(self, slot: Slot, first_value: object) -> bool:
        if slot not in self._unsendable:
            reader = self._reader()
            self._unsendable[slot] = is_walked(first_value, reader) and bool(Walk([first_value], reader).errors)
        return self._unsendable[slot]

    def holds(self, value: object) -> bool:
        inputs = reachable(self.inputs.values(), lambda given: given.inner)
        held = [given.get() for given in inputs if not given.is_weak]
        return any(each is value for each in [*held, *(each for _, each in self._slots())])

    def _slots(self) -> Iterator[tuple[Slot, object]]:
        for path, part in self._definition.parts.items():
            for step, value in parts.slots_of(part):
                yield (path, step), value

    def _has_changed(self, slot: Slot, value: object, reader: Reader | None) -> bool:
        before = self._remade.get(slot, parts.ABSENT)
        if before is not value:
            return not (type(before) is type(value) is str and before == value)
        return slot in self.watched and not self.watched[slot].is_current(reader or self._reader())

    def _is_data(self, slot: Slot, value: object, given: Collection[int]) -> bool:
        """Running the statement again might give another value, or a copy where the kernel shares an object."""
        if not self._is_the_users(slot, value) or (
            parts.is_instance(value, FunctionType | type) and parts.is_importable(value)
        ):
            return False
        part, (how, name) = self._definition.parts[slot[0]], slot[1]
        if how == parts.CELL:
            return True
        if how == parts.VARIABLE and not parts.is_instance(part, FunctionType | type) and not _is_from_library(part):
            return True
        if how == parts.VARIABLE and (not name.startswith("_") or self._is_assigned_in_source(name)):
            is_filled = type(value) not in _CONTAINERS or bool(value)  # a library may hold on to an empty one
            if parts.is_notebook_function(part) or type(value) in parts.ATOMS:
                return True
            if isinstance(part, type) and (
                registry.is_portable(type(value)) or (is_filled and parts.is_plain_data(value))
            ):
                return True
        return type(value) not in parts.ATOMS and id(value) in given

    def _is_assigned_in_source(self, name: str) -> bool:
        return not name.endswith("__") and name in self._definition.source

    def _is_the_users(self, slot: Slot, value: object) -> bool:
        """As opposed to the bookkeeping of Python or of a library, which differs from process to process."""
        part, (how, name) = self._definition.parts[slot[0]], slot[1]
        if how == parts.CELL:
            is_bound = parts.is_instance(value, _BOUND) and not parts.is_code(
                value.__self__
            )  # as in `default_factory=rng.random`
            return parts.is_notebook_function(part) and (is_bound or not _is_generated(part))
        if how != parts.VARIABLE:
            return True
        if name.startswith("__") and name.endswith("__"):
            is_method = parts.is_instance(value, FunctionType | staticmethod | classmethod) or value is parts.ABSENT
            is_set_by_nbsafe = getattr(value, "__module__", "") == "nbsafe.entry_points"
            is_bookkeeping = name in ("__annotate_func__", "__firstlineno__", "__wrapped__")
            return name == "__doc__" or (is_method and not is_set_by_nbsafe and not is_bookkeeping)
        if isinstance(part, enum.Enum):
            return not name.startswith("_")
        if isinstance(part, enum.EnumMeta):
            return name not in part.__members__ and not name.startswith("_")
        if isinstance(part, FunctionType | type) or not _is_from_library(part):
            return True
        # A wrapper's strings may derive from the function's module, which is still `__main__` when the kernel wraps it.
        return not name.startswith("_") and (slot not in self._born_with or type(value) is str)


def usage_of_statement(recipe: Recipe) -> Usage:
    if recipe.kind == "setup":
        return Usage()
    usage = usage_of(compile_statement(recipe))
    annotations = names_in_annotations(parse_statement(recipe.source))
    return usage.with_names(annotations)


def _is_generated(function: FunctionType) -> bool:
    """A dataclass's `__init__` runs in the notebook's namespace, but its closure is the library's."""
    return function.__code__.co_filename == "<string>"


def _is_from_library(obj: Any) -> bool:
    return parts.is_importable(type(obj)) or type(obj).__module__ == "builtins"
