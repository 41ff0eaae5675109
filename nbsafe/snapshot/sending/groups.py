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
from collections.abc import Callable, Iterable
from types import BuiltinMethodType
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_plain_data
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import arrays, loading, sentinels
from nbsafe.snapshot.pickling.contents import Contents, Walk
from nbsafe.snapshot.pickling.states import Reader, in_repeatable_order
from nbsafe.snapshot.pickling.values import Dump, not_sent
from nbsafe.snapshot.records import GROUP, LOCAL, PLAIN

_SHORT_TEXT = 4096  # characters


class ChangeCheck:
    """Remembers which groups were found unchanged while one snapshot is taken, so that each is checked once."""

    def __init__(self, session: str, delivery: str) -> None:
        self.reader = Reader(session, delivery)
        self.plain_reader = Reader(session, PLAIN)  # for what is recorded once for all deliveries, as an input is
        self.verdicts: dict[Group, bool] = {}
        self.current_throughout: set[Group] = set()  # unchanged, and so is all that they link to
        self.seconds: dict[str, float] = defaultdict(float)  # spent checking each value, by its node's key

        # Where a walk stops, besides at other groups. The builder fills these in, by id.
        self.made_by_workers: dict[int, Any] = {}  # imported containers and set-up cells' resources
        self.markers: dict[int, object] = {}  # strings and NaNs that a global names, which may be compared with `is`

    def is_current(self, group: Group) -> bool:
        """Whether a group's own members are unchanged. The groups that it links to are not looked at."""
        if group not in self.verdicts:
            started = time.perf_counter()
            self.verdicts[group] = not group.is_spoiled and group.contents.is_current(self.reader)
            self.seconds[group.source] += time.perf_counter() - started
        return self.verdicts[group]


class Group:
    """Objects that are pickled together. Each member has a number, its label, by which other pickles refer to it.

    Its pickle is a list of all its members, so a worker can find any of them: to link another group to it, to bind a
    global to it, or to pass it as an argument. A group never changes. Once its objects have, it is discarded.
    """

    def __init__(self, key: str, source: str, description: str, walk: Walk, labels: dict[int, int]) -> None:
        self.key = key
        self.source, self.description = source, description  # of the value through which it was first reached
        self.labels = labels  # by id, ascending. A split leaves them as they were, so they may have gaps
        self.members = dict(zip(labels, map(walk.members.get, labels), strict=True))  # by id, in the same order
        self.lower: dict[Group, None] = {}  # the groups that it links to
        self.holders: dict[Group, None] = {}  # those that link to it
        self.splits = itertools.count(1)
        self.root_ids: set[int] = set()  # members from which the whole group is reachable, as far as is known
        self.is_spoiled = False  # it changed while it was being pickled, so that pickle serves one call only
        self.read(walk)

    def read(self, walk: Walk) -> None:
        """Take from a walk over the members what they hold now, and what they refer to outside the group."""
        self.contents, self.linked = walk.contents(), walk.fenced
        self.definitions, self.usages, self.errors = list(walk.definitions), walk.usages, walk.errors
        self.listed = loading.Members(array("I", self.labels.values()), list(self.members.values()))
        self.dump: Dump | None = None
        self._at_fork: tuple[bytes, bytes] | None = None
        self.is_settled = True  # false from a split until it has been walked again

    def at_fork(self, reader: Reader) -> tuple[bytes, bytes]:
        """Return the members' addresses and labels, and a signature. `forks.py` compares those with what it has."""
        if self._at_fork is None:
            places = array("Q", self.labels).tobytes() + array("I", self.labels.values()).tobytes()
            self._at_fork = places, signature_in_memory(list(self.members.values()), reader)
        return self._at_fork

    def failures(self) -> dict[int, BaseException]:
        """Return, by id, the members that cannot be pickled. A method such as `lock.acquire` fails with its object."""
        failed = {id(obj): error for obj, error in self.errors if id(obj) in self.members}
        methods = [each for each in self.listed.objects if type(each) is BuiltinMethodType] if failed else []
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


def signature_in_memory(objects: list[Any], reader: Reader) -> bytes:
    """Return a digest of what these objects hold, which a forked process shares while its own are unchanged."""

    def describe(obj: object) -> object:
        found = registry.locate(obj)  # a class may have taken the address of an older one
        return id(obj), found and found[0].recipe.serial

    texts = [each for each in objects if type(each) in (str, bytes)]
    return Contents([*objects, texts], reader).signature(describe)


class Groups:
    """All the groups for one kind of delivery. `on_change` is called when one is split or discarded."""

    def __init__(self, delivery: str, on_change: Callable[[], None]) -> None:
        self.delivery, self.on_change = delivery, on_change
        self.owners: dict[int, Group] = {}  # by the id of each member
        self.all: set[Group] = set()

    def of(self, objects: Iterable[object]) -> Iterable[Group]:
        """Return the groups of those of the objects that have one."""
        return filter(None, map(self.owners.get, map(id, objects)))

    def under(self, objects: Iterable[object]) -> list[Group]:
        """Return those groups, and all that they link to."""
        return reachable(self.of(objects), lambda group: group.lower)

    # Placing a value.

    def place(self, obj: object, source: str, description: str, check: ChangeCheck) -> None:
        """See to it that a value is in a group that is current, and that holds only what the value reaches.

        `source` is the key of the value's node, and `description` names it in messages.
        """
        self._discard_changed([obj], check)
        if id(obj) in self.owners:  # it may be only a part of its group, as `rows` is of `train`
            self._split({id(obj): obj}, check)
            return
        while True:
            walk = Walk([obj], check.reader, [self.owners, check.made_by_workers, check.markers])
            if not self._discard_changed(walk.fenced.values(), check):
                break  # or else it stopped at a group that is now gone, and must go further
        # Whatever the walk stopped at must be ready to link to. A string that a global names gets a group, and a
        # group that was reached only in part is split.
        for key, marker in walk.fenced.items():
            if key in check.markers and key not in self.owners:
                self.place(marker, source, description, check)
        self._split(walk.fenced, check)
        labels = dict(zip(walk.members, itertools.count()))
        self._add(Group(self._key_for(obj, source, walk), source, description, walk, labels), check)
        self.owners[id(obj)].root_ids.add(id(obj))

    def _key_for(self, obj: object, source: str, walk: Walk) -> str:
        """Name a new group. A worker takes two groups with one key for the same, so most keys are simply random."""
        if self.delivery == PLAIN:  # the same notebook must give the same bytes in its next kernel
            lower = sorted({group.key for group in self.of(walk.fenced.values())})
            return GROUP + xxhash.xxh64_hexdigest(ascii((source, len(walk.members), lower)).encode())
        if (type(obj) is str or type(obj) is bytes) and len(obj) < _SHORT_TEXT:
            # A string cannot change, so its key outlasts its group, and a worker has no cause to load it again.
            return f"{GROUP}{id(obj):x}-{xxhash.xxh32_hexdigest(ascii(obj).encode())}"
        return GROUP + os.urandom(8).hex()

    def _add(self, group: Group, check: ChangeCheck) -> None:
        """Register a new group. It has just been walked, so it counts as checked."""
        self.all.add(group)
        self._link(group)
        self.owners.update(dict.fromkeys(group.members, group))  # last, in case of an interrupt
        check.verdicts[group] = True

    def _link(self, group: Group) -> None:
        """Work out, again if need be, which groups own the objects that this one links to."""
        for lower in group.lower:
            lower.holders.pop(group, None)
        group.lower = dict.fromkeys(self.of(group.linked.values()))
        for lower in group.lower:
            lower.holders[group] = None

    def _split(self, reached: dict[int, Any], check: ChangeCheck) -> None:
        """Split off what these objects, given by id, reach from each group that they reach only part of.

        Otherwise a task that reads one item of a large list, through a global of its own, would be sent the whole list.
        """
        for group, entries in self._by_group(reached).items():
            if not group.root_ids.isdisjoint(entries) or len(entries) == len(group.members):
                continue
            walk = Walk(list(entries.values()), check.reader, [_Outside(group, self.owners, check), group.root_ids])
            sole_entry = entries if len(entries) == 1 else ()
            if not group.root_ids.isdisjoint(walk.fenced) or len(walk.members) >= len(group.members):
                group.root_ids.update(sole_entry)  # a cycle leads from here to everything
                continue
            self.on_change()
            # The walk may have met more than members, since a reducer can give new objects each time.
            ids = sorted(filter(group.labels.__contains__, walk.members), key=group.labels.__getitem__)
            labels = {key: group.labels[key] for key in ids}
            part = Group(f"{group.key}/{next(group.splits)}", group.source, group.description, walk, labels)
            part.root_ids.update(sole_entry)
            self._add(part, check)

            # What is left links to the part, and so may those that linked to the whole. Their pickles are out of date.
            group.is_settled = False
            group.lower[part] = part.holders[group] = None
            for key in ids:
                del group.members[key], group.labels[key]
            for holder in list(group.holders):
                if not holder.linked.keys().isdisjoint(ids):
                    holder.dump = None
                    self._link(holder)

    def _by_group(self, objects: dict[int, Any]) -> dict[Group, dict[int, Any]]:
        """Sort objects, which are by id, by their groups. Those that have none are left out."""
        found: dict[Group, dict[int, Any]] = defaultdict(dict)
        for key in filter(self.owners.__contains__, objects):
            found[self.owners[key]][key] = objects[key]
        return found

    def settled(self, group: Group, check: ChangeCheck) -> Group:
        """Return a group, having walked what is left of it if it has been split.

        This is not done at each split, or 3,000 names for the items of one list would walk that list 3,000 times.
        """
        if not group.is_settled:
            group.read(Walk(list(group.members.values()), check.reader, [_Outside(group, self.owners, check)]))
            self._link(group)
        return group

    # Forgetting groups.

    def _discard_changed(self, objects: Iterable[object], check: ChangeCheck) -> bool:
        """Discard the changed groups among all that these objects lead to. Return whether there were any."""
        groups = reachable(self.of(objects), lambda group: () if group in check.current_throughout else group.lower)
        changed = [group for group in groups if not check.is_current(group)]
        self.discard(changed)
        check.current_throughout.update(groups)
        return bool(changed)

    def discard(self, groups: Iterable[Group]) -> None:
        """Forget these groups, and whatever links to them."""
        for group in reachable(groups, lambda group: group.holders):
            self.on_change()
            for key in group.members:
                self.owners.pop(key, None)
            for lower in group.lower:
                lower.holders.pop(group, None)
            self.all.discard(group)
            # A check may refer to the group for a while yet, and must not keep the user's objects or a file alive.
            group.__dict__ = {"source": "", "is_spoiled": True, "members": {}, "lower": {}, "holders": {}}

    def keep_only(self, objects: Iterable[object]) -> None:
        """Forget the groups that none of these objects leads to."""
        self.discard(self.all.difference(self.under(objects)))

    # Pickling a group.

    def dump_of(self, group: Group, check: ChangeCheck) -> Dump:
        """Return a group's pickle. Make it if there is none yet, or if its temporary file has been deleted."""
        if group.dump is None or group.dump.has_lost_its_file():
            dump = self._dump(group, check, is_being_filled=False)
            if isinstance(dump.error, RuntimeError) and not group.contents.has_same_references():
                dump = self._dump(group, check, is_being_filled=True)
            dump.pickled(group.description, in_file=self.delivery in LOCAL)
            group.is_spoiled, group.dump = not _kept_still(group, dump, check.reader), dump
        return group.dump

    def _dump(self, group: Group, check: ChangeCheck, *, is_being_filled: bool) -> Dump:
        """Pickle a group's members, with a stand-in for each object that is not to be pickled as it is.

        If another thread is filling a dict, pickle fails with "dictionary changed size during iteration". The second
        attempt, `is_being_filled`, sends each container empty, with a copy to fill it from.
        """
        notes, objects, is_copy = check.reader.notes(), group.listed.objects, self.delivery == PLAIN
        stand_ins: list[tuple[object, OnLoad]] = []
        for key, error in group.failures().items():  # a placeholder, so that only a task that uses it fails
            obj, what = group.members[key], group.description
            problem = not_sent(what if obj is objects[0] else f"part of {what}", error)
            stand_ins.append((obj, OnLoad(loading.find_leaf, 0 if is_copy else key, type(obj).__name__, problem)))
        for key, obj in group.linked.items():
            if key in check.made_by_workers and key not in self.owners:
                stand_ins.append((obj, check.made_by_workers[key].stand_in(notes)))
        fillings = [(each, each.copy()) for each in objects if is_being_filled and type(each) in (dict, set, list)]
        stand_ins += [(each, OnLoad(type(each))) for each, _ in fillings]
        for each in objects:
            if type(each) is object:  # a sentinel: it gets a token, so that it is still itself as an argument or result
                sentinels.remember(each, f"{group.description} {group.labels[id(each)]}" if is_copy else group.key)
            elif is_copy and not is_being_filled and _is_set_of_text(each):
                stand_ins.append((each, OnLoad(type(each), in_repeatable_order(each))))

        links: list[Any] = [([obj for obj, _ in stand_ins], [stand_in for _, stand_in in stand_ins])]
        for lower, linked in self._by_group(group.linked).items():
            found = OnLoad(loading.find_members, notes.position_of(lower), [lower.labels[key] for key in linked])
            links.append((list(linked.values()), found))
        has_gaps = group.listed.labels[-1] >= len(objects)
        labels = array("I", group.listed.labels).tobytes() if has_gaps else None
        return Dump(OnLoad(loading.members, labels, objects, fillings), notes, links, levels=len(objects))


def _is_set_of_text(obj: Any) -> bool:
    """Whether it is a set of plain data whose order differs from process to process, as the hashes of strings do."""
    has_text = type(obj) in (set, frozenset) and any(type(item) in (str, bytes, tuple) for item in obj)
    return has_text and all(map(is_plain_data, obj))


def _kept_still(group: Group, dump: Dump, reader: Reader) -> bool:
    """Whether a pickle holds what the group's contents say, though another thread may have been changing them.

    If that thread later undid its change, the group would look current and its pickle be wrong for good.
    """
    written = dump.digests_of_arrays()
    again = Reader(reader.session, reader.delivery)
    again.digests = {place: reader.digests[place] for place in written if place in reader.digests}
    if any(written[place] != digest for place, (digest, _) in again.digests.items()):
        return False
    return group.contents.has_same_references() and group.contents.has_same_arrays(again)  # it hashes only the rest


class _Outside:
    """The ids that a walk within one group must not enter: other groups' members, and what workers make themselves.

    It serves as one of a `Walk`'s fences, and answers `in` without building a set.
    """

    def __init__(self, group: Group, owners: dict[int, Group], check: ChangeCheck) -> None:
        self._group, self._owners, self._made_by_workers = group, owners, check.made_by_workers

    def __contains__(self, key: Any) -> bool:
        return self._owners[key] is not self._group if key in self._owners else key in self._made_by_workers
