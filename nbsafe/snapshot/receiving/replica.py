"""One notebook as another process has it, kept up to date by each snapshot that arrives."""

from __future__ import annotations

import gc
from collections import ChainMap
from collections.abc import Callable, Collection
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import OWNER, Definition
from nbsafe.hooks import upcalls
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import current, records, tables
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.receiving.node_table import is_lasting
from nbsafe.snapshot.receiving.restoration import Restoration
from nbsafe.snapshot.receiving.state import Held
from nbsafe.snapshot.records import FORK, FORWARDED, GLOBAL, GROUP, INPUT, MESSAGE, Node, Recipe, Snapshot, Value

_COLLECT_AFTER = 16 * 1024 * 1024
_LARGEST_MESSAGE = 64 * 1024
Lender = Callable[[Recipe], "Definition | None"]  # of a class or set-up cell that this process has elsewhere


def table_key(snapshot: Snapshot) -> object:
    return snapshot.table.path if isinstance(snapshot.table, LargeBytes) else snapshot.table


class Replica(Held):
    def __init__(self, session: str, *, in_place: bool, namespace: dict[str, Any] | None = None) -> None:
        super().__init__(session, in_place=in_place, namespace=namespace)
        self.lent: list[tuple[str, object, bytes]] = []  # members that the last task got as arguments, with signatures
        self.signatures: dict[tuple[str, int], bytes] = {}  # of members as they load here, where the kernel's differs
        self._inheritance: tuple[int, Any] = (0, None)
        self._diverged: set[str] = set()  # from what was inherited
        self._forwarded: dict[tuple[object, ...], Snapshot] = {}

    def receive(
        self,
        snapshot: Snapshot,
        *,
        keep_newer: bool,
        afresh: bool = False,
        lender: Lender = lambda recipe: None,
        wanted: Collection[str] = (),
    ) -> dict[str, str]:
        """Brings the namespace up to date. Returns, by key, why any definition could not be made.

        `afresh`: values are loaded again even if they are here. `wanted` are groups to load in any case.
        """
        self.drop_unused()
        if not afresh and table_key(snapshot) in self.current and all(key in self.groups for key in wanted):
            return {}
        nodes, self.always = tables.decode(snapshot)
        has_adopted = self._adopt_inherited(nodes, snapshot.delivery)
        if keep_newer:
            newer = {key: held for key, held in self.nodes.items() if key not in nodes or held.since > nodes[key].since}
            nodes = records.closure(nodes, ChainMap(newer, nodes))
        self._follow_splits(nodes)
        refreshed = self._drop_stale(nodes, afresh=afresh, has_adopted=has_adopted)
        failures = Restoration(self, nodes, snapshot, lender).run(refreshed, wanted)
        self._tidy()
        if not failures and not (keep_newer and any(nodes[key] is newer.get(key) for key in nodes)):
            self.current.add(table_key(snapshot))
        return failures

    def would_change(self, snapshot: Snapshot) -> bool:
        if table_key(snapshot) in self.current:
            return False
        return any(
            key in self.nodes and self.nodes[key].version != node.version
            for key, node in tables.decode(snapshot)[0].items()
        )

    def branch(self) -> Replica:
        """A replica with views, which starts with the same objects."""
        branch = Replica(self.session, in_place=False)
        for namespace in (branch.namespace, branch.view):
            namespace.update({name: value for name, value in self.namespace.items() if name != OWNER})
        branch.sent_names, branch.groups, branch.leaves = set(self.sent_names), dict(self.groups), self.leaves
        for key, node in self.nodes.items():
            branch.table.put(key, node)
        for _, definition in self.definitions.items():
            branch.add(definition)
        branch.drop(
            branch.table.with_holders(
                key for key, node in self.nodes.items() if _is_bound_to_view(node) or _freezes(node)
            )
        )
        return branch

    def adopt_from(self, owner: registry.Owner) -> None:
        """This process was forked from `owner`'s, and keeps whatever has not changed since."""
        inheritance = upcalls.inheritance_of(owner)
        self._inheritance = PROCESS.pid, inheritance
        self._adopt(inheritance.at_fork)

    def _adopt_inherited(self, nodes: dict[str, Node], delivery: str) -> bool:
        if delivery == FORK and self._inheritance[0] != PROCESS.pid and self.pid != PROCESS.pid:
            self.adopt_from(self)  # a worker has forked workers of its own
        pid, inheritance = self._inheritance
        if pid != PROCESS.pid or delivery not in (FORK, MESSAGE, FORWARDED, records.POOL):
            return False
        return self._adopt(inheritance.match(nodes, self.groups.get))

    def _adopt(self, inherited: Any) -> bool:
        for definition in inherited.definitions:
            self.add(definition)
        for key, node in inherited.nodes.items():
            self.table.put(key, node)
        self.groups.update(inherited.groups)
        self.leaves.update(inherited.leaves)
        return bool(inherited.nodes)

    def _follow_splits(self, nodes: dict[str, Node]) -> None:
        """The kernel has split a group that is here already, with whatever an initializer or a cache put in it."""
        for key in sorted(key for key in nodes if key.startswith(GROUP) and key not in self.groups):
            if whole := next(
                (each for each in records.lineage(key)[1:] if each in self.groups and not nodes[key].version), None
            ):
                self.groups[key] = self.groups[whole]
                self.table.put(key, nodes[key])
                self.table.put(whole, self.nodes[whole]._replace(needs=(*self.nodes[whole].needs, key)))

    def _drop_stale(self, nodes: dict[str, Node], *, afresh: bool, has_adopted: bool) -> list[str]:
        """Returns the classes that can reach a change: they stay, but their caches must go."""
        held = self.nodes
        changed = [
            key
            for key, node in nodes.items()
            if key in held and (held[key].version != node.version or (afresh and key.startswith(GROUP)))
        ]
        new = [key for key in nodes if key not in held and not key.startswith((GROUP, INPUT))]
        rebound = [GLOBAL + name for key in new if isinstance(body := nodes[key].body, Recipe) for name in body.binds]
        # Something adopted just now may have frozen a value that an earlier task replaced.
        diverged = list(self._diverged) if has_adopted else []
        self._diverged.update(changed if self._inheritance[1] else ())
        affected = self.table.affected_by([*changed, *new, *rebound, *diverged])
        stale = [*changed, *rebound, *(key for key in affected if _freezes(held[key]))]
        if (
            not self.in_place
            and held
            and (afresh or any(key in held for key in stale) or any(self._shadows(nodes[key], nodes) for key in new))
        ):
            self.start_view(stale)
            stale += [key for key, node in held.items() if _is_bound_to_view(node)]
        self.drop(self.table.with_holders(stale))
        self.drop([key for key, node in nodes.items() if afresh and key.startswith((GLOBAL, records.SLOT))])
        return [key for key in {*affected, *changed} if key in held and is_lasting(held[key])]

    def _shadows(self, node: Node, nodes: dict[str, Node]) -> bool:
        """Whether replaying it puts an older value in a global for a while, which a running task must not see."""
        inputs = node.body.inputs if isinstance(node.body, Recipe) else {}
        pairs = [(nodes.get(key), self.nodes.get(f"{GLOBAL}{name}")) for name, key in inputs.items()]
        return any(then and now and (then.needs, then.body[:2]) != (now.needs, now.body[:2]) for then, now in pairs)

    def _tidy(self) -> None:
        if self.superseded_bytes > _COLLECT_AFTER:  # old views are cycles, and the collector counts objects, not bytes
            self.superseded_bytes = 0
            gc.collect()
        self.drop_unused()
        self._forwarded.clear()
        if len(self.current) > 64:
            self.current.clear()
        if len(newest := self.class_values.newest) > 2 * len(self.nodes) + 64:
            roots = [key for key in newest if key.startswith(GLOBAL) or key in self.nodes]
            self.class_values.newest = records.closure(roots, newest)

    def forward(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> Snapshot | None:
        is_home = namespace is self.namespace
        nodes = (self.class_values.newest or self.nodes) if is_home else namespace[OWNER].nodes
        is_latest = is_home or nodes is self.nodes
        if is_latest and (known := self._forwarded.get((is_home, *roots))):
            return known
        if not all(key in nodes for key in roots if not key.startswith(GLOBAL)):
            return None
        always = [key for key in self.always if not key.startswith(records.CONTEXT)]
        reached = records.closure([*roots, *always], dict(nodes))
        is_local = not (self.is_on_cluster or current.state.thread.is_for_cluster)
        if is_local:
            reached = {key: _light(node) for key, node in reached.items()}
        snapshot = Snapshot(FORWARDED, *tables.encode(reached, always), {})
        if len(snapshot.table) > _LARGEST_MESSAGE and is_local:  # type: ignore[arg-type]
            return None
        if is_latest:
            self._forwarded[(is_home, *roots)] = snapshot
        return snapshot


def _light(node: Node) -> Node:
    """A child that has put more on a queue than its pipe holds cannot be joined, so large values go only as files."""
    if not isinstance(node.body, Value):
        return node
    pickled = node.body.pickled
    if pickled and isinstance(pickled.data, LargeBytes) and pickled.data.path is None:
        pickled = records.Pickled(problem="a large value from the notebook was left out of a worker's message")
    return node._replace(body=node.body._replace(pickled=pickled, at_fork=None))


def _freezes(node: Node) -> bool:
    return isinstance(node.body, Recipe) and node.body.freezes


def _is_bound_to_view(node: Node) -> bool:
    return not node.body.freezes if isinstance(node.body, Recipe) else node.body.holds_functions
