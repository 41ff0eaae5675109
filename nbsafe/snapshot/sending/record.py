"""What the kernel remembers about a definition: its inputs, and what its slots held when it was new.

A worker makes a definition by running its statement. That gives most slots their right values: the methods, and a
library's bookkeeping. The record tells each snapshot which slots must be sent as well. They are those that hold data,
as `Model.weights = load()` does, and those that the notebook has changed since.
"""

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
from nbsafe.snapshot.pickling.contents import Contents, Walk
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.records import PLAIN, Path, Recipe, Step
from nbsafe.snapshot.sending.imported import cannot_travel
from nbsafe.snapshot.sending.inputs import Input

Slot = tuple[Path, Step]
_BOUND = (BuiltinMethodType, MethodType, MethodWrapperType)
_CONTAINERS = (list, dict, set, bytearray)
_SET_BY_PYTHON = ("__annotate_func__", "__firstlineno__", "__wrapped__")


class Given:
    """What a statement saw as it ran, from which its `Record` is made. `notebook/recording/` fills it in."""

    def __init__(self) -> None:
        self.inputs: dict[str | int, Input] = {}  # by global name or site number
        self.identities: set[int] = set()  # of the objects that it was handed, and so did not make
        self.imported: set[int] = set()  # those among them that a worker imports for itself
        self.unsendable: set[int] = set()  # those among them that a worker can neither get nor make
        # For a statement that ran some time ago: the slots that have changed since, and whether each was there then.
        self.altered: dict[Slot, bool] = {}


class Record:
    """Sorts a definition's slots into those that a worker makes for itself and those that are sent.

    A *slot* is a place in the definition that can be assigned to, such as an attribute, a default or a closure's cell.

        class Model:
            seed = random.random()    # sent: running the statement again would give another number
            def fit(self): ...        # remade: the statement gives a worker the same method

        Model.fit = faster_fit        # sent from now on

    A slot can go from remade to sent, but never back.
    """

    def __init__(self, definition: Definition, given: Given) -> None:
        self._definition = definition
        self.inputs = given.inputs
        self.registrants: dict[str, Definition] = {}  # the statements that registered something on it or for it
        self.clearings = 0  # calls of `cache_clear`, which workers follow
        self.watched: dict[Slot, Contents] = {}  # the containers that the statement made, until they change
        self._remade: dict[Slot, object] = {}  # the values that a worker gets by running the statement
        self._sent: dict[Slot, int | None] = {}  # the others; each with the id of its first value, if that counts
        self._unsendable: dict[Slot, bool] = {}
        slots = self._slots()
        self._first_slots = {slot for slot in slots if given.altered.get(slot, True)}
        not_data = {id(part) for part in definition.parts.values()} | given.imported
        for slot, value in slots.items():
            if id(value) not in not_data and self._is_data(slot, value, given.identities):
                self._sent[slot] = None if id(value) in given.unsendable else id(value)
                continue
            self._remade[slot] = value
            if type(value) in _CONTAINERS and self._is_the_users(slot, value):
                self.watched[slot] = Walk([value], self._reader()).contents()
        # The statement ran some time before this record was made. What has changed since then is sent from the start.
        for slot in given.altered:
            path, _ = slot
            if path in definition.parts and self._is_the_users(slot, slots.get(slot, parts.ABSENT)):
                self._start_sending(slot)
                self._sent[slot] = None

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of_statement(self._definition.recipe)

    def state(self, reader: Reader | None = None) -> Iterator[tuple[Slot, object, bool]]:
        """Each slot that a worker must take from the kernel, its value, and whether that is the one it began with.

        The value is ABSENT for a slot that has been deleted.
        """
        slots = self._slots()
        for slot, value in slots.items():
            if slot in self._sent or (self._has_changed(slot, value, reader) and self._is_the_users(slot, value)):
                self._start_sending(slot)
                path, step = slot
                is_first = self._sent[slot] == id(value)
                yield slot, parts.value_to_send(self._definition.parts[path], step, value), is_first
        for slot in [*self._sent, *self._remade]:
            if slot not in slots and self._is_the_users(slot, parts.ABSENT):
                yield slot, parts.ABSENT, False

    def cannot_travel(self, slot: Slot, first_value: object) -> bool:
        """Whether a slot began with something like a lock. A worker then keeps the one that it made itself."""
        if slot not in self._unsendable:
            self._unsendable[slot] = cannot_travel(first_value, self._definition.owner.session)
        return self._unsendable[slot]

    def holds(self, value: object) -> bool:
        """Whether the value is still one of its inputs, or in one of its slots."""
        inputs = reachable(self.inputs.values(), lambda given: given.inner)
        held = [given.get() for given in inputs if not given.is_weak]
        return any(each is value for each in [*held, *self._slots().values()])

    def _reader(self) -> Reader:
        return Reader(self._definition.owner.session, PLAIN)

    def _slots(self) -> dict[Slot, object]:
        all_parts = self._definition.parts.items()
        return {(path, step): value for path, part in all_parts for step, value in parts.slots_of(part)}

    def _start_sending(self, slot: Slot) -> None:
        """The slot is sent from now on, even if it goes back to its first value: a warm worker must go back too."""
        self._remade.pop(slot, None)
        self.watched.pop(slot, None)
        self._sent.setdefault(slot, None)

    def _has_changed(self, slot: Slot, value: object, reader: Reader | None) -> bool:
        """Whether a slot is new, has another value than the statement gave it, or has a container that has changed."""
        before = self._remade.get(slot, parts.ABSENT)
        if before is not value:
            return not (type(before) is type(value) is str and before == value)
        return slot in self.watched and not self.watched[slot].is_current(reader or self._reader())

    def _is_data(self, slot: Slot, value: object, given: Collection[int]) -> bool:
        """Whether running the statement again might give another value, or a copy where the kernel shares an object."""
        is_imported = parts.is_instance(value, FunctionType | type) and parts.is_importable(value)
        if is_imported or not self._is_the_users(slot, value):
            return False
        path, (how, name) = slot
        part = self._definition.parts[path]
        if how == parts.CELL:
            return True
        if how == parts.VARIABLE and not parts.is_instance(part, FunctionType | type) and not _is_from_library(part):
            return True  # a decorator of the notebook's made this instance
        # An attribute that the user may have written. It is data if it is on one of the notebook's functions, if it is
        # a number or string, or if it is on a class and holds plain data or an instance of a portable class.
        is_written = how == parts.VARIABLE and not name.endswith("__") and name in self._definition.source
        if is_written or (how == parts.VARIABLE and not name.startswith("_")):
            if parts.is_notebook_function(part) or type(value) in parts.ATOMS:
                return True
            is_empty = type(value) in _CONTAINERS and not value  # a library may hold on to it, and fill it later
            is_computed = registry.is_portable(type(value)) or (not is_empty and parts.is_plain_data(value))
            if isinstance(part, type) and is_computed:
                return True
        # Anything else is data only if the statement was handed it, as with `def f(table=TABLE)`.
        return type(value) not in parts.ATOMS and id(value) in given

    def _is_the_users(self, slot: Slot, value: object) -> bool:
        """False for the bookkeeping of Python or of a library, which differs from process to process."""
        path, (how, name) = slot
        part = self._definition.parts[path]
        if how == parts.CELL:
            # A dataclass's `__init__` has the user's generator in its closure, after `default_factory=rng.random`.
            is_bound_to_data = parts.is_instance(value, _BOUND) and not parts.is_code(value.__self__)
            return parts.is_notebook_function(part) and (is_bound_to_data or not parts.is_generated(part))
        if how != parts.VARIABLE:
            return True
        if name.startswith("__") and name.endswith("__"):
            is_method = parts.is_instance(value, FunctionType | staticmethod | classmethod) or value is parts.ABSENT
            is_set_by_nbsafe = type(value) is FunctionType and value.__module__ == "nbsafe.entry_points"
            return name == "__doc__" or (is_method and not is_set_by_nbsafe and name not in _SET_BY_PYTHON)
        if isinstance(part, enum.Enum):
            return not name.startswith("_")
        if isinstance(part, enum.EnumMeta):
            return name not in part.__members__ and not name.startswith("_")
        if isinstance(part, FunctionType | type) or not _is_from_library(part):
            return True
        # In a library's wrapper, what was added later is the user's. Its strings are sent too: they may derive from the
        # function's module, which is still `__main__` when the kernel wraps it, and `joblib.Memory` keys on them.
        return not name.startswith("_") and (slot not in self._first_slots or type(value) is str)


def usage_of_statement(recipe: Recipe) -> Usage:
    """What a definition's functions read when they are called, and what its annotations name."""
    if recipe.kind == "setup":
        return Usage()
    return usage_of(compile_statement(recipe)).with_names(names_in_annotations(parse_statement(recipe.source)))


def _is_from_library(obj: Any) -> bool:
    """Whether the object's class is built in or importable, as opposed to one of the notebook's."""
    return parts.is_importable(type(obj)) or type(obj).__module__ == "builtins"
