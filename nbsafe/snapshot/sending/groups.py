"""Divides the objects in the notebook's values into groups, each pickled once for as long as it is unchanged.

If each global were pickled by itself, an object that two of them hold would become two in a worker. If all were pickled
together, a change to one would send the rest again. So each object belongs to exactly one group, and when a second
value reaches part of a group, that part is split off for both to link to:

    rows = [...]
    train = {"rows": rows, "seed": 1}     group 1/1: rows
    index = Index(rows)                   group 1:   train, with a link to 1/1
                                          group 2:   index, with a link to 1/1

A change discards its group and those that link to it. A split is no change: the part's key says where it came from and
its members keep their labels, so a worker that has the whole group loads nothing. All of this runs in the sender.
"""

from __future__ import annotations

import itertools
import os
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable
from types import BuiltinMethodType
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions.parts import is_plain_data
from nbsafe.definitions.registry import locate
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import arrays, loading, sentinels
from nbsafe.snapshot.pickling.contents import Contents, Walk
from nbsafe.snapshot.pickling.states import Reader, in_repeatable_order
from nbsafe.snapshot.pickling.values import Dump, Link, not_sent
from nbsafe.snapshot.records import GROUP, LOCAL, PLAIN

_RESIZABLE = (dict, set, list)
_SHORT_TEXT = 4096  # characters


class Source(NamedTuple):
    """The value through which a group was first reached."""

    key: str  # of its node
    description: str  # for messages, such as "the global `train`"


class Fences(NamedTuple):
    """Where a walk stops, besides at other groups. Both tables are by id."""

    made_by_workers: dict[int, Any]  # imported containers and set-up cells' resources; each has a `stand_in(notes)`
    texts: dict[int, object]  # strings that a global names, which may be compared with `is`


class ChangeCheck:
    """Remembers which groups were found unchanged while one snapshot is taken, so that each is checked once."""

    def __init__(self, session: str, delivery: str) -> None:
        self.reader = Reader(session, delivery)
        self.verdicts: dict[Group, bool] = {}
        self.current_throughout: set[Group] = set()  # unchanged, and so is all that they link to
        self.seconds: dict[str, float] = defaultdict(float)  # spent on each value, by its node's key
        self._readers = {delivery: self.reader}

    def reader_for(self, delivery: str) -> Reader:
        """Return a reader for contents that were recorded for another delivery, as a definition's inputs are."""
        if delivery not in self._readers:
            self._readers[delivery] = Reader(self.reader.session, delivery)
        return self._readers[delivery]

    def is_current(self, group: Group) -> bool:
        """Whether a group's own members are unchanged. The groups that it links to are not looked at."""
        if group not in self.verdicts:
            started = time.perf_counter()
            self.verdicts[group] = not group.is_spoiled and group.contents.is_current(self.reader)
            self.charge(group.source, started)
        return self.verdicts[group]

    def charge(self, source: Source, started: float) -> None:
        """Count the time since `started` against a value, so that a slow one can be named."""
        self.seconds[source.key] += time.perf_counter() - started


class Group:
    """Objects that are pickled together. Each member has a number, its label, by which other pickles refer to it.

    Its pickle is a list of all its members, so a worker can find any of them: to link another group to it, to bind a
    global to it, or to pass it as an argument. A group never changes. Once its objects have, it is discarded.
    """

    def __init__(self, key: str, source: Source, walk: Walk, labels: dict[int, int] | None = None) -> None:
        self.key, self.source = key, source
        self.lower: dict[Group, None] = {}  # the groups that it links to
        self.holders: dict[Group, None] = {}  # those that link to it
        self.splits = itertools.count(1)
        # The members from which the whole group is reachable, as far as is known. To reach one causes no split.
        self.root_ids = set(itertools.islice(walk.members, 1)) if labels is None else set()
        self.is_spoiled = False  # it changed while it was being pickled, so that pickle serves one call only
        self.is_settled = True  # false from a split until it has been walked again
        self._labels = labels  # by id; None while they are simply the members' positions
        self.take(walk)

    def take(self, walk: Walk) -> None:
        """Make a walk's objects the members, and what it stopped at the linked objects."""
        self.members, self.linked = walk.members, walk.fenced
        self.definitions, self.usages, self.errors = list(walk.definitions), walk.usages, walk.errors
        self.contents: Contents = walk.contents()
        self.dump: Dump | None = None
        self._in_order: tuple[bytes | None, list[Any]] | None = None
        self._at_fork: tuple[bytes, bytes] | None = None

    @property
    def labels(self) -> dict[int, int]:
        """Each member's label, by its id. A split leaves labels as they were, so they may have gaps."""
        if self._labels is None:
            self._labels = dict(zip(self.members, itertools.count()))
        return self._labels

    def label_of(self, obj: object) -> int:
        is_first = self._labels is None and id(obj) == next(iter(self.members))  # the usual case needs no table
        return 0 if is_first else self.labels[id(obj)]

    def in_order(self) -> tuple[bytes | None, list[Any]]:
        """Return the labels, packed, or None if they are 0, 1, 2 and so on; and the members in that order."""
        if self._in_order is None and self._labels is None:
            self._in_order = None, list(self.members.values())
        elif self._in_order is None:
            ids = sorted(self.members, key=self.labels.__getitem__)
            self._in_order = array("I", map(self.labels.__getitem__, ids)).tobytes(), list(map(self.members.get, ids))
        return self._in_order

    def at_fork(self, reader: Reader) -> tuple[bytes, bytes]:
        """Return the members' addresses and labels, and a signature. `forks.py` compares those with what it has."""
        if self._at_fork is None:
            labels, objects = self.in_order()
            places = array("Q", map(id, objects)).tobytes() + (labels or array("I", range(len(objects))).tobytes())
            self._at_fork = places, signature_in_memory(objects, reader)
        return self._at_fork

    def failures(self) -> dict[int, BaseException]:
        """Return, by id, the members that cannot be pickled. A method such as `lock.acquire` fails with its object."""
        failed = {id(obj): error for obj, error in self.errors if id(obj) in self.members}
        methods = [each for each in self.members.values() if type(each) is BuiltinMethodType] if failed else []
        return failed | {id(each): failed[id(each.__self__)] for each in methods if id(each.__self__) in failed}

    def irreplaceable(self) -> dict[int, object]:
        """Return, by id, the objects for which a pickle holds an address, so that a forked worker can use its own.

        They are the members that cannot be pickled, those that only the library's pickler can send, such as a
        `multiprocessing.Lock`, and arrays on shared memory.
        """
        found = {key: self.members[key] for key in self.failures()}
        for _, reduction in self.contents.reduced:
            found.update(reduction.notes.leaves | reduction.notes.startup_leaves)
        views = [each for each in self.contents.arrays if each.base is not None]
        return found | {id(each): each for each in views if arrays.shares_memory(each)}

    def release(self) -> None:
        """Let go of the user's objects. Something may refer to a discarded group for a while yet."""
        self.is_spoiled = True
        self.members, self.linked, self.errors, self.definitions = {}, {}, [], []
        self.holders, self.lower, self._labels, self._in_order, self.dump = {}, {}, {}, None, None
        del self.contents


def signature_in_memory(objects: list[Any], reader: Reader) -> bytes:
    """Return a digest of what these objects hold, which a forked process shares while its own are unchanged."""

    def describe(obj: object) -> object:
        found = locate(obj)  # a class may have taken the address of an older one
        return id(obj), found and found[0].recipe.serial

    texts = [each for each in objects if type(each) in (str, bytes)]
    return Contents([*objects, texts], reader).signature(describe)


class Groups:
    """All the groups for one kind of delivery. Local workers share one set, and a cluster has another.

    They cannot share: for a local worker a memory map is its file's name, and for a cluster it is its content.
    """

    def __init__(self, delivery: str) -> None:
        self.delivery = delivery
        self.owners: dict[int, Group] = {}  # by the id of each member
        self.all: dict[Group, None] = {}
        self.revision = 0  # counts splits and discards
        self._prefix = os.urandom(4).hex()
        self._count = itertools.count(1)

    def place(self, obj: object, source: Source, check: ChangeCheck, fences: Fences) -> None:
        """See to it that a value is in a group that is current, and that holds only what the value reaches."""
        self._discard_changed([obj], check)
        # It has a group already. If it is only a part of that, as `rows` is of `train`, the part is split off.
        if id(obj) in self.owners:
            self._split({id(obj): obj}, check, fences)
            return
        started = time.perf_counter()
        while True:
            walk = Walk([obj], check.reader, [self.owners, fences.made_by_workers, fences.texts])
            if not self._discard_changed(walk.fenced.values(), check):
                break  # or else it stopped at a group that is now gone, and must go further
        # Whatever the walk stopped at must be ready to link to. A string that a global names gets a group, and a
        # group that was reached only in part is split.
        for key, text in walk.fenced.items():
            if key in fences.texts and key not in self.owners:
                self.place(text, source, check, fences)
        self._split(walk.fenced, check, fences)
        self._add(Group(self._key_for(source, walk), source, walk), check)
        check.charge(source, started)

    def _key_for(self, source: Source, walk: Walk) -> str:
        """Name a new group. A worker takes two groups with one key for the same, so most keys are simply new."""
        root = next(iter(walk.members.values()))
        if self.delivery == PLAIN:  # the same notebook must give the same bytes in its next kernel
            lower = sorted({self.owners[each].key for each in walk.fenced if each in self.owners})
            return GROUP + xxhash.xxh64_hexdigest(ascii((source.key, len(walk.members), lower)).encode())
        if type(root) in (str, bytes) and len(root) < _SHORT_TEXT:
            # A string cannot change, so its key outlasts its group, and a worker has no cause to load it again.
            return f"{GROUP}{id(root):x}-{xxhash.xxh32_hexdigest(ascii(root).encode())}"
        return f"{GROUP}{self._prefix}-{next(self._count)}"

    def _add(self, group: Group, check: ChangeCheck) -> None:
        """Register a new group. It has just been walked, so it counts as checked."""
        self.all[group] = None
        self._link(group)
        self.owners.update(dict.fromkeys(group.members, group))  # last, in case of an interrupt
        check.verdicts[group] = True

    def _link(self, group: Group) -> None:
        """Work out, again if need be, which groups own the objects that this one links to."""
        for lower in group.lower:
            lower.holders.pop(group, None)
        group.lower = dict.fromkeys(filter(None, map(self.owners.get, group.linked)))
        for lower in group.lower:
            lower.holders[group] = None

    def of(self, objects: Iterable[object]) -> Iterable[Group]:
        """Return the groups of those of the objects that have one."""
        return filter(None, map(self.owners.get, map(id, objects)))

    def _discard_changed(self, objects: Iterable[object], check: ChangeCheck) -> bool:
        """Discard the changed groups among all that these objects lead to. Return whether there were any."""
        groups = reachable(self.of(objects), lambda group: () if group in check.current_throughout else group.lower)
        changed = [group for group in groups if not check.is_current(group)]
        self.discard(changed)
        check.current_throughout.update(group for group in groups if group in self.all)
        return bool(changed)

    def _split(self, reached: dict[int, Any], check: ChangeCheck, fences: Fences) -> None:
        """Split off what these objects reach from each group that they reach only part of.

        Otherwise a task that reads one item of a large list, through a global of its own, would be sent the whole list.
        """
        by_group: dict[Group, dict[int, Any]] = defaultdict(dict)
        for key, obj in reached.items():
            if group := self.owners.get(key):
                by_group[group][key] = obj
        for group, entries in by_group.items():
            if group.root_ids.isdisjoint(entries) and len(entries) < len(group.members):
                self._split_one(group, entries, check, fences)

    def _split_one(self, group: Group, entries: dict[int, Any], check: ChangeCheck, fences: Fences) -> None:
        """Make a group of what `entries`, some members by id, reach within their group, unless that is all of it."""
        walk = Walk(list(entries.values()), check.reader, [_Outside(group, self.owners, fences), group.root_ids])
        sole_entry = entries if len(entries) == 1 else ()
        if not group.root_ids.isdisjoint(walk.fenced) or len(walk.members) >= len(group.members):
            group.root_ids.update(sole_entry)  # a cycle leads from here to everything
            return
        if not walk.members.keys() <= group.members.keys():  # a reducer gives new objects each time
            walk.members = {key: obj for key, obj in walk.members.items() if key in group.members}
        labels = {key: group.labels[key] for key in walk.members}
        part = Group(f"{group.key}/{next(group.splits)}", group.source, walk, labels)
        part.root_ids.update(sole_entry)
        self._add(part, check)
        check.current_throughout.add(part)

        # What is left links to the part, and so may the groups that linked to the whole. Their pickles are out of date.
        group.is_settled, group.dump = False, None
        group.lower[part] = part.holders[group] = None
        for key in walk.members:
            del group.members[key]
        for holder in list(group.holders):
            if not holder.linked.keys().isdisjoint(walk.members):
                holder.dump = None
                self._link(holder)
        self.revision += 1

    def settle(self, group: Group, check: ChangeCheck, fences: Fences) -> None:
        """Walk what is left of a group after its splits.

        This is not done at each split, or 3,000 names for the items of one list would walk that list 3,000 times.
        """
        if not group.is_settled:
            group.take(Walk(list(group.members.values()), check.reader, [_Outside(group, self.owners, fences)]))
            group.members = {key: obj for key, obj in group.members.items() if self.owners.get(key) is group}
            group.is_settled = True
            self._link(group)

    def discard(self, groups: Iterable[Group]) -> None:
        """Forget these groups, and whatever links to them."""
        for group in reachable(groups, lambda group: group.holders):
            for key in group.members:
                self.owners.pop(key, None)
            for lower in group.lower:
                lower.holders.pop(group, None)
            self.all.pop(group, None)
            group.release()
            self.revision += 1

    def keep_only(self, objects: Iterable[object]) -> None:
        """Forget the groups that none of these objects leads to."""
        self.discard(self.all.keys() - reachable(self.of(objects), lambda group: group.lower))

    def dump_of(self, group: Group, check: ChangeCheck, fences: Fences) -> Dump:
        """Return a group's pickle. Make it if there is none yet, or if its temporary file has been deleted."""
        if group.dump is not None and not group.dump.has_lost_its_file():
            return group.dump
        started = time.perf_counter()
        dump = self._dump(group, check, fences, is_being_filled=False)
        if isinstance(dump.error, RuntimeError) and not group.contents.has_same_references():
            dump = self._dump(group, check, fences, is_being_filled=True)
        dump.pickled(group.source.description, in_file=self.delivery in LOCAL)
        group.is_spoiled = not _kept_still(group, dump, check.reader)
        group.dump = dump
        check.charge(group.source, started)
        return dump

    def _dump(self, group: Group, check: ChangeCheck, fences: Fences, *, is_being_filled: bool) -> Dump:
        """Pickle a group's members, with a link for each object that is not to be pickled as it is.

        If another thread is filling a dict, pickle fails with "dictionary changed size during iteration". The second
        attempt, `is_being_filled`, sends each container empty, with a copy to fill it from.
        """
        notes = check.reader.notes()
        labels, objects = group.in_order()
        stand_ins = self._placeholders(group)
        # An object at which the walk stopped is either another group's member, or something that a worker makes itself.
        by_group: dict[Group, list[Any]] = defaultdict(list)
        for key, obj in group.linked.items():
            if lower := self.owners.get(key):
                by_group[lower].append(obj)
            elif key in fences.made_by_workers:
                stand_ins.append((obj, fences.made_by_workers[key].stand_in(notes)))
        fillings = [(each, each.copy()) for each in objects if type(each) in _RESIZABLE] if is_being_filled else []
        stand_ins += [(each, OnLoad(type(each))) for each, _ in fillings]
        if self.delivery == PLAIN and not is_being_filled:
            stand_ins += _sorted_sets(objects)
        for each in objects:
            # A bare `object()` is a sentinel. It gets a token, so that it is still itself as an argument or a result.
            if type(each) is object:
                repeatable_name = f"{group.source.description} {group.label_of(each)}"
                sentinels.remember(each, repeatable_name if self.delivery == PLAIN else group.key)

        links: list[Link] = [([obj for obj, _ in stand_ins], [stand_in for _, stand_in in stand_ins])]
        for lower, linked in by_group.items():
            found = OnLoad(loading.find_members, notes.position_of(lower), list(map(lower.label_of, linked)))
            links.append((linked, found))
        return Dump(OnLoad(loading.members, labels, objects, fillings), notes, links, levels=len(objects))

    def _placeholders(self, group: Group) -> list[tuple[object, object]]:
        """Pair each member that cannot be pickled with a placeholder, so that only a task that uses it fails."""
        pairs: list[tuple[object, object]] = []
        for key, error in group.failures().items():
            obj, what = group.members[key], group.source.description
            problem = not_sent(what if key == next(iter(group.members)) else f"part of {what}", error)
            address = 0 if self.delivery == PLAIN else key
            pairs.append((obj, OnLoad(loading.find_leaf, address, type(obj).__name__, problem)))
        return pairs


def _sorted_sets(objects: list[Any]) -> list[tuple[object, object]]:
    """Pair each set of strings with a stand-in whose pickle is the same in every process."""
    pairs: list[tuple[object, object]] = []
    for each in objects:
        has_text = type(each) in (set, frozenset) and any(type(item) in (str, bytes, tuple) for item in each)
        if has_text and all(map(is_plain_data, each)):
            pairs.append((each, OnLoad(type(each), in_repeatable_order(each))))
    return pairs


def _kept_still(group: Group, dump: Dump, reader: Reader) -> bool:
    """Whether a pickle holds what the group's contents say, though another thread may have been changing them.

    If that thread later undid its change, the group would look current and its pickle be wrong for good.
    """
    written = dump.digests_of_arrays()
    hashed = {place: reader.digests[place] for place in written if place in reader.digests}
    if any(written[place] != digest for place, (digest, _) in hashed.items()):
        return False
    again = Reader(reader.session, reader.delivery)
    again.digests = hashed  # those were compared just now
    return group.contents.has_same_references() and group.contents.has_same_arrays(again)


class _Outside:
    """The ids that a walk within one group must not enter: other groups' members, and what workers make themselves.

    It serves as one of a `Walk`'s fences, and answers `in` without building a set.
    """

    def __init__(self, group: Group, owners: dict[int, Group], fences: Fences) -> None:
        self._group, self._owners, self._made_by_workers = group, owners, fences.made_by_workers

    def __contains__(self, key: Any) -> bool:
        owner = self._owners.get(key)
        return key in self._made_by_workers if owner is None else owner is not self._group
