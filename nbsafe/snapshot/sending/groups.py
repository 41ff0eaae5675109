"""Divides the objects in the notebook's values into groups, each pickled once for as long as it is unchanged.

An object belongs to one group. When a second value reaches part of a group, that part is split off for both to link to.
So one object stays one object in a worker, and a change costs only the groups that can reach it.
"""

from __future__ import annotations

import itertools
import os
import time
from array import array
from collections.abc import Iterable
from types import BuiltinMethodType
from typing import Any

import xxhash

from nbsafe.definitions.parts import is_plain_data
from nbsafe.definitions.registry import locate
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading, sentinels
from nbsafe.snapshot.pickling.contents import Contents, Walk
from nbsafe.snapshot.pickling.states import Reader, in_repeatable_order
from nbsafe.snapshot.pickling.values import Dump, Link, not_sent
from nbsafe.snapshot.records import GROUP, LOCAL, PLAIN, Pickled

_RESIZABLE = (dict, set, list)


class ChangeCheck:
    """One look at the notebook. Each group is checked at most once in it."""

    def __init__(self, session: str, delivery: str) -> None:
        self.reader = Reader(session, delivery)
        self._readers = {delivery: self.reader}
        self.verdicts: dict[Group, bool] = {}
        self.whole: set[Group] = set()  # current, and so is all that they link to
        self.seconds: dict[str, float] = {}  # by the description of a value

    def reader_for(self, delivery: str) -> Reader:
        if delivery not in self._readers:
            self._readers[delivery] = Reader(self.reader.session, delivery)
        return self._readers[delivery]

    def is_current(self, group: Group) -> bool:
        if group not in self.verdicts:
            started = time.perf_counter()
            self.verdicts[group] = not group.is_spoiled and group.contents.is_current(self.reader)
            self.spend(group.what, started)
        return self.verdicts[group]

    def spend(self, what: str, started: float) -> None:
        self.seconds[what] = self.seconds.get(what, 0.0) + time.perf_counter() - started


class Group:
    """Objects that are pickled together. A label names one of them for as long as it is unchanged."""

    def __init__(self, key: str, what: str, walk: Walk, labels: dict[int, int] | None = None) -> None:
        self.key, self.what = key, what
        self.holders: dict[Group, None] = {}
        self.lower: dict[Group, None] = {}  # that it links to
        self.splits = itertools.count(1)
        self.whole_from = set(itertools.islice(walk.members, 1)) if labels is None else set()  # ids that reach it all
        self.is_spoiled = False  # something changed while it was being pickled
        self.is_settled = True  # false from a split until it has been walked again
        self._labels = labels
        self.take(walk)

    def take(self, walk: Walk) -> None:
        self.members = walk.members
        self.linked = walk.fenced
        self.definitions, self.usages, self.errors = list(walk.definitions), walk.usages, walk.errors
        self.contents: Contents = walk.contents()
        self.dump: Dump | None = None
        self._at_fork: tuple[bytes, bytes] | None = None

    @property
    def labels(self) -> dict[int, int]:
        if self._labels is None:
            self._labels = dict(zip(self.members, itertools.count()))
        return self._labels

    def label_of(self, obj: object) -> int:
        return 0 if self._labels is None and id(obj) == next(iter(self.members)) else self.labels[id(obj)]

    def in_order(self) -> tuple[bytes | None, list[Any]]:
        """Its objects by ascending label, and those labels unless they are 0, 1, 2 and so on."""
        if self._labels is None:
            return None, list(self.members.values())
        order = sorted(self.members, key=self._labels.__getitem__)
        return array("I", map(self._labels.__getitem__, order)).tobytes(), list(map(self.members.__getitem__, order))

    def at_fork(self, reader: Reader) -> tuple[bytes, bytes]:
        """By which a forked worker can tell whether it has inherited these very objects, unchanged."""
        if self._at_fork is None:
            labels, objects = self.in_order()
            places = array("Q", map(id, objects)).tobytes() + (labels or array("I", range(len(objects))).tobytes())
            self._at_fork = places, signature_in_memory(objects, reader)
        return self._at_fork

    def release(self) -> None:
        self.is_spoiled = True
        self.members, self.linked, self.errors, self.definitions, self.dump = {}, {}, [], [], None
        self.holders, self.lower, self._labels = {}, {}, {}
        del self.contents


def signature_in_memory(objects: list[Any], reader: Reader) -> bytes:
    def describe(obj: object) -> object:
        found = locate(obj)  # a class may have taken the address of an older one
        return id(obj), found and found[0].recipe.serial

    texts = [each for each in objects if type(each) in (str, bytes)]
    return Contents([*objects, texts], reader).signature(describe)


class Groups:
    """All the groups for one kind of delivery."""

    def __init__(self, delivery: str) -> None:
        self.delivery = delivery
        self.owners: dict[int, Group] = {}
        self.all: dict[Group, None] = {}
        self.revision = 0  # counts splits and discards
        self._prefix = os.urandom(4).hex()
        self._count = itertools.count(1)

    def place(self, obj: object, key: str, what: str, moment: ChangeCheck, fences: Fences) -> None:
        """Afterwards the object is in a group that is current, and that holds only what it reaches."""
        self._discard_changed([obj], moment)
        if id(obj) in self.owners:
            self._split({id(obj): obj}, moment, fences)
            return
        started = time.perf_counter()
        while True:
            walk = Walk([obj], moment.reader, [self.owners, fences.stand_ins, fences.texts])
            if not self._discard_changed(walk.fenced.values(), moment):
                break
        for text in [each for each in walk.fenced.values() if id(each) in fences.texts and id(each) not in self.owners]:
            self.place(text, key, what, moment, fences)
        self._split(walk.fenced, moment, fences)
        self._add(self._key_for(key, walk), what, walk, moment)
        moment.spend(what, started)

    def _key_for(self, key: str, walk: Walk) -> str:
        root = next(iter(walk.members.values()))
        if type(root) in (str, bytes) and self.delivery != PLAIN and len(root) < 4096:
            # A string cannot change, so its key outlasts its group, and a worker has no cause to load it again.
            return f"{GROUP}{id(root):x}-{xxhash.xxh32_hexdigest(ascii(root).encode())}"
        if self.delivery != PLAIN:
            return f"{GROUP}{self._prefix}-{next(self._count)}"
        lower = sorted({self.owners[each].key for each in walk.fenced if each in self.owners})
        return f"{GROUP}{xxhash.xxh64_hexdigest(ascii((key, len(walk.members), lower)).encode())}"

    def _add(self, key: str, what: str, walk: Walk, moment: ChangeCheck, labels: dict[int, int] | None = None) -> Group:
        group = Group(key, what, walk, labels)
        self.all[group] = None
        self._link(group)
        self.owners.update(dict.fromkeys(walk.members, group))  # last, in case of an interrupt
        moment.verdicts[group] = True
        return group

    def _link(self, group: Group) -> None:
        for lower in group.lower:
            lower.holders.pop(group, None)
        group.lower = dict.fromkeys(filter(None, map(self.owners.get, group.linked)))
        for lower in group.lower:
            lower.holders[group] = None

    def _discard_changed(self, objects: Iterable[object], moment: ChangeCheck) -> bool:
        groups = filter(None, map(self.owners.get, map(id, objects)))
        unchecked = reachable(groups, lambda group: () if group in moment.whole else group.lower)
        changed = [group for group in unchecked if not moment.is_current(group)]
        self.discard(changed)
        moment.whole.update(group for group in unchecked if group in self.all)
        return bool(changed)

    def _split(self, reached: dict[int, Any], moment: ChangeCheck, fences: Fences) -> None:
        """Splits off what these objects reach from each group that they reach only part of."""
        entries: dict[Group, dict[int, Any]] = {}
        for identity, obj in reached.items():
            if group := self.owners.get(identity):
                entries.setdefault(group, {})[identity] = obj
        for group, objects in entries.items():
            if group.whole_from.isdisjoint(objects) and len(objects) < len(group.members):
                self._split_one(group, objects, moment, fences)

    def _split_one(self, group: Group, entries: dict[int, Any], moment: ChangeCheck, fences: Fences) -> None:
        walk = Walk(list(entries.values()), moment.reader, [_Outside(group, self.owners, fences), group.whole_from])
        if not group.whole_from.isdisjoint(walk.fenced) or len(walk.members) >= len(group.members):
            group.whole_from.update(entries if len(entries) == 1 else ())
            return
        if not walk.members.keys() <= group.members.keys():  # a reducer gives new objects each time
            walk.members = {key: obj for key, obj in walk.members.items() if key in group.members}
        labels = {identity: group.labels[identity] for identity in walk.members}
        part = self._add(f"{group.key}/{next(group.splits)}", group.what, walk, moment, labels)
        part.whole_from.update(entries if len(entries) == 1 else ())
        moment.whole.add(part)
        group.is_settled, group.dump, group.lower[part], part.holders[group] = False, None, None, None
        for identity in walk.members:
            del group.members[identity]
        for holder in list(group.holders):
            if not holder.linked.keys().isdisjoint(walk.members):
                holder.dump = None
                self._link(holder)
        self.revision += 1

    def settle(self, group: Group, moment: ChangeCheck, fences: Fences) -> None:
        """Not done at each split, or 3,000 names for the members of one list would walk that list 3,000 times."""
        if not group.is_settled:
            group.take(Walk(list(group.members.values()), moment.reader, [_Outside(group, self.owners, fences)]))
            group.members = {key: obj for key, obj in group.members.items() if self.owners.get(key) is group}
            group.is_settled = True
            self._link(group)

    def discard(self, groups: Iterable[Group]) -> None:
        """With whatever links to them."""
        for group in reachable(groups, lambda group: group.holders):
            for identity in group.members:
                self.owners.pop(identity, None)
            for lower in group.lower:
                lower.holders.pop(group, None)
            self.all.pop(group, None)
            group.release()
            self.revision += 1

    def keep_only(self, objects: Iterable[object]) -> None:
        needed = reachable(filter(None, map(self.owners.get, map(id, objects))), lambda group: group.lower)
        self.discard(self.all.keys() - needed)

    def pickled(self, group: Group, moment: ChangeCheck, fences: Fences) -> tuple[Pickled, Dump]:
        started = time.perf_counter()
        if group.dump is None:
            group.dump = self._dump(group, moment, fences, resizes=False)
            if isinstance(group.dump.error, RuntimeError) and not group.contents.is_current(moment.reader):
                group.dump = self._dump(group, moment, fences, resizes=True)
            group.dump.pickled(group.what, in_file=self.delivery in LOCAL)
            group.is_spoiled = not _was_still(group, group.dump, moment)
        pickled = group.dump.pickled(group.what)
        moment.spend(group.what, started)
        return pickled, group.dump

    def _dump(self, group: Group, moment: ChangeCheck, fences: Fences, *, resizes: bool) -> Dump:
        """`resizes`: a thread is filling a container, so each goes empty, with a copy to fill it from."""
        notes = moment.reader.notes()
        by_group: dict[Group, list[Any]] = {}
        stand_ins = stand_ins_for_errors(group.errors, group.what, group.members, self.delivery)
        for identity, obj in group.linked.items():
            if lower := self.owners.get(identity):
                by_group.setdefault(lower, []).append(obj)
            elif identity in fences.stand_ins:
                stand_ins.append((obj, fences.stand_in(obj, notes)))
        labels, objects = group.in_order()
        fillings = [(each, each.copy()) for each in objects if resizes and type(each) in _RESIZABLE]
        stand_ins += [(each, OnLoad(type(each))) for each, _ in fillings]
        stand_ins += _sorted_sets(objects) if self.delivery == PLAIN and not resizes else []
        for each in objects:
            if type(each) is object:
                sentinels.remember(
                    each, f"{group.what} {group.label_of(each)}" if self.delivery == PLAIN else group.key
                )
        links: list[Link] = [([obj for obj, _ in stand_ins], [stand_in for _, stand_in in stand_ins])]
        for lower, linked in by_group.items():
            links.append(
                (linked, OnLoad(loading.find_members, notes.position_of(lower), list(map(lower.label_of, linked))))
            )
        return Dump(OnLoad(loading.members, labels, objects, fillings), notes, links, len(objects))


def _sorted_sets(objects: list[Any]) -> list[tuple[object, object]]:
    sets = [(each, in_repeatable_order(each)) for each in objects if type(each) in (set, frozenset)]
    return [(each, OnLoad(type(each), items)) for each, items in sets if _holds_text_alone(items)]


def _holds_text_alone(items: list[Any]) -> bool:
    return any(type(item) in (str, bytes, tuple) for item in items) and all(map(is_plain_data, items))


def stand_ins_for_errors(
    errors: list[tuple[Any, BaseException]], what: str, members: dict[int, Any], delivery: str
) -> list[tuple[object, object]]:
    """What cannot be pickled goes as a placeholder, so that only a task that uses it fails."""
    failed = {id(obj): error for obj, error in errors if id(obj) in members}
    methods = [each for each in members.values() if type(each) is BuiltinMethodType] if failed else []
    failed.update({id(each): failed[id(each.__self__)] for each in methods if id(each.__self__) in failed})
    stand_ins: list[tuple[object, object]] = []
    for identity, error in failed.items():
        obj, address = members[identity], 0 if delivery == PLAIN else identity
        problem = not_sent(what if identity == next(iter(members)) else f"part of {what}", error)
        stand_ins.append((obj, OnLoad(loading.find_leaf, address, type(obj).__name__, problem)))
    return stand_ins


def _was_still(group: Group, dump: Dump, moment: ChangeCheck) -> bool:
    """Whether the pickle holds what the group's contents say. If not, it serves this call and no other."""
    hashed = moment.reader.digests
    if any(place in hashed and hashed[place][0] != digest for place, digest in dump.written.items()):
        return False
    again = Reader(moment.reader.session, moment.reader.delivery)
    again.digests = {place: hashed[place] for place in dump.written if place in hashed}
    return group.contents.is_current(again)


class Fences:
    """Where a walk stops, besides other groups."""

    def __init__(self, stand_ins: dict[int, Any], texts: dict[int, object]) -> None:
        self.stand_ins = stand_ins  # by id: something with a `stand_in(notes)`
        self.texts = texts  # strings that a global names, as they may be markers

    def stand_in(self, obj: object, notes: Any) -> object:
        return self.stand_ins[id(obj)].stand_in(notes)


class _Outside:
    """The ids that a walk within one group must not enter."""

    def __init__(self, group: Group, owners: dict[int, Group], fences: Fences) -> None:
        self._group, self._owners, self._stand_ins = group, owners, fences.stand_ins

    def __contains__(self, identity: object) -> bool:
        owner = self._owners.get(identity)  # type: ignore[call-overload]
        return identity in self._stand_ins if owner is None else owner is not self._group
