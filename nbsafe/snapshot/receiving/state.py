"""What a replica holds: its namespaces, definitions, groups and nodes.

A pool worker runs one task at a time, so it has one namespace and changes it in place, as a script would. Elsewhere
tasks may wait or overlap. There a changed value starts a new *view*, and functions already handed out keep the old one.
Classes cannot be made twice, so they run in the replica's own `namespace`; see `class_values.py`.
"""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Iterable
from typing import Any

from nbsafe.definitions.registry import OWNER, Definition, Receiver
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.receiving.class_values import ClassValues
from nbsafe.snapshot.receiving.node_table import NodeTable
from nbsafe.snapshot.records import INPUT, SLOT, Node, Recipe, Value


class View:
    """Lives in a namespace, and records which nodes that namespace was built from."""

    def __init__(self, owner: Receiver, namespace: dict[str, Any], nodes: dict[str, Node]) -> None:
        self.owner, self.identity, self.nodes = owner, id(namespace), nodes


class Held(Receiver):
    def __init__(self, session: str, *, in_place: bool, namespace: dict[str, Any] | None = None) -> None:
        self.table = NodeTable()
        self.nodes = self.table.nodes
        super().__init__(session, self._new_namespace({}) if namespace is None else namespace)
        self.in_place = in_place
        self.view = self.namespace if in_place else self._new_namespace({})
        self.class_values = ClassValues(self.namespace)  # where there are views
        self.groups: dict[str, Members] = {}
        self.leaves: dict[int, object] = {}  # inherited, by address
        self.sent_names: set[str] = set(namespace or ())  # as opposed to its own
        self.latest: dict[str, Definition] = {}  # by name; the rest live only while something refers to them
        self.current: set[object] = set()  # the tables of snapshots that would change nothing
        self.unrefreshed: set[str] = set()  # classes whose caches could not be cleared
        self.superseded_bytes = 0
        self._watched: dict[weakref.ref[Definition], int] = {}
        self._dead: list[weakref.ref[Definition]] = []

    def _new_namespace(self, names: dict[str, Any]) -> dict[str, Any]:
        namespace = {**names, "__name__": "__main__", "__builtins__": builtins}
        namespace[OWNER] = View(self, namespace, self.nodes)
        return namespace

    def start_view(self, stale: Iterable[str]) -> None:
        self.view[OWNER].nodes = dict(self.nodes)
        self.view = self._new_namespace(self.view)
        self.superseded_bytes += self._size_of(stale)

    def _size_of(self, keys: Iterable[str]) -> int:
        own = [key for key in keys if key in self.nodes]
        groups = [need for key in own for need in self.nodes[key].needs if need.startswith(records.GROUP)]
        return sum(records.size_of(self.nodes[key]) for key in {*own, *groups} if key in self.nodes)

    def has_received(self, key: str) -> bool:
        return key in self.nodes

    def input_value(self, key: str) -> object:
        body = self.nodes[key].body if key in self.nodes else None
        member = body.member if isinstance(body, Value) else None
        return self.groups[member[0]].find(member[1]) if member and member[0] in self.groups else None

    def keep(self, recipe: Recipe, definition: Definition) -> None:
        """It stays for as long as it is the latest of its name, or something refers to it."""
        self.add(definition, recipe)
        name = recipe.name if definition.parts and recipe.name != "_" else recipe.source
        if (old := self.latest.get(name)) is not None and old.key in self.nodes:
            self.superseded_bytes += self._size_of(own_keys(self.nodes[old.key]))
        self.latest[name] = definition
        self._watched[weakref.ref(definition, self._dead.append)] = recipe.serial

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            body = self.nodes[key].body if key in self.nodes else None
            if isinstance(body, Recipe):
                self.definitions.pop(body.serial)
            self.table.remove(key)
            self.groups.pop(key, None)
            self.current.clear()

    def drop_unused(self) -> None:
        while self._dead:
            serial = self._watched.pop(self._dead.pop(), None)
            key = records.definition_key(serial or 0)
            if serial is not None and key in self.nodes and serial not in self.definitions:
                own = own_keys(self.nodes[key])
                self.drop([key])
                self.drop(self.table.with_holders([*own, *self.table.holders_of(key)]))
                for each in [key, *own]:
                    self.class_values.newest.pop(each, None)
        while unused := self.table.take_unused_groups():
            self.drop(unused)
            for key in unused:
                self.class_values.newest.pop(key, None)


def own_keys(node: Node) -> list[str]:
    """Those of a definition's inputs and slots."""
    return [key for key in node.needs + node.reaches if key.startswith((SLOT, INPUT))]
