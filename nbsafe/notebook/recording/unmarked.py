"""Remembers what each definition of an unmarked cell saw as it ran, so that `%portable add` can publish it later.

A recording holds mementos of the values that a witness would have kept in a portable cell, and of the slots that the
object was made with. Most unmarked cells are never made portable, so recording must cost the user nothing:

- It keeps no data alive. Objects are referred to weakly, and the recording goes when its own object does.
- It runs none of the user's code. Nothing is pickled; only built-in containers and `__dict__`s are read.
- It copies nothing large. Only small containers and arrays are copied.

So a recording cannot vouch for every value. Where a definition depends on one that it cannot vouch for, such as a
DataFrame, recalling it raises `NotRemembered`, and `adding.py` sends the finished object by value instead.
"""

from __future__ import annotations

import enum
import itertools
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace, UnionType
from typing import Any

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT, is_instance, own_variables
from nbsafe.notebook.recording.candidates import Candidate, Reads
from nbsafe.snapshot.pickling.layouts import is_frozen
from nbsafe.snapshot.records import Path, Step

_MOST_ITEMS = 4096  # that one memento copies
_FEWEST_ITEMS = 16  # for which a string has room, however many others its container holds
_BYTES_PER_ITEM = 256  # so an array or a string may have a megabyte


class NotRemembered(Exception):
    """Something that a statement saw can no longer be had. The message goes on from "Its statement"."""


class Memento:
    """One value as it was at one time.

        a number, a short string, a date   is held, since it cannot change
        a small array                      is copied
        a small list, tuple, set or dict   has a memento for each item, from which it can be built again
        an instance of the notebook's      has mementos of its attributes, which can only show that it has changed
        anything else                      is known only by its identity

    `is_whole` says that any change to the value would be seen, or that the value is code, whose identity is enough.

    `room` is how many items it may hold. A container shares that out among its own, which also ends a cycle. With no
    room, it only knows the object again.
    """

    def __init__(self, value: Any, room: int = _MOST_ITEMS) -> None:
        kind = type(value)
        self._address = id(value), id(kind)
        self._reference = weakref.ref(value) if kind.__weakrefoffset__ else None
        self._copy: Any = ABSENT  # of an array; or the value itself
        self._container = kind if kind in parts.CONTAINERS else None
        self._items: list[Memento] | None = None
        if kind in (str, bytes):
            self._copy = value if len(value) <= max(room, _FEWEST_ITEMS) * _BYTES_PER_ITEM else ABSENT
        elif kind in parts.ATOMS or (room and _may_be_held(value)):
            self._copy = value
        elif _is_array(value) and value.nbytes <= room * _BYTES_PER_ITEM and not value.dtype.hasobject:
            self._copy = value.copy()
        elif room and (items := _items_of(value, room)) is not None:
            self._items = [Memento(item, room // max(len(items), 2)) for item in items]
        if self._items is None:
            self.is_whole: bool = self._copy is not ABSENT or _is_constant(value)
        else:
            self.is_whole = self._container is not None and all(item.is_whole for item in self._items)

    def original(self, places: dict[int, object]) -> Any:
        """The very object, if it is known to exist; or else ABSENT.

        A list or a dict allows no weak reference, so it is looked for by its id and type. `places` holds the live
        objects among which to look, by id.
        """
        if self._reference is None and self._copy is not ABSENT:
            return self._copy
        found = self._reference() if self._reference else places.get(self._address[0])
        return found if (id(found), id(type(found))) == self._address else ABSENT

    def matches(self, value: Any) -> bool:
        """Whether nothing shows that this value differs from the remembered one. An equal container will do."""
        is_same = self.original({id(value): value}) is value
        if self._items is None:
            copy = self._copy
            return is_same and (not _is_array(copy) or (value.shape, value.tobytes()) == (copy.shape, copy.tobytes()))
        items = _items_of(value, len(self._items)) if is_same or type(value) is self._container else None
        return items is not None and len(items) == len(self._items) and all(map(Memento.matches, self._items, items))

    def recall(self, places: dict[int, object]) -> Any:
        """The value as it was: the original if that is unchanged, or else a copy. ABSENT if there is neither."""
        if (original := self.original(places)) is not ABSENT and self.matches(original):
            return original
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


def _may_be_held(obj: Any) -> bool:
    """Whether it holds no data: a date, say, or a constant that allows no weak reference.

    A function with nothing but its code is held too, or running a decorator's cell again would free it.
    """
    if type(obj) is FunctionType:
        return not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__ or obj.__dict__)
    return is_frozen(type(obj)) or (not type(obj).__weakrefoffset__ and _is_constant(obj))


def _is_constant(obj: object) -> bool:
    """Whether it is known by its identity: code, a marker, a type hint, or a library's callable like `numba.int64`."""
    kind = type(obj)
    is_code = is_instance(obj, FunctionType | BuiltinFunctionType | type | ModuleType | enum.Enum | UnionType)
    is_librarys_callable = callable(obj) and not _is_notebook_class(kind) and kind.__module__ != "builtins"
    return is_code or is_librarys_callable or kind is object or kind.__module__ == "typing"


def _is_notebook_class(kind: type) -> bool:
    return str(kind.__module__).startswith(("__main__", "nbsafe.cells."))


def _is_array(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)


class Recording:
    """What one run of one statement saw and made, in an unmarked cell. It is the statement's observer while that runs.

    `names` and `sites` are what it saw, from which its inputs can be made later. `slots` are its object as that was
    when new, against which a later change such as `Model.rate = 2` shows. Once the statement has run to its end, the
    recording enters itself in `recordings`.
    """

    def __init__(self, candidate: Candidate, recordings: dict[object, Recording]) -> None:
        self.candidate, self.is_published = candidate, False
        self.names: dict[str, Memento] = {}  # the globals that it read, directly or through its decorators
        self.sites: dict[int, Memento] = {}
        self.data_sites: set[int] = set()  # those that a worker must not evaluate again
        self.slots: dict[tuple[Path, Step], Memento] = {}
        self._recordings, self._origin = recordings, candidate.code.origin
        self._given: set[int] = set()  # the ids of what it read, and so did not make
        self._see_globals(candidate.reads(candidate.slot_sites))
        self.essential_names = set(self.names)  # those on which more than a default or an attribute may depend

    def _see_globals(self, reads: Reads, made: object = None) -> None:
        """Keeps the first sight of each global that the statement reads, since a decorator may change what it reads."""
        namespace = self._origin.namespace
        for name in [*reads.names, *reads.indirect(lambda name: namespace.get(name, ABSENT), made)]:
            value = namespace.get(name, ABSENT)
            if name not in self.names and value is not ABSENT and not parts.is_lazy_import(value):
                memento = self.names[name] = Memento(value)
                # A worker imports a library's registry or marker for itself, so what that holds does not matter.
                memento.is_whole |= self._origin.is_imported(name, value) and not parts.is_plain_data(value)
                self._given.add(id(value))

    def see_site(self, number: int, value: object) -> None:
        self.sites[number] = Memento(value)
        if parts.is_plain_data(value):
            self.data_sites.add(number)

    def finish(self, made: object) -> None:
        """Remembers the object's parts and slots while they are new, and the names that its sites read."""
        self._see_globals(self.candidate.reads(), made)
        if not self.candidate.may_have_defined(made) or type(made) in parts.ATOMS:
            if made is not None and self.candidate.name:
                return  # it is data
            made = None
        made_parts = parts.find_parts(made, self._given)
        self._made, *self._parts = [Memento(each, room=0) for each in (made, *made_parts.values())]
        self.slots = {slot: Memento(*_watched(slot, value)) for slot, value in _slots_in(made_parts).items()}
        # A statement that leaves no object would never go, so each run of it replaces the last.
        key = self.candidate.source if made is None else self
        self._recordings.pop(key, None)
        self._recordings[key] = self

    def made(self) -> Any:
        """Its object; None if the statement only registered something, and ABSENT if the object is gone."""
        named = self._origin.namespace.get(self.candidate.name)
        return self._made.original({id(named): named})

    def live_parts(self) -> list[object]:
        """The object, and those of its methods, nested classes and wrapped functions that still exist."""
        found = [self.made(), *(memento.original({}) for memento in self._parts)]
        return [part for part in found if part is not ABSENT and part is not None]


def _slots_in(made_parts: dict[Path, Any]) -> dict[tuple[Path, Step], object]:
    return {(path, step): value for path, part in made_parts.items() for step, value in parts.slots_of(part)}


def _watched(slot: tuple[Path, Step], value: Any) -> tuple[object, int]:
    """What to remember of a slot's value, and with how much room.

    Only a container of the user's is copied; any other value counts as changed only if it is replaced. A property or
    the like is known by its functions, which unlike their wrapper can be referred to weakly.
    """
    _, (_, name) = slot
    if is_instance(value, staticmethod | classmethod):
        return value.__func__, 0
    if is_instance(value, property):
        return (value.fget, value.fset, value.fdel), 3
    return value, _MOST_ITEMS if type(value) in parts.CONTAINERS and not str(name).startswith("__") else 0


class Recollection:
    """What a recorded statement saw, and what has been done to its object since. Making one changes nothing.

    It turns a recording's mementos back into values. Raises `NotRemembered` if a worker would need one that is gone, or
    that may have changed unseen.
    """

    def __init__(self, recording: Recording, namespace: dict[str, object]) -> None:
        self._recording, self._made = recording, recording.made()
        then, now = recording.slots, _slots_in(parts.find_parts(self._made, ()))
        self._places = {id(value): value for value in [*namespace.values(), *now.values()]}
        same = {slot for slot in then.keys() & now.keys() if then[slot].matches(_watched(slot, now[slot])[0])}
        # The slots that have been set, added or deleted since, and whether each was there at first.
        self._altered = {slot: slot in then for slot in {**then, **now} if slot not in same}
        # The ids of what its own parts hold, and running its statement would not make.
        first_paths = {(), *(path for path, _ in then)}
        self._attached = {id(now.get((path, step))) for path, step in self._altered if path in first_paths}
        self.sites: dict[int, object] = {}
        self.names: dict[str, object] = {}
        self._copied_names: set[str] = set()  # whose values have changed or gone, and were rebuilt
        self._recall_sites()
        self._recall_names(namespace)

    def _recall_sites(self) -> None:
        """Finds the value that each site had.

        A site that gets no value is evaluated again in workers, as one that cannot be pickled is. That will not do for
        plain data, which may have been drawn at random, so its loss raises `NotRemembered`.
        """
        for number, memento in self._recording.sites.items():
            original, value = memento.original(self._places), memento.recall(self._places)
            if value is not original:
                self._attached.add(id(original))
            if value is ABSENT and number in self._recording.candidate.slot_sites:
                value = original  # it has changed, but workers get the slot's present value in any case
            if value is not ABSENT:
                self.sites[number] = value
            elif number in self._recording.data_sites:
                raise NotRemembered("computed a value that was too large to keep")

    def _recall_names(self, namespace: dict[str, object]) -> None:
        """Finds the value that each global had when the statement read it.

        A lost name matters only if a worker would read it. A plain `def` reads no others than its annotations. Where
        it does not matter, a name that the statement spells out is given its present value.
        """
        recording, candidate = self._recording, self._recording.candidate
        is_plain_def = candidate.kind == "function" and not candidate.statement.decorator_list  # type: ignore[attr-defined]
        kept = candidate.slot_sites.intersection(self.sites) | recording.data_sites
        needed, named = [] if is_plain_def else candidate.reads(kept).names, candidate.reads().names
        for name, memento in recording.names.items():
            original, value = memento.original(self._places), memento.recall(self._places)
            is_essential = name in recording.essential_names
            if name in needed and (value is ABSENT or (is_essential and not memento.is_whole)):
                raise NotRemembered(f"read `{name}`, which could not be kept and may have changed since")
            if value is ABSENT and original is not ABSENT and is_essential and name not in named:
                raise NotRemembered(f"called a function that read `{name}`, which has changed since")
            if value is not ABSENT:
                self.names[name] = value
                self._copied_names.update([] if value is original else [name])
            elif name in named and name in namespace:
                self.names[name] = namespace[name]

    def publish(self) -> None:
        """Publishes the statement, by showing a witness the values that it saw then."""
        from nbsafe.notebook.recording.publishing import Witness  # it needs the picklers

        witness = Witness(self._recording.candidate, self.names)
        witness.given.identities |= self._attached - {id(self._made)}
        witness.given.altered = self._altered
        for number, value in self.sites.items():
            witness.see_site(number, value)
        witness.publish(self._made)
        for name in self._copied_names.intersection(witness.given.inputs):
            witness.given.inputs[name].let_go()
        self._recording.is_published = True
