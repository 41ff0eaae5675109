"""Takes snapshots in the kernel, and hands each out again for as long as nothing that it was made from changes.

`take` is the way in. A call asks for a snapshot at once, because its library pickles the tasks later, on another
thread, when the notebook may have moved on. A worker that sends tasks onward takes its snapshots here too.
"""

from __future__ import annotations

import copy
import threading
import time
import weakref
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from nbsafe.diagnostics import notices
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import current, records, tables
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.records import GLOBAL, GROUP, LOCAL, PLAIN, POOL, Node, Snapshot
from nbsafe.snapshot.sending.builder import Builder
from nbsafe.snapshot.sending.changes import Versions, Watch
from nbsafe.snapshot.sending.groups import ChangeCheck
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import Root

_MOST_KEPT = 32
_LARGEST_TABLE = 4096  # bytes of nodes that go with each task, rather than once in a file
# A global is costly once checking it has taken this much in one cell. The share is of the time since the first check.
_COSTLY_CALLS, _COSTLY_SECONDS, _COSTLY_SHARE = 10, 2.0, 0.6


class OutgoingSnapshot:
    """A snapshot in the process that sends it, with the files and definitions that must outlive its tasks.

    It holds none of the notebook's values, only their pickles.
    """

    def __init__(self, builder: Builder, roots: tuple[Root, ...], always: list[Root]) -> None:
        self.roots, self.definitions = roots, builder.definitions
        self._delivery, self._notes = builder.delivery, builder.notes
        self._root_keys, self._always = list(map(builder.key_of, roots)), list(map(builder.key_of, always))
        self._encode(builder.nodes)

    def _encode(self, nodes: dict[str, Node]) -> None:
        table, large = tables.encode(nodes, self._always)
        in_file = spool.write(table) if self._delivery in LOCAL and len(table) > _LARGEST_TABLE else None
        self.nodes, self.snapshot = nodes, Snapshot(self._delivery, in_file or table, large, self._notes.leaves)
        self.has_groups = any(key.startswith(GROUP) for key in nodes)
        self.has_large_bytes = bool(in_file or large)
        self._fields, self._table_in_file = tuple(self.snapshot), self.snapshot.table

    def fields(self) -> tuple[Any, ...]:
        """Return it as it goes into a pickle: the same tuple each time, so that one pickle holds it once."""
        if self._notes.startup_leaves and current.is_starting_a_process():
            return tuple(self.snapshot._replace(leaves=self._notes.leaves | self._notes.startup_leaves))
        return self._fields

    def with_table_in_file(self) -> Snapshot:
        """Return it with its table of nodes in a temporary file, however small that is, if one can be written."""
        if isinstance(self._table_in_file, bytes):
            self._table_in_file = spool.write(self._table_in_file) or self._table_in_file
        return Snapshot(*self.fields())._replace(table=self._table_in_file)

    def has_lost_a_file(self) -> bool:
        """Whether something has deleted one of its temporary files, so that it must be built again."""
        return any(map(spool.is_lost, (self._table_in_file, *self.snapshot.large)))

    def as_of(self, earlier: Mapping[str, Node]) -> OutgoingSnapshot:
        """Return it with its call's earlier nodes in place of its own, since one call has one set of values."""
        if not earlier or all(earlier.get(key, node).version == node.version for key, node in self.nodes.items()):
            return self
        mixed = copy.copy(self)
        mixed._encode(records.closure([*self._root_keys, *self._always], ChainMap(dict(earlier), self.nodes)))
        return mixed


class Kept:
    """What one process keeps of a notebook between calls: recent snapshots, and the versions they were made from."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.snapshots: dict[tuple[object, ...], tuple[OutgoingSnapshot, Watch]] = {}  # by the arguments of `take`
        # A snapshot cannot serve again once a group has been split or discarded, and it would keep that group's file.
        self.versions = {kind: Versions(kind, self.snapshots.clear) for kind in (POOL, records.CLUSTER)}
        # By a global's key: when this cell first checked it, how often since, and in how many seconds.
        self.costs: dict[str, tuple[float, int, float]] = {}
        self.called_costly: set[str] = set()
        self.copied: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()  # see `copies.py`

    def versions_for(self, delivery: str) -> Versions:
        """A plain pickle starts afresh: how it is divided into groups must not depend on earlier pickles."""
        return Versions(PLAIN) if delivery == PLAIN else self.versions[POOL if delivery in LOCAL else records.CLUSTER]


def kept_for(origin: Origin) -> Kept:
    """A forked process starts afresh, since another thread may have been half way through a snapshot at the fork."""
    kept: Kept = origin.kept.get(PROCESS.pid) or origin.kept.setdefault(PROCESS.pid, Kept())
    return kept


def take(
    origin: Origin, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str] = frozenset()
) -> OutgoingSnapshot:
    """Return a snapshot of all that these roots reach now. That is the last one, if it is still current.

    `inherited` are the keys of the groups that its readers were forked with (`forks.inherited_by`).
    """
    origin.before_snapshot()
    kept, key, check = kept_for(origin), (delivery, inherited, *roots), ChangeCheck(origin.session, delivery)
    with kept.lock:
        snapshot, watch = kept.snapshots.pop(key, (None, None))
        if snapshot is None or watch is None or not watch.is_current(check) or snapshot.has_lost_a_file():
            snapshot = watch = None  # so that its files can go before the new ones are written
            builder = Builder(origin, delivery, kept.versions_for(delivery), check)
            with current.pickling(notes=None):  # this may be for a value of another notebook
                always = builder.for_every_task()
                builder.build([*roots, *always], inherited)
            snapshot, watch = OutgoingSnapshot(builder, roots, always), builder.watch
        if not (delivery == PLAIN and snapshot.has_large_bytes):  # those are in memory
            kept.snapshots[key] = snapshot, watch
        if len(kept.snapshots) > _MOST_KEPT:
            del kept.snapshots[next(iter(kept.snapshots))]
    for source, seconds in check.seconds.items():
        if seconds > 0.001 and source.startswith(GLOBAL) and delivery != PLAIN:
            _count_cost(kept, source, seconds)
    return snapshot


def _count_cost(kept: Kept, key: str, seconds: float) -> None:
    """Show note NB402, once, for a global that is so slow to check that it dominates a loop of calls."""
    now = time.perf_counter()
    started, calls, total = kept.costs.get(key, (now - seconds, 0, 0.0))
    kept.costs[key] = started, calls + 1, total + seconds
    is_costly = calls >= _COSTLY_CALLS and total >= max(_COSTLY_SECONDS, _COSTLY_SHARE * (now - started))
    if is_costly and key not in kept.called_costly:
        kept.called_costly.add(key)
        notices.slow_global(key.removeprefix(GLOBAL))


def without_pickling(origin: Origin, roots: list[Root]) -> Builder:
    """Build the nodes that a local task with these roots would bring, but for the pickles of their groups."""
    origin.before_snapshot()
    with (kept := kept_for(origin)).lock:
        kept.snapshots.clear()  # or one might serve again that looks older than these nodes
        builder = Builder(origin, POOL, kept.versions[POOL], ChangeCheck(origin.session, POOL))
        builder.build([*roots, *builder.for_every_task()], inherited=None)
        return builder


def versions_of(origin: Origin, roots: list[Root]) -> dict[str, str]:
    """Return the version of each definition and value that these roots reach, by key."""
    nodes = without_pickling(origin, roots).nodes
    return {key: node.version for key, node in nodes.items() if not key.startswith(GROUP)}


def tidy(origin: Origin) -> None:
    """After each cell: let go of what the notebook no longer has, and of the files that held it."""
    origin.note_directory()
    origin.setups.release_rebound()
    with (kept := kept_for(origin)).lock:
        kept.snapshots.clear()
        kept.costs.clear()
        changed = [each for each in list(origin.imports.containers.values()) if each.forget_if_changed()]
        for kind, versions in kept.versions.items():
            for container in changed:
                versions.latest.pop(container.key, None)
            versions.release_unbound(origin.namespace)
            versions.release_dropped(Reader(origin.session, kind))
    spool.sweep()
