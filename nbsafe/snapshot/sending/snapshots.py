"""Takes snapshots, and keeps each for as long as nothing that it was made from changes."""

from __future__ import annotations

import contextlib
import threading
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import xxhash

from nbsafe.definitions.parts import ABSENT, is_code
from nbsafe.definitions.registry import Definition
from nbsafe.hooks.state import PROCESS
from nbsafe.hooks.weak import WeakValues
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current, records, tables
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import GLOBAL, LOCAL, PLAIN, POOL, Node, Snapshot
from nbsafe.snapshot.sending.builder import Builder
from nbsafe.snapshot.sending.groups import ChangeCheck
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.versions import Versions
from nbsafe.snapshot.sending.watch import Watch

_MOST_KEPT = 32
_LARGEST_TABLE = 4096  # that goes with each task, rather than once in a file


class Taken:
    """A snapshot on its way. It holds the files and definitions that its readers need, and none of the values."""

    def __init__(self, delivery: str, nodes: dict[str, Node], always: list[str], builder: Builder | Taken) -> None:
        self.delivery, self.nodes, self.always = delivery, nodes, always
        self.definitions: dict[Definition, None] = builder.definitions
        self.leaves: dict[int, object] = builder.leaves
        self.startup_leaves: dict[int, object] = builder.startup_leaves
        self.has_groups = any(key.startswith(records.GROUP) for key in nodes)
        self.leaves_out_inherited = any(node.body[0] is records.INHERITED for node in nodes.values())
        self.data_names: list[str] = []  # in a plain snapshot: the globals that are not code
        self.references: dict[object, tuple[Any, ...]] = {}  # in a plain snapshot: to the parts of its root
        self.sealed: dict[object, Any] = {}  # the carriers of functions that need nothing else
        table, large = tables.encode(nodes, always)
        is_for_file = delivery in LOCAL and len(table) > _LARGEST_TABLE
        self.snapshot = Snapshot(delivery, (is_for_file and spool.write(table)) or table, large, self.leaves)
        self.has_large_bytes = any(isinstance(each, LargeBytes) for each in (self.snapshot.table, *large))
        self._fields, self._table_in_file = tuple(self.snapshot), self.snapshot.table

    def table_in_file(self) -> bytes | LargeBytes:
        """For a pipe that nobody may be reading yet, and that must not fill sooner than it would unmarked."""
        if isinstance(self._table_in_file, bytes):
            self._table_in_file = spool.write(self._table_in_file) or self._table_in_file
        return self._table_in_file

    def fields(self) -> tuple[Any, ...]:
        """As it goes into a pickle: the same tuple each time, so that a pickle holds it once."""
        if self.startup_leaves and current.is_starting_a_process():
            return (*self._fields[:-1], {**self.leaves, **self.startup_leaves})
        return self._fields

    def as_of(self, earlier: dict[str, Node], roots: list[str]) -> Taken:
        """One call has one set of values: those that it has taken already stand."""
        if all(earlier[key].version == self.nodes[key].version for key in self.nodes.keys() & earlier.keys()):
            return self
        nodes = records.closure([*roots, *self.always], ChainMap(earlier, self.nodes))
        return Taken(self.delivery, nodes, self.always, self)


class Snapshots:
    """Those of one origin."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._versions: dict[str, Versions] = {}
        self._kept: dict[tuple[object, ...], tuple[Taken, Watch]] = {}
        self._inline: WeakValues[bytes, LargeBytes] = WeakValues()

    def versions(self, delivery: str) -> Versions:
        if delivery == PLAIN:
            return Versions(PLAIN)  # how it is divided into groups must not depend on earlier pickles
        kind = POOL if delivery in LOCAL else delivery
        return self._versions.get(kind) or self._versions.setdefault(kind, Versions(kind))

    def take(
        self, origin: Origin, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str] = frozenset()
    ) -> Taken:
        unsure_resets = origin.before_snapshot()
        key = (delivery, inherited, *roots)
        with self.lock:
            taken, watch = self._kept.get(key, (None, None))
            moment = None
            if taken is not None and watch is not None and watch.has_same_structure():
                if not watch.groups and not watch.contents:
                    return taken
                moment = ChangeCheck(origin.session, delivery)
                if watch.has_same_values(moment):
                    _count_costs(origin, moment)
                    return taken
            del taken, watch
            self._kept.pop(key, None)
            versions = self.versions(delivery)
            earlier = versions.states() if unsure_resets else {}
            taken = self._build(origin, key, roots, moment or ChangeCheck(origin.session, delivery), inherited)
            if not versions.have_changed_since(earlier):
                return taken
            for name in unsure_resets:  # a worker's cache may have been filled from what has changed
                origin.count_reset(*name)
            del taken
            self._kept.pop(key, None)
            return self._build(origin, key, roots, ChangeCheck(origin.session, delivery), inherited)

    def _build(
        self,
        origin: Origin,
        key: tuple[Any, ...],
        roots: tuple[Root, ...],
        moment: ChangeCheck,
        inherited: frozenset[str],
    ) -> Taken:
        delivery = key[0]
        versions = self.versions(delivery)
        revision = versions.groups.revision
        builder = Builder(origin, delivery, versions, moment)
        thread = current.state.thread
        outer, thread.notes = thread.notes, None  # this may be for a value of another notebook
        try:
            always = builder.for_every_task()
            builder.reach([*roots, *always])
            if versions.has_garbage or versions.groups.revision != revision:
                self._kept.clear()  # before new files are written, so that the old ones can go
            nodes = builder.nodes(inherited)
        finally:
            thread.notes = outer
        if delivery == PLAIN:
            nodes = {name: self._with_shared_bytes(node) for name, node in nodes.items()}
        taken = Taken(delivery, nodes, list(map(builder.key_of, always)), builder)
        if delivery == PLAIN:
            data = [
                name
                for name, each in builder.values.items()
                if name.startswith(GLOBAL) and _is_data(each.version.value)
            ]
            taken.data_names = sorted(name[len(GLOBAL) :] for name in data)
        if versions.groups.revision != revision:
            self._kept.clear()
        if len(self._kept) >= _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        if not any(group.is_spoiled for group in builder.watch.groups) and not (
            delivery == PLAIN and taken.snapshot.large
        ):
            self._kept[key] = taken, builder.watch
        _count_costs(origin, moment)
        return taken

    def _with_shared_bytes(self, node: Node) -> Node:
        """Two definitions in one pickle may read the same large value, which should then be in it once."""
        pickled = node.body.pickled if isinstance(node.body, records.Value) else None
        if pickled is None or not isinstance(pickled.data, LargeBytes):
            return node
        digest = xxhash.xxh3_128_digest(pickled.data.content)
        data = self._inline[digest] = self._inline.get(digest) or pickled.data
        return node._replace(body=node.body._replace(pickled=pickled._replace(data=data)))  # type: ignore[call-arg]

    @contextlib.contextmanager
    def survey(self, origin: Origin, roots: list[Root]) -> Iterator[Builder]:
        """A builder that has reached all that a local task with these roots would."""
        with self.lock:
            self._kept.clear()  # it may split their groups
            builder = Builder(origin, POOL, self.versions(POOL), ChangeCheck(origin.session, POOL))
            builder.reach([*roots, *builder.for_every_task()])
            yield builder

    def has_just_made(self, definition: Definition, table: object) -> bool:
        """Whether that is the plain pickle of it that this cell made last."""
        found = self._kept.get((PLAIN, frozenset(), definition))
        return found is not None and found[0].snapshot.table == table

    def release(self, origin: Origin) -> None:
        with self.lock:
            self._kept.clear()
            for versions in self._versions.values():
                versions.release_unbound(origin.namespace)


def _is_data(value: object) -> bool:
    return value is not ABSENT and type(value) is not OnLoad and not is_code(value)


def _count_costs(origin: Origin, moment: ChangeCheck) -> None:
    if moment.reader.delivery != PLAIN:
        for what, seconds in moment.seconds.items():
            if seconds > 0.001 and what.startswith("the global"):
                origin.costs.add(what.split("`")[1], seconds)


def snapshots_of(origin: Origin) -> Snapshots:
    """They are the origin's own, but a forked process starts afresh: another thread may have been half way."""
    found: Snapshots = origin.snapshots.get(PROCESS.pid) or origin.snapshots.setdefault(PROCESS.pid, Snapshots())
    return found


def take(origin: Origin, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str] = frozenset()) -> Taken:
    return snapshots_of(origin).take(origin, delivery, roots, inherited)


def versions_of(origin: Origin, roots: list[Root]) -> dict[str, str]:
    """By key, for all that these roots reach. Nothing is pickled."""
    origin.before_snapshot()
    with snapshots_of(origin).survey(origin, roots) as builder:
        return {key: node.version for key, node in builder.nodes(None).items() if not key.startswith(records.GROUP)}


def tidy(origin: Origin) -> None:
    """Between cells: lets go of what the notebook no longer has."""
    origin.note_directory()
    origin.setups.release_rebound()
    origin.costs.start_cell()
    snapshots_of(origin).release(origin)
    spool.sweep()
