"""Takes snapshots in the kernel, and hands each out again for as long as nothing that it was made from changes.

`take` is the way in. A call asks for a snapshot at once, because its library pickles the tasks later, on another
thread, when the notebook may have moved on. A worker that sends tasks onward takes its snapshots here too.
"""

from __future__ import annotations

import threading
import time
from collections import ChainMap
from typing import Any

import xxhash

from nbsafe.definitions.registry import Definition
from nbsafe.hooks.state import PROCESS
from nbsafe.hooks.weak import WeakValues
from nbsafe.snapshot import current, records, tables
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.records import GLOBAL, LOCAL, PLAIN, POOL, Node, Snapshot
from nbsafe.snapshot.sending.builder import Builder
from nbsafe.snapshot.sending.groups import ChangeCheck
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.versions import Versions
from nbsafe.snapshot.sending.watch import Watch

_MOST_KEPT = 32
_LARGEST_TABLE = 4096  # bytes of nodes that go with each task, rather than once in a file
# A global is costly once it has taken this much in one cell. The share is of the time since the first of those calls.
_COSTLY_CALLS, _COSTLY_SECONDS, _COSTLY_SHARE = 10, 2.0, 0.6


class OutgoingSnapshot:
    """A snapshot in the process that sends it, with the files and definitions that must outlive its tasks.

    It holds none of the notebook's values, only their pickles.
    """

    def __init__(
        self, delivery: str, nodes: dict[str, Node], always: list[str], source: Builder | OutgoingSnapshot
    ) -> None:
        self.delivery, self.nodes = delivery, nodes
        self.always = always  # the keys of the nodes that go with every task
        self.definitions: dict[Definition, None] = source.definitions
        self.leaves: dict[int, object] = source.leaves
        self.startup_leaves: dict[int, object] = source.startup_leaves
        self.has_groups = any(key.startswith(records.GROUP) for key in nodes)
        self.leaves_out_inherited = any(node.body[0] is records.INHERITED for node in nodes.values())
        table, large = tables.encode(nodes, always)
        in_file = spool.write(table) if delivery in LOCAL and len(table) > _LARGEST_TABLE else None
        self.snapshot = Snapshot(delivery, in_file or table, large, self.leaves)
        self.has_large_bytes = bool(in_file or large)
        self._fields, self._table_in_file = tuple(self.snapshot), self.snapshot.table

    def fields(self) -> tuple[Any, ...]:
        """Return it as it goes into a pickle: the same tuple each time, so that one pickle holds it once."""
        if self.startup_leaves and current.is_starting_a_process():
            return tuple(self.snapshot._replace(leaves=self.leaves | self.startup_leaves))
        return self._fields

    def table_in_file(self) -> bytes | LargeBytes:
        """Return the table of nodes in a temporary file, however small it is; or as bytes if none can be written.

        It is for a pipe that nobody may be reading yet, and that must not fill sooner than it would unmarked.
        """
        if isinstance(self._table_in_file, bytes):
            self._table_in_file = spool.write(self._table_in_file) or self._table_in_file
        return self._table_in_file

    def has_lost_a_file(self) -> bool:
        """Whether something has deleted one of its temporary files, so that it must be built again."""
        return any(map(spool.is_lost, (self._table_in_file, *self.snapshot.large)))

    def as_of(self, earlier: dict[str, Node], roots: list[str]) -> OutgoingSnapshot:
        """Return it with its call's earlier nodes in place of its own, since one call has one set of values."""
        if all(earlier[key].version == self.nodes[key].version for key in self.nodes.keys() & earlier.keys()):
            return self
        nodes = records.closure([*roots, *self.always], ChainMap(earlier, self.nodes))
        return OutgoingSnapshot(self.delivery, nodes, self.always, self)


class Snapshots:
    """The recent snapshots of one notebook, and the versions and groups that they were made from."""

    def __init__(self, origin: Origin) -> None:
        self.lock = threading.RLock()
        self._origin = origin
        self._versions: dict[str, Versions] = {}  # by kind of delivery
        self._kept: dict[tuple[object, ...], tuple[OutgoingSnapshot, Watch]] = {}  # by the arguments of `take`
        self._shared_bytes: WeakValues[bytes, LargeBytes] = WeakValues()  # by digest
        # By global: when this cell's first call spent time on it, how many have since, and how many seconds.
        self._costs: dict[str, tuple[float, int, float]] = {}
        self._called_costly: set[str] = set()

    def versions(self, delivery: str) -> Versions:
        """Return what earlier snapshots with this kind of delivery have left behind."""
        if delivery == PLAIN:
            return Versions(PLAIN)  # how it is divided into groups must not depend on earlier pickles
        kind = POOL if delivery in LOCAL else delivery
        return self._versions.get(kind) or self._versions.setdefault(kind, Versions(kind))

    def take(self, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str]) -> OutgoingSnapshot:
        """Return the last snapshot of these roots if it is current, or else build one and keep that."""
        key, check = (delivery, inherited, *roots), ChangeCheck(self._origin.session, delivery)
        with self.lock:
            snapshot = self._if_current(key, check)
            if snapshot is None:
                snapshot, watch = self._build(delivery, roots, inherited, check)
                is_spoiled = any(group.is_spoiled for group in watch.groups)
                if not is_spoiled and not (delivery == PLAIN and snapshot.has_large_bytes):  # those are in memory
                    self._kept[key] = snapshot, watch
                if len(self._kept) > _MOST_KEPT:
                    del self._kept[next(iter(self._kept))]
        for node, seconds in check.seconds.items():
            if seconds > 0.001 and node.startswith(GLOBAL) and delivery != PLAIN:
                self._count_cost(node.removeprefix(GLOBAL), seconds)
        return snapshot

    def _count_cost(self, name: str, seconds: float) -> None:
        """Show note NB402, once, for a global that is so slow to check or to send that it dominates a loop of calls."""
        now = time.perf_counter()
        started, calls, total = self._costs.get(name, (now - seconds, 0, 0.0))
        self._costs[name] = started, calls + 1, total + seconds
        is_costly = calls >= _COSTLY_CALLS and total >= max(_COSTLY_SECONDS, _COSTLY_SHARE * (now - started))
        if is_costly and name not in self._called_costly:
            from nbsafe.diagnostics import notices

            self._called_costly.add(name)
            notices.slow_global(name)

    def _if_current(self, key: tuple[object, ...], check: ChangeCheck) -> OutgoingSnapshot | None:
        """Return the snapshot under this key if it can serve again. Otherwise forget it, and return None."""
        if key in self._kept:
            snapshot, watch = self._kept[key]
            if watch.is_current(check) and not snapshot.has_lost_a_file():
                return snapshot
            self._kept.pop(key, None)
        return None

    def _build(
        self, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str], check: ChangeCheck
    ) -> tuple[OutgoingSnapshot, Watch]:
        """Build a snapshot. Only the groups that have changed since an earlier one are walked and pickled again."""
        versions = self.versions(delivery)
        revision = versions.groups.revision
        builder = Builder(self._origin, delivery, versions, check)
        with current.pickling(notes=None):  # this may be for a value of another notebook
            always = builder.for_every_task()
            builder.reach([*roots, *always])
            if versions.has_garbage or versions.groups.revision != revision:
                self._kept.clear()  # before new files are written, so that the old ones can go
            nodes = builder.nodes(inherited)
        if versions.groups.revision != revision:
            self._kept.clear()  # they name groups that have been split or discarded
        if delivery == PLAIN:
            nodes = {key: self._with_shared_bytes(node) for key, node in nodes.items()}
        return OutgoingSnapshot(delivery, nodes, list(map(builder.key_of, always)), builder), builder.watch

    def _with_shared_bytes(self, node: Node) -> Node:
        """Give equal large pickles one object. Two definitions in one cloudpickle may read the same large value."""
        body = node.body
        if not (isinstance(body, records.Value) and body.pickled and isinstance(body.pickled.data, LargeBytes)):
            return node
        digest = xxhash.xxh3_128_digest(body.pickled.data.content)
        data = self._shared_bytes[digest] = self._shared_bytes.get(digest) or body.pickled.data
        return node._replace(body=body._replace(pickled=body.pickled._replace(data=data)))

    def without_pickling(self, roots: list[Root]) -> tuple[Builder, dict[str, Node]]:
        """Build the nodes that a local task with these roots would bring, but for the pickles of their groups."""
        with self.lock:
            self._origin.before_snapshot()
            self._kept.clear()  # this may split their groups
            builder = Builder(self._origin, POOL, self.versions(POOL), ChangeCheck(self._origin.session, POOL))
            builder.reach([*roots, *builder.for_every_task()])
            return builder, builder.nodes(inherited=None)

    def release(self) -> None:
        """Let go of all that the notebook no longer has."""
        with self.lock:
            self._kept.clear()
            self._costs.clear()
            changed = [each for each in list(self._origin.imports.containers.values()) if each.forget_if_changed()]
            for kind, versions in self._versions.items():
                for container in changed:
                    versions.latest.pop(container.key, None)
                versions.release_unbound(self._origin.namespace)
                versions.release_dropped(Reader(self._origin.session, kind))


def snapshots_of(origin: Origin) -> Snapshots:
    """Return this process's `Snapshots` for a notebook.

    A forked process starts afresh, since another thread may have been half way through a snapshot at the fork.
    """
    found: Snapshots = origin.snapshots.get(PROCESS.pid) or origin.snapshots.setdefault(PROCESS.pid, Snapshots(origin))
    return found


def take(
    origin: Origin, delivery: str, roots: tuple[Root, ...], inherited: frozenset[str] = frozenset()
) -> OutgoingSnapshot:
    """Return a snapshot of all that these roots reach now.

    `inherited` are the keys of the groups that its readers were forked with (`forks.inherited_by`).
    """
    origin.before_snapshot()
    return snapshots_of(origin).take(delivery, roots, inherited)


def versions_of(origin: Origin, roots: list[Root]) -> dict[str, str]:
    """Return the version of each definition and value that these roots reach, by key."""
    _, nodes = snapshots_of(origin).without_pickling(roots)
    return {key: node.version for key, node in nodes.items() if not key.startswith(records.GROUP)}


def tidy(origin: Origin) -> None:
    """After each cell: let go of what the notebook no longer has, and of the files that held it."""
    origin.note_directory()
    origin.setups.release_rebound()
    snapshots_of(origin).release()
    spool.sweep()
