"""In a worker: one notebook as this process has it, kept up to date by each snapshot that arrives.

Every snapshot is whole, since a task may go to any worker. The replica compares the versions of its nodes with those
that it has, drops what is stale, and has a `Restoration` make what is missing. What the kernel has not changed stays as
it is, and so do the caches and the initializer's work that depend on it.

When a node has a new version, what happens to the others depends on how they use it:

    one that holds its object, as a list holds its items      is dropped, and made again
    a plain function that looks it up by name                 stays, and finds the new value
    a cached or compiled definition that can reach it         is made again, as it may remember the old value
    an ordinary class that can reach it                       stays, but its methods' caches are cleared

A replica also makes the snapshots that this process sends onward or back; see `Replica.forward`.
"""

from __future__ import annotations

import gc
import pickle
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import OWNER, Definition
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import current, records, tables
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.receiving.holdings import Arrival, Holdings, is_lasting
from nbsafe.snapshot.receiving.restoration import Lender, Restoration
from nbsafe.snapshot.records import CONTEXT, GLOBAL, GROUP, INPUT, Node, Recipe, Snapshot, Value

_COLLECT_AFTER = 16 * 1024 * 1024  # bytes of superseded values
_MOST_CURRENT = 64
_LARGEST_MESSAGE = 64 * 1024  # what a pipe holds on Linux


class Replica(Holdings):
    """Decides what each snapshot changes in this process. `Holdings` has the data, and `Restoration` does the work."""

    def __init__(self, session: str, *, in_place: bool, namespace: dict[str, Any] | None = None) -> None:
        super().__init__(session, in_place=in_place, namespace=namespace)
        self.is_busy = False  # a Dask task is using its classes, so its values must stay as they are
        self.writes: Any = None  # a `writes.Writes`, where what tasks write is undone
        self.last_shared: dict[Any, Any] = {}  # checkpoints of the last arguments that globals hold too
        self._inheritance: Any = None  # a `forks.Inheritance`, in a forked process
        self._inheritance_pid = 0
        self._diverged: set[str] = set()  # the keys that have changed since the fork
        self._forwarded: dict[tuple[str, ...], Snapshot] = {}  # by roots: a task may return thousands of instances

    def receive(
        self,
        snapshot: Snapshot,
        *,
        keep_newer: bool = False,
        keep_all: bool = False,
        afresh: bool = False,
        classes_only: bool = False,
        lender: Lender | None = None,
        wanted: Collection[str] = (),
    ) -> dict[str, str]:
        """Bring the namespace up to date. Return, by key, why anything could not be made.

        `keep_newer`: the snapshot may be late, as a result is, and must not take the worker back in time.
        `keep_all`: a task is running here, so only what is missing is added.
        `afresh`: values are loaded again even if they are here.
        `classes_only`: only what classes and set-up cells reach is wanted.
        `wanted`: groups to load even if no global is missing.
        """
        self.drop_unused()
        # The usual case is another task of the same call, whose snapshot need not even be decoded.
        token = (_identity_of(snapshot), classes_only)
        if not afresh and (known := self.current.get(token)) is not None:
            return self._load_again(known, snapshot, lender, wanted)
        sent, always = tables.decode(snapshot)
        has_other_always, self.always = always != self.always, always
        if classes_only:
            sent = records.closure([key for key, node in sent.items() if _is_for_whole_process(key, node)], sent)
        has_adopted = self._adopt_inherited(sent, snapshot.delivery)
        nodes = self._keeping_own(sent, keep_all) if keep_newer or keep_all else sent
        self._follow_splits(nodes)
        restoration = Restoration(self, nodes, snapshot, lender)
        if nodes is sent:
            restoration.withdraw_attributes()
        stale, refreshed = self._find_stale(nodes, afresh=afresh, has_adopted=has_adopted)
        # Functions that have been handed out keep the old view. The new one needs functions of its own.
        if not self.in_place and self.nodes and (afresh or has_other_always or self._disturbs_view(nodes, stale)):
            self.start_view(stale)
            stale += [key for key, node in self.nodes.items() if _is_bound_to_view(node)]
        self.drop(self.table.with_holders(stale))
        if afresh:
            self.drop([key for key in nodes if key.startswith((GLOBAL, records.SLOT))])
        failures = restoration.run(refreshed, wanted)
        self._tidy()
        # Keep the snapshot with the view, to send a function onward with it, or to run it as a Dask task.
        if (not self.in_place or (self.is_on_cluster and keep_newer)) and OWNER in self.view:
            self.view[OWNER].remember(Arrival(snapshot, sent))
        if not failures and all(sent.get(key) is node for key, node in nodes.items()):
            self.current[token] = nodes
        return failures

    def _load_again(
        self, nodes: dict[str, Node], snapshot: Snapshot, lender: Lender | None, wanted: Collection[str]
    ) -> dict[str, str]:
        """For a snapshot that has been received before: load only what has been unloaded since, if anything."""
        if self.unloaded.isdisjoint(nodes) and all(key in self.groups for key in wanted):
            return {}
        self._follow_splits(nodes)
        return Restoration(self, nodes, snapshot, lender).reload(wanted)

    def nodes_of(self, snapshot: Snapshot) -> dict[str, Node]:
        """Return a snapshot's nodes, without decoding them again if it has just been received."""
        return self.current.get((_identity_of(snapshot), False)) or tables.decode(snapshot)[0]

    def lacks(self, key: str, node: Node) -> bool:
        """Whether a global, attribute or definition is missing here, or older."""
        if key.startswith((GROUP, INPUT)):
            return False
        return key not in self.nodes or key in self.unloaded or self.nodes[key].since < node.since

    def agrees_with(self, nodes: Mapping[str, Node]) -> bool:
        """Whether it has none of these nodes at another version."""
        return all(self.nodes[key].version == nodes[key].version for key in nodes.keys() & self.nodes.keys())

    def _keeping_own(self, sent: dict[str, Node], keep_all: bool) -> dict[str, Node]:
        """Return the sent nodes, with the replica's own in place of those that must not replace them."""
        own = {
            key: held
            for key, held in self.nodes.items()
            if key not in sent or held.since > sent[key].since or (keep_all and held.version != sent[key].version)
        }
        return records.closure(sent, ChainMap(own, sent))

    def _follow_splits(self, nodes: dict[str, Node]) -> None:
        """Reconcile the groups that are here with a snapshot in which the kernel has divided them differently.

            rows = [[1], [2]]    # the worker has loaded this as the group `o:a`
            first = rows[0]      # a later task reads this too, so the kernel splits it off as `o:a/1`

        A part that has been split off since is found in the whole: loading it from its pickle would lose whatever an
        initializer or a cache has put there. A snapshot from before a split looks for the part's objects in the whole.
        """
        groups = self.groups
        # A pickle of copies alone gives its groups versions, and its keys say nothing of splits.
        sent = {key for key, node in nodes.items() if key.startswith(GROUP) and not node.version}
        for key in sorted(sent - groups.keys()):
            if whole := next((each for each in records.lineage(key) if each in groups), None):
                groups[key] = groups[whole]
                self.table.put(key, nodes[key])
                self.table.put(whole, self.nodes[whole]._replace(needs=(*self.nodes[whole].needs, key)))
        for key in groups.keys() - sent:
            for whole in sent.intersection(records.lineage(key)) & groups.keys():
                groups[whole] = groups[whole].joined_with(groups[key])

    def _find_stale(self, nodes: dict[str, Node], *, afresh: bool, has_adopted: bool) -> tuple[list[str], list[str]]:
        """Return two lists of keys: what these nodes make stale, and the classes that can reach a change.

        Stale are the nodes with another version, the globals that a new set-up cell will bind, and the cached or
        compiled definitions that can reach anything changed or new. The classes stay, but their caches go.
        """
        held = self.nodes
        self._spare_initializers_names(nodes)
        changed = [
            key
            for key, node in nodes.items()
            if key in held and (held[key].version != node.version or (afresh and key.startswith(GROUP)))
        ]
        new = [key for key in nodes if key not in held and not key.startswith((GROUP, INPUT))]
        bound_by_setup = [
            GLOBAL + name for key in new if isinstance(body := nodes[key].body, Recipe) for name in body.binds
        ]
        # A cached function inherited by fork may hold results from a global that has changed since. Make it again.
        diverged = list(self._diverged) if has_adopted else []
        if self._inheritance is not None:
            self._diverged.update(changed)
        affected = self.table.affected_by([*changed, *new, *bound_by_setup, *diverged])
        stale = [*changed, *bound_by_setup, *(key for key in affected if _freezes(held[key]))]
        return stale, [key for key in {*affected, *changed} if key in held and is_lasting(held[key])]

    def _disturbs_view(self, nodes: dict[str, Node], stale: list[str]) -> bool:
        """Whether a function that has been handed out could notice these nodes: a changed value, or a new attribute."""
        held = [key for key in nodes.keys() & self.nodes.keys() if isinstance(nodes[key].body, Recipe)]
        has_new_attribute = any(nodes[key].reaches != self.nodes[key].reaches for key in held)
        return has_new_attribute or not self.nodes.keys().isdisjoint(stale)

    def note_initializers_names(self) -> None:
        """Note the globals that no longer name the kernel's object, as after an initializer has rebound them.

        Call this before the first task, whose own writes would look the same. See `_spare_initializers_names`.
        """
        for key, node in self.nodes.items():
            if key.startswith(GLOBAL) and isinstance(node.body, Value):
                own = self.namespace.get(key.removeprefix(GLOBAL))
                if (node.body.binding or _is_absent_or_none(node.body)) and own is not self.input_value(key):
                    self.initializer_names[key] = node.body.binding

    def _spare_initializers_names(self, nodes: dict[str, Node]) -> None:
        """Keep an initializer's binding of a global, for as long as the kernel only changes its own object in place.

        With `data = shard` in the initializer, `data.append(x)` in the kernel is no reason to replace the shard. The
        new node is recorded as if it had been loaded. Once the kernel binds the name to another object, that is loaded.
        See `Holdings.needs_its_own` for the exceptions.
        """
        for key in self.initializer_names.keys() & nodes.keys():
            body = nodes[key].body
            if isinstance(body, Value) and body.binding and body.binding == self.initializer_names[key]:
                self.table.put(key, nodes[key])
                self.unloaded.discard(key)

    def _tidy(self) -> None:
        """Free what the last snapshot has superseded, and empty the caches that are stale or too large."""
        # A function and its globals are a cycle, and the collector goes by the number of objects, not their size.
        if self.superseded_bytes > _COLLECT_AFTER:
            self.superseded_bytes = 0
            gc.collect()
        self.drop_unused()
        self._forwarded.clear()
        self.last_shared, self.compared_copies = {}, {}
        if len(self.current) > _MOST_CURRENT:
            self.current.clear()

    def branch(self) -> Replica:
        """Make a replica with views that starts with the same values, and with what the worker has bound.

        It shares this one's loaded objects and classes. Its functions are made again, so that they read its own view.
        """
        branch = Replica(self.session, in_place=False)
        for namespace in (branch.namespace, branch.view):
            namespace.update({name: value for name, value in self.namespace.items() if name != OWNER})
        branch.expected = dict(branch.namespace)
        branch.sent_names, branch.unloaded = set(self.sent_names), set(self.unloaded)
        branch.groups, branch.leaves = dict(self.groups), self.leaves
        for key, node in self.nodes.items():
            branch.table.put(key, node)
        for _, definition in self.definitions.items():
            branch.add(definition)
        functions = [key for key, node in self.nodes.items() if _is_bound_to_view(node) or _freezes(node)]
        branch.drop(branch.table.with_holders(functions))
        return branch

    # What a forked process has inherited.

    def adopt_from(self, owner: registry.Owner) -> None:
        """Count what this process was forked with as received, so that it is kept until the kernel changes it."""
        from nbsafe.snapshot.sending import forks  # a spawned worker is spared the whole sending side

        self._inheritance, self._inheritance_pid = forks.Inheritance(owner), PROCESS.pid
        self._adopt(self._inheritance.at_fork)
        self.note_initializers_names()

    def _adopt_inherited(self, nodes: dict[str, Node], delivery: str) -> bool:
        """Take up those of these nodes that this process turns out to have inherited. Return whether there were any."""
        if delivery == records.FORK and PROCESS.pid not in (self._inheritance_pid, self.pid):
            self.adopt_from(self)  # a worker has forked workers of its own
        if self._inheritance_pid != PROCESS.pid or delivery not in (*records.LOCAL, records.FORWARDED):
            return False
        return self._adopt(self._inheritance.match(nodes, self.groups.get))

    def _adopt(self, inherited: Any) -> bool:
        for definition in inherited.definitions:
            self.add(definition)
        for key, node in inherited.nodes.items():
            self.table.put(key, node)
        self.groups.update(inherited.groups)
        self.leaves.update(inherited.leaves)
        return bool(inherited.nodes)

    # What this process sends onward, or back.

    def forward(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> Snapshot | None:
        """Make a snapshot of what these keys reach, as it was received, to go with a result or a message.

        `namespace` is the replica's own or one of its views. None means that no snapshot can go along: a definition's
        node is no longer here, or the snapshot is too large for a pipe.

        A result's reader is usually the kernel, which needs no snapshot at all. Another worker may.
        """
        is_view = namespace is not self.namespace
        if not is_view and roots in self._forwarded:
            return self._forwarded[roots]
        definitions = [key for key in roots if key.startswith(records.DEFINITION)]
        nodes = self.nodes
        if is_view:
            arrival = namespace[OWNER].arrival_with(roots)
            nodes = arrival.nodes if arrival else nodes
        if not all(key in nodes for key in definitions):
            return None
        always = [key for key in self.always if not key.startswith(CONTEXT)]
        reached = records.closure([*roots, *always], dict(nodes))  # a copy: another thread may be receiving
        is_local = not (self.is_on_cluster or current.purpose().is_for_cluster)
        if is_local:
            reached = {key: _for_a_pipe(node) for key, node in reached.items()}
        table, large = tables.encode(reached, always)
        if is_local and len(table) > _LARGEST_MESSAGE:
            return None
        snapshot = Snapshot(records.FORWARDED, table, large, {})
        if not is_view:
            self._forwarded[roots] = snapshot
        return snapshot

    def inputs_of(self, definition: Definition) -> dict[str | int, object]:
        """Load what a definition's statement saw, as for a replay."""
        nodes = {**self.nodes, **definition.received}
        restoration = Restoration(self, nodes, Snapshot(records.FORWARDED, b"", (), {}), None)
        return restoration.inputs_of(definition.recipe)

    def slots_of(self, definition: Definition) -> list[tuple[records.Path, records.Step]]:
        """List the attributes and defaults that the kernel sent for a definition."""
        bodies = (node.body for node in definition.received.values())
        slots = (body.slot for body in bodies if isinstance(body, Value) and body.slot)
        return [(path, step) for _, path, step in slots]


def _identity_of(snapshot: Snapshot) -> object:
    """Return what is equal for two snapshots with the same nodes, whose large pickles are in the same places."""
    table = snapshot.table.path if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return table, *[each.path or each.name for each in snapshot.large]


def _is_absent_or_none(value: Value) -> bool:
    return value.member is None and (value.pickled is None or value.pickled.data == pickle.dumps(None, 5))


def _is_for_whole_process(key: str, node: Node) -> bool:
    """Whether it belongs to the process, not to a view: a class, a set-up cell, a context or a module's changes."""
    if isinstance(node.body, Recipe):
        return node.body.kind in ("class", "setup")
    return key.startswith((CONTEXT, records.IMPORTED))


def _for_a_pipe(node: Node) -> Node:
    """Leave out a large value that is not in a file. A child that has overfilled a queue's pipe cannot be joined."""
    if not isinstance(node.body, Value):
        return node
    pickled = node.body.pickled
    if pickled and isinstance(pickled.data, LargeBytes) and pickled.data.path is None:
        pickled = records.Pickled(problem="a large value from the notebook was left out of a worker's message")
    return node._replace(body=node.body._replace(pickled=pickled, at_fork=None))


def _freezes(node: Node) -> bool:
    """Whether it is a definition that may remember the globals that it has read: a cache, or compiled code."""
    return isinstance(node.body, Recipe) and node.body.freezes


def _is_bound_to_view(node: Node) -> bool:
    """Whether a new view needs its own copy of this node, as it does of a function or a value that holds one.

    A cached or compiled function stays until something that it reads changes.
    """
    return not node.body.freezes if isinstance(node.body, Recipe) else node.body.holds_functions
