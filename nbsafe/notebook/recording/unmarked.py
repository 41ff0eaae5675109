"""Remembers what each definition of an unmarked cell saw as it ran, so that `%portable add` can publish it later.

A recording holds mementos of the values that a witness would have kept in a portable cell, and of the slots that the
object was made with. Most unmarked cells are never made portable, so recording must cost the user nothing:

- It keeps nothing alive. Objects are referred to weakly, and the recording goes when its own object does.
- It runs none of the user's code. Nothing is pickled; only built-in containers and `__dict__`s are read.
- It copies nothing large. Only small containers and arrays are copied.

So a recording cannot vouch for every value. Where a definition depends on one that it cannot vouch for, such as a
DataFrame, recalling it raises `NotRemembered`, and `adding.py` sends the finished object by value instead.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT, is_instance, own_variables
from nbsafe.definitions.source.inputs import ATTRIBUTE, DEFAULT
from nbsafe.definitions.source.statements import callee_of
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.candidates import CellCode, StatementReads
from nbsafe.snapshot.pickling.layouts import is_frozen
from nbsafe.snapshot.records import Path, Step
from nbsafe.snapshot.sending.origin import Origin

_MOST_ITEMS = 4096  # that one memento copies
_FEWEST_ITEMS = 16  # for which a string has room, however many others its container holds
_BYTES_PER_ITEM = 256  # so an array or a string may have a megabyte


class NotRemembered(Exception):
    """Something that a statement saw can no longer be had. The message goes on from "Its statement"."""


class Memento:
    """One value as it was at one time. A small container is a tree of mementos, and a small array is copied.

        a number, a string, a date         is held, since it cannot change
        a small array                      is copied
        a small list, tuple, set or dict   has a memento for each item, from which it can be built again
        an instance of the notebook's      has mementos of its attributes, which can only show that it has changed
        anything else                      is known only by its identity

    `is_whole` says that any change to the value would be seen, or that the value is code, whose identity is enough.

    `room` is how many items it may hold. A container shares that out among its own, which also ends a cycle.
    With no room, it only knows the object again.
    """

    def __init__(self, value: Any, room: int = _MOST_ITEMS) -> None:
        kind = type(value)
        self._address = (id(value), id(kind))  # for a list, say, which allows no weak reference
        self._get: Callable[[], Any] = weakref.ref(value) if kind.__weakrefoffset__ else lambda: None
        self._container: Any = None  # the type of a container that was copied
        self._code = _code_of_plain_function(value)
        self._items: list[Memento] | None = None
        self._copy: Any = ABSENT  # of an array; or the value itself, if it is small and cannot change
        self.is_whole = True  # any change to the value would be seen
        if kind in (str, bytes) and len(value) > max(room, _FEWEST_ITEMS) * _BYTES_PER_ITEM:
            self.is_whole = False
        elif kind in parts.ATOMS or (room and _may_be_held(value)):
            self._copy = value
        elif _is_array(value) and value.nbytes <= room * _BYTES_PER_ITEM and not value.dtype.hasobject:
            self._copy = value.copy()
        elif room and (items := _items_of(value, room)) is not None:
            self._container = kind if kind in parts.CONTAINERS else None
            self._items = [Memento(item, room // max(len(items), 2)) for item in items]
            self.is_whole = kind in parts.CONTAINERS and all(item.is_whole for item in self._items)
        else:
            self.is_whole = _is_constant(value)

    def original(self, places: dict[int, object]) -> Any:
        """The very object, if it is known to exist; or else ABSENT.

        A list or a dict allows no weak reference, so it is looked for by its id and type. `places` holds the live
        objects among which to look, by id.
        """
        if type(self._get) is weakref.ref:
            return ABSENT if (alive := self._get()) is None else alive
        if self._copy is not ABSENT:
            return self._copy
        found = places.get(self._address[0], ABSENT)
        return found if (id(found), id(type(found))) == self._address else ABSENT

    def matches(self, value: Any) -> bool:
        """Whether nothing shows that this value differs from the remembered one."""
        if self._container is None and self.original({id(value): value}) is not value:
            return False
        if self._items is not None:
            items = _items_of(value, len(self._items)) if self._container in (None, type(value)) else None
            return (
                items is not None and len(items) == len(self._items) and all(map(Memento.matches, self._items, items))
            )
        return not _is_array(self._copy) or (value.shape, value.tobytes()) == (self._copy.shape, self._copy.tobytes())

    def recall(self, places: dict[int, object]) -> Any:
        """The value as it was: the original if that is unchanged, or else a copy. ABSENT if there is neither."""
        original = self.original(places)
        if original is not ABSENT and self.matches(original):
            return original
        if self._code is not None:  # running a decorator's cell again frees it, and leaves one that does the same
            return next((each for each in places.values() if _code_of_plain_function(each) == self._code), ABSENT)
        if self._container is None or self._items is None:
            return self._copy
        items = [item.recall(places) for item in self._items]
        if any(item is ABSENT for item in items):
            return ABSENT
        return self._container(zip(items[::2], items[1::2], strict=True) if self._container is dict else items)


def _items_of(value: Any, most: int) -> list[object] | None:
    """What a built-in container holds, or the attributes of one of the notebook's own objects, if they are few.

    A dict gives its keys and values in turn. None for any other object, or if there are more than `most`.
    """
    kind = type(value)
    if kind is SimpleNamespace or (_is_notebook_class(kind) and not is_instance(value, type | enum.Enum)):
        value, kind = dict(dict.items(own_variables(value))), dict  # type: ignore[arg-type]
    if kind not in parts.CONTAINERS or len(value) * (2 if kind is dict else 1) > most:
        return None
    return list(itertools.chain.from_iterable(value.items()) if kind is dict else value)


def _code_of_plain_function(obj: Any) -> object:
    """The code of a function that holds nothing else; None for any other object."""
    is_plain = type(obj) is FunctionType and not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__)
    return obj.__code__ if is_plain else None


def _may_be_held(obj: object) -> bool:
    """Whether it never changes and holds no data, like a date; or is a constant that allows no weak reference."""
    return is_frozen(type(obj)) or (not type(obj).__weakrefoffset__ and _is_constant(obj))


def _is_constant(obj: object) -> bool:
    """Whether it is known by its identity: code, a marker, a type hint, or a library's callable like `numba.int64`."""
    kind = type(obj)
    if kind is object or is_instance(obj, FunctionType | type | ModuleType | enum.Enum):
        return True
    is_librarys_callable = callable(obj) and not _is_notebook_class(kind) and kind.__module__ != "builtins"
    return (
        is_librarys_callable
        or kind.__module__ == "typing"
        or kind.__name__ in ("UnionType", "builtin_function_or_method")
    )


def _is_notebook_class(kind: type) -> bool:
    return str(kind.__module__).startswith(("__main__", "nbsafe.cells."))


def _is_array(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)


class Recordings:
    """The recordings of one notebook, in the order in which their statements ran."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._recordings: dict[object, Recording] = {}
        self._next_purge = 256

    def __iter__(self) -> Iterator[Recording]:
        return iter(list(self._recordings.values()))

    def observe(self, code: CellCode, index: int, flags: int) -> Recording | None:
        """Starts to record a statement that is about to run. None if it is a call that defines nothing."""
        if (name := callee_of(code.candidates[index].statement)) is not None:
            names = makers.Names(self.origin)
            callee = names.resolve(name, inspect.getattr_static)
            if callable(callee) and not makers.is_maker_or_registrar(names.original_name(name), callee):
                return None
        return Recording(self, code, index, flags)

    def add(self, recording: Recording) -> None:
        """Keeps a recording whose statement has run to its end."""
        # A statement that leaves no object would never go, so each run of it replaces the last.
        key = recording.candidate.source if recording.made() is None else recording
        self._recordings.pop(key, None)
        self._recordings[key] = recording
        if len(self._recordings) > self._next_purge:
            self.purge()

    def purge(self) -> None:
        """Drops the recordings of objects that are gone."""
        self._recordings = {key: each for key, each in list(self._recordings.items()) if each.made() is not ABSENT}
        self._next_purge = 256 + 2 * len(self._recordings)


class Recording:
    """What one run of one statement saw and made, in an unmarked cell. It is the statement's observer while that runs.

    `names` and `sites` are what it saw, from which its inputs can be made later. `parts` and `slots` are its object as
    that was when new, against which a later change such as `Model.rate = 2` shows.
    """

    def __init__(self, recordings: Recordings, code: CellCode, index: int, flags: int) -> None:
        self.code, self.index, self.flags = code, index, flags
        self.candidate = code.candidates[index]
        self.is_published = False
        self.names: dict[str, Memento] = {}  # the globals that it read, directly or through its decorators
        self.sites: dict[int, Memento] = {}
        self.data_sites: set[int] = set()  # those that a worker must not evaluate again
        self.parts: dict[Path, Memento] = {}
        self.slots: dict[Path, dict[Step, Memento]] = {}
        self._recordings, self._origin = recordings, recordings.origin
        self._made = Memento(None)
        self._given: set[int] = set()  # the ids of what it read, and so did not make
        self._see_names(self.candidate.essentials)
        self.essential_names = set(self.names)  # those on which more than a default or an attribute may depend

    def see_site(self, number: int, value: object) -> None:
        self.sites[number] = Memento(value)
        if parts.is_plain_data(value):
            self.data_sites.add(number)

    def finish(self, made: object) -> None:
        """Remembers the object's parts and slots while they are new, and the names that its sites read."""
        self._see_names(self.candidate.reading(frozenset()))
        self._remember(makers.globals_read_by(makers.compiled_functions(made), makers.Names(self._origin).get))
        if not self.candidate.may_have_defined(made):
            if made is not None and self.candidate.name:
                return  # a decorator returned data
            made = None
        self._made = Memento(made, room=0)
        for path, part in parts.find_parts(made, self._given).items():
            self.parts[path] = Memento(part, room=0)
            self.slots[path] = {step: _memento_of_slot(step, value) for step, value in parts.slots_of(part)}
        self._recordings.add(self)

    def made(self) -> Any:
        """Its object; None if the statement only registered something, and ABSENT if the object is gone."""
        named = self._origin.namespace.get(self.candidate.name)
        return self._made.original({id(named): named})

    def live_parts(self) -> list[object]:
        """The object, and those of its methods, nested classes and wrapped functions that still exist."""
        found = [self.made(), *(memento.original({}) for memento in self.parts.values())]
        return list({id(part): part for part in found if part is not ABSENT and part is not None}.values())

    def _see_names(self, reads: StatementReads) -> None:
        """Remembers the globals that the statement names, and those that the functions it calls may read."""
        namespace = self._origin.namespace
        values = {name: namespace[name] for name in reads.names if name in namespace}
        self._remember(values)
        self._remember(
            makers.globals_read_by(makers.callees_among(values, reads.called), makers.Names(self._origin).get)
        )

    def _remember(self, values: dict[str, object]) -> None:
        """Keeps the first sight of each name, since a decorator may change it while the statement runs."""
        for name, value in values.items():
            if name not in self.names and not parts.is_lazy_import(value):  # the statement is about to load that
                memento = self.names[name] = Memento(value)
                # A worker imports a library's registry or marker for itself, so what that holds does not matter.
                memento.is_whole |= self._origin.is_imported(name, value) and not parts.is_plain_data(value)
                self._given.add(id(value))


def _memento_of_slot(step: Step, value: Any) -> Memento:
    """Remembers a slot's first value.

    Only a container of the user's is copied. Any other value counts as changed only if it is replaced.
    """
    _, name = step
    is_copied = type(value) in parts.CONTAINERS and not str(name).startswith("__")
    return Memento(_inside(value), room=_MOST_ITEMS if is_copied else 0)


def _inside(value: Any) -> object:
    """The function in a property or the like, which unlike its wrapper can be referred to weakly."""
    if is_instance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if is_instance(value, property) else value


class Recollection:
    """What a recorded statement saw, and what has been done to its object since. Making one changes nothing.

    It turns a recording's mementos back into values, for `Publisher.publish_recalled`. Raises `NotRemembered` if a
    worker would need one that is gone, or that may have changed unseen.
    """

    def __init__(self, recording: Recording, namespace: dict[str, object]) -> None:
        self.recording, self.made = recording, recording.made()
        self.names: dict[str, object] = {}
        self.sites: dict[int, object] = {}
        self.copied_names: set[str] = set()  # whose values have changed or gone, and were rebuilt
        self.altered: dict[tuple[Path, Step], bool] = {}  # the slots that differ, and whether each was there at first
        self.attached: set[int] = set()  # the ids of what the object holds, and running its statement would not make
        self._places = {id(value): value for value in list(namespace.values())}
        self._compare_slots()
        self._recall_sites()
        self._recall_names(namespace)

    def _compare_slots(self) -> None:
        """Finds the slots that have been set, added or deleted since the object was made.

        It goes through the parts that the object began with, as far as they are still in their places.
        """
        first_parts, first_slots = self.recording.parts, self.recording.slots
        for path, part in parts.find_parts(self.made, ()).items():
            if path not in first_parts:
                continue
            if path and not first_parts[path].matches(part):
                if path[-1] in first_slots[path[:-1]]:  # such as a property that has been given a setter
                    self.altered[path[:-1], path[-1]] = True
                    self.attached.add(id(part))
                continue
            then, now = first_slots[path], dict(parts.slots_of(part))
            self._places.update({id(value): value for value in now.values()})
            for step in {**then, **now}:
                if step not in then or step not in now or not then[step].matches(_inside(now[step])):
                    self.altered[path, step] = step in then
                    self.attached.add(id(now.get(step)))
        self.attached.discard(id(self.made))

    def _recall_sites(self) -> None:
        """Finds the value that each site had.

        A site that gets no value is evaluated again in workers, as one that cannot be pickled is. That will not do for
        plain data, which may have been drawn at random, so its loss raises `NotRemembered`.
        """
        for number, memento in self.recording.sites.items():
            original, value = memento.original(self._places), memento.recall(self._places)
            if value is not original:
                self.attached.add(id(original))
            if value is ABSENT and self.recording.candidate.sites[number].role in (DEFAULT, ATTRIBUTE):
                value = original  # it has changed, but workers get the slot's present value in any case
            if value is not ABSENT:
                self.sites[number] = value
            elif number in self.recording.data_sites:
                raise NotRemembered("computed a value that was too large to keep")

    def _recall_names(self, namespace: dict[str, object]) -> None:
        """Finds the value that each global had when the statement read it.

        A lost name matters only if a worker would read it. A plain `def` reads no others than its annotations. Where
        it does not matter, a name that the statement spells out is given its present value.
        """
        candidate = self.recording.candidate
        in_slots = [number for number in self.sites if candidate.sites[number].role in (DEFAULT, ATTRIBUTE)]
        is_plain_def = candidate.kind == "function" and not candidate.statement.decorator_list  # type: ignore[attr-defined]
        needed = [] if is_plain_def else candidate.reading(frozenset([*in_slots, *self.recording.data_sites])).names
        named = candidate.reading(frozenset()).names
        for name, memento in self.recording.names.items():
            original, value = memento.original(self._places), memento.recall(self._places)
            is_essential = name in self.recording.essential_names
            if name in needed and (value is ABSENT or (is_essential and not memento.is_whole)):
                raise NotRemembered(f"read `{name}`, which could not be kept and may have changed since")
            if value is ABSENT and original is not ABSENT and is_essential and name not in named:
                raise NotRemembered(f"called a function that read `{name}`, which has changed since")
            if value is not ABSENT:
                self.names[name] = value
                self.copied_names.update([] if value is original else [name])
            elif name in named and name in namespace:
                self.names[name] = namespace[name]
