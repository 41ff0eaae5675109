"""One notebook as another process has it: its namespace, kept up to date by each parcel that arrives.

A pool worker runs one task at a time, so it has one namespace and changes it in place, as a script would. Elsewhere
tasks may wait or overlap. There a changed value starts a new *view*, and functions already handed out keep the old one.
Classes cannot be made twice, so they run in `home`, which always has the latest values.
"""

from __future__ import annotations

import builtins
import gc
import weakref
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_code
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import entry_points
from nbsafe.receiving.node_table import Holdings, is_lasting
from nbsafe.receiving.restoration import Restoration
from nbsafe.runtime.stack import channel
from nbsafe.sending.versions import same_object
from nbsafe.wire import records
from nbsafe.wire.payload import LARGE
from nbsafe.wire.records import FORWARDED, GLOBAL, Cargo, Node, Recipe, Value

if TYPE_CHECKING:
    from nbsafe.receiving.forked import Inheritance

_VIEW = "__nbsafe_view__"
_COLLECT_AFTER = 16 * 1024 * 1024
_OWN = (records.SLOT, records.INPUT)  # nodes that belong to one definition


class _View:
    """Lives in a namespace, and records which nodes that namespace was built from."""

    def __init__(self, table: dict[str, Node]) -> None:
        self.table = table


class Replica:
    def __init__(self, session: str, *, in_place: bool, inheritance: Inheritance | None = None) -> None:
        self.session, self.in_place, self.inheritance = session, in_place, inheritance
        self.holdings = Holdings()
        self.table = self.holdings.table
        self.home = inheritance.namespace if inheritance else self._new_namespace({})
        self.view = self.home if in_place else self._new_namespace({})
        self.definitions: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
        self.latest: dict[str, Definition] = {}  # the rest live only while something refers to them
        self.at_home: dict[str, Node] = {}  # where there are views: what `home` was built from
        self.inputs: dict[str, object] = {}
        self.loaded_with: dict[str, object] = {}  # equal for values that came out of one pickle
        self.lent: set[str] = set()  # globals that the last task also got as arguments, and may have changed
        self.dead: list[int] = []
        self.sent_names: set[str] = set(inheritance.namespace if inheritance else ())  # as opposed to its own
        self._always: tuple[str, ...] = ()
        self._current: set[bytes] = set()  # manifests that would change nothing
        self._cargoes: dict[tuple[object, ...], tuple[Any, ...]] = {}
        self._superseded_bytes = 0

    def receive(self, cargo: Cargo, *, keep_newer: bool) -> dict[str, str]:
        """Brings the namespace up to date. Returns, by key, why any definition could not be made."""
        self._forget_dead()
        if cargo.manifest in self._current:
            return {}
        nodes, self._always = records.decode(cargo)
        if self.inheritance:
            self.inheritance.adopt(self, nodes)
        if keep_newer:
            newer = {key: held for key, held in self.table.items() if key not in nodes or held.since > nodes[key].since}
            nodes = records.reachable(nodes, ChainMap(newer, nodes))
        refreshed = self._drop_stale(nodes)
        failures = Restoration(self, nodes, cargo).run(refreshed)
        self._collect_if_heavy()
        self._cargoes.clear()
        if len(self._current) > 64:
            self._current.clear()
        if len(self.at_home) > 2 * len(self.table) + 64:
            roots = [key for key in self.at_home if key.startswith(GLOBAL) or key in self.table]
            self.at_home = records.reachable(roots, self.at_home)
        if not failures and not keep_newer:
            self._current.add(cargo.manifest)
        return failures

    def _drop_stale(self, nodes: dict[str, Node]) -> list[str]:
        """Returns the classes that can reach a change: they stay, but their caches must go."""
        table = self.table
        changed = [key for key, node in nodes.items() if key in table and not self._is_held(key, node)]
        new = [key for key in nodes if key not in table]
        rebound = [GLOBAL + name for key in new if isinstance(body := nodes[key].body, Recipe) for name in body.binds]
        diverged = self.inheritance.diverged(changed) if self.inheritance else []
        affected = self.holdings.affected_by([*changed, *new, *rebound, *diverged])
        stale = [*changed, *rebound, *(key for key in affected if _freezes(table[key]))]
        if not self.in_place and (any(key in table for key in stale) or any(self._shadows(nodes[key]) for key in new)):
            self._start_view(stale)
            stale += [key for key, node in table.items() if _is_bound_to_view(node)]
        self.drop(self.holdings.with_holders(stale))
        return [key for key in {*affected, *changed} if key in table and is_lasting(table[key])]

    def _shadows(self, node: Node) -> bool:
        """Whether replaying it puts an older value in a global for a while, which a running task must not see."""
        inputs = node.body.inputs if isinstance(node.body, Recipe) else {}
        held = {name: self.table[key].body for name in inputs if (key := f"{GLOBAL}{name}") in self.table}
        return any(isinstance(body, Value) and body.blob != inputs[name] for name, body in held.items())

    def _is_held(self, key: str, node: Node) -> bool:
        held = self.table[key]
        if isinstance(node.body, Value) and node.body.is_shared_memory and key not in self.loaded_with:
            return same_object(held.version, node.version)  # inherited, so it is the kernel's own
        return held.version == node.version

    def drop(self, keys: set[str]) -> None:
        for key in keys:
            body = self.table[key].body
            if isinstance(body, Recipe):
                self.definitions.pop(body.serial, None)
            self.holdings.remove(key)
            self.inputs.pop(key, None)
            self.loaded_with.pop(key, None)
        if keys:
            self._current.clear()

    def take_back_lent(self) -> None:
        self.drop(self.holdings.with_holders(self.lent))
        self.lent.clear()

    def _forget_dead(self) -> None:
        while self.dead:
            serial = self.dead.pop()
            if (key := records.definition_key(serial)) in self.table and serial not in self.definitions:
                inputs = [need for need in self.table[key].needs if need.startswith(records.INPUT)]
                self.holdings.remove(key)
                self.drop(self.holdings.with_holders([*inputs, *self.holdings.holders_of(key)]))
                self._current.clear()

    def _new_namespace(self, names: dict[str, Any]) -> dict[str, Any]:
        view = _View(self.table)
        namespace = {**names, "__name__": "__main__", "__builtins__": builtins, _VIEW: view}
        registry.namespace_owners[id(namespace)] = self
        weakref.finalize(view, registry.namespace_owners.pop, id(namespace), None).atexit = False
        return namespace

    def _start_view(self, stale: list[str]) -> None:
        self.view[_VIEW].table = dict(self.table)
        self.view = self._new_namespace(self.view)
        self._superseded_bytes += sum(records.size_of(self.table[key]) for key in stale if key in self.table)

    def keep_as_latest(self, name: str, definition: Definition) -> None:
        old = self.table.get(self.latest[name].key) if name in self.latest else None
        held = [old, *(self.table.get(key) for key in old.needs + old.reaches if key.startswith(_OWN))] if old else []
        self._superseded_bytes += sum(records.size_of(node) for node in held if node)
        self.latest[name] = definition

    def _collect_if_heavy(self) -> None:
        """Old views and definitions are cycles, and Python's collector counts objects, not bytes."""
        if self._superseded_bytes > _COLLECT_AFTER:
            self._superseded_bytes = 0
            gc.collect()
            self._forget_dead()

    def cargo_for(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> tuple[Any, ...] | None:
        """Passes on what the kernel sent. A task that starts workers of its own gives them its present globals."""
        from nbsafe.sending.submission import current

        is_result = channel() is not None  # or a message: either way it goes to a relative that has the definitions
        route = submission.route if (submission := current()) else FORWARDED
        with entry_points.lock():
            is_home = namespace is self.home
            table = (self.at_home or self.table) if is_home else namespace[_VIEW].table
            if self.in_place and not is_result:
                reached = records.reachable(roots, table)
                present = {
                    key: self._as_it_is_here(key, node) for key, node in reached.items() if key.startswith(GLOBAL)
                }
                return self._encode(route, roots, ChainMap(present, table))
            if not is_home and table is not self.table:
                cargo = self._encode(route, roots, table)
            elif (cargo := self._cargoes.get((is_home, route, *roots), ())) == ():
                cargo = self._cargoes[(is_home, route, *roots)] = self._encode(route, roots, table)
        is_heavy = cargo[2] or len(cargo[1]) > LARGE
        return None if is_heavy and is_result else cargo

    def _as_it_is_here(self, key: str, node: Node) -> Node:
        from nbsafe.pickling.values import Packed

        value = self.home.get(key[len(GLOBAL) :], ABSENT)
        if value is ABSENT or is_code(value) or (isinstance(node.body, Value) and node.body.group):
            return node
        packed = Packed(value, self)
        if packed.error or packed.usages or not packed.needs.keys() <= self.table.keys():
            return node
        return Node(packed.digest, node.since, tuple(packed.needs), (), Value(packed.blob(key)))

    def _encode(self, route: str, roots: tuple[str, ...], table: Mapping[str, Node]) -> tuple[Any, ...]:
        always = [key for key in self._always if not key.startswith(records.CONTEXT)]
        manifest, payloads = records.encode(records.reachable([*roots, *always], table), always)
        return route, manifest, tuple(payload.without_file() for payload in payloads), {}


def _freezes(node: Node) -> bool:
    return isinstance(node.body, Recipe) and node.body.freezes


def _is_bound_to_view(node: Node) -> bool:
    return not node.body.freezes if isinstance(node.body, Recipe) else node.body.holds_functions
