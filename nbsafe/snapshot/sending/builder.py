"""Builds the nodes of a snapshot: every definition and value that some roots can reach, as they are at one moment."""

from __future__ import annotations

import builtins
import sys
import time
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import records
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.contents import is_walked
from nbsafe.snapshot.pickling.reducing import is_bare_marker
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, PLAIN, Node, Recipe, Value
from nbsafe.snapshot.sending.definition_nodes import DefinitionNodes
from nbsafe.snapshot.sending.groups import ChangeCheck, Fences, Group
from nbsafe.snapshot.sending.imported import Container
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.plain import repeatable_serial
from nbsafe.snapshot.sending.reads import Root, roots_read_by, unique
from nbsafe.snapshot.sending.versions import Version, Versions
from nbsafe.snapshot.sending.watch import Watch


class _Taken(NamedTuple):
    what: str
    version: Version
    slot: Any = None


class Builder:
    """First `reach`, then `nodes`: a value's group is known only once all the others have been placed."""

    def __init__(self, origin: Origin, delivery: str, versions: Versions, moment: ChangeCheck) -> None:
        self.origin, self.delivery, self._versions, self.moment = origin, delivery, versions, moment
        self.watch = Watch(origin, follows_paths=delivery in records.IN_PLACE)
        self.definitions: dict[Definition, None] = {}
        self.values: dict[str, _Taken] = {}
        self.leaves: dict[int, object] = {}
        self.startup_leaves: dict[int, object] = {}
        self.nodes_of_definitions: dict[str, Node] = {}
        self._met: set[object] = set()
        self._pending: list[Root] = []
        self._unplaced: list[tuple[str, _Taken]] = []
        self._followed: set[Group] = set()
        self._fences: Fences | None = None

    def key_of(self, root: Root) -> str:
        if isinstance(root, Definition):
            return records.definition_key(self.serial_of(root))
        return root if isinstance(root, str) else root.key

    def serial_of(self, definition: Definition) -> int:
        return repeatable_serial(definition) if self.delivery == PLAIN else definition.recipe.serial

    def names_sent_before(self) -> list[str]:
        keys = () if self.delivery == PLAIN else self._versions.latest
        return sorted(key[len(GLOBAL) :] for key in keys if key.startswith(GLOBAL))

    def for_every_task(self) -> list[Root]:
        origin, delivery = self.origin, self.delivery
        is_local = delivery in records.IN_PLACE if delivery in records.TASKS else None
        roots: list[Root] = [*origin.for_every_task(is_local=is_local)]
        if delivery != PLAIN:
            roots += origin.imports.kept.values()
            roots += [
                GLOBAL + name for name in sorted(self._versions.large_names) if self.watch.read_global(name) is ABSENT
            ]
        if delivery in records.IN_PLACE:
            roots.append(self._paths("path", loading.follow_import_path, tuple(map(str, sys.path))))
            if directory := origin.note_directory():
                roots.append(self._paths("cwd", loading.follow_directory, directory, tuple(origin.directories)))
        return roots

    def _paths(self, name: str, function: object, *paths: str | tuple[str, ...]) -> str:
        """A context that is pickled again only when these change."""
        key, call = CONTEXT + name, OnLoad(function, *paths)
        last: Any = self._versions.latest.get(key)
        self.take(key, key, last.value if last and last.value.__reduce__() == call.__reduce__() else call)
        return key

    def reach(self, roots: Iterable[Root], *, follow: bool = True) -> None:
        self.meet(roots)
        while self._pending or self._unplaced:
            pending, self._pending = self._pending, []
            for root in pending:
                if isinstance(root, Definition):
                    self._take_definition(root)
                elif isinstance(root, Container):
                    self._take_container(root)
                elif root.startswith(GLOBAL):
                    self._take_global(root, root[len(GLOBAL) :])
            if not self._pending or not follow:
                self._place_all()
            if not follow:
                self._pending.clear()

    def meet(self, roots: Iterable[Root]) -> list[str]:
        keys = []
        for root in roots:
            if root not in self._met:
                self._met.add(root)
                self._pending.append(root)
            keys.append(self.key_of(root))
        return keys

    @property
    def fences(self) -> Fences:
        if self._fences is None:
            stand_ins: dict[int, Any] = self.origin.setups.resources()
            texts = {}
            if self.delivery != PLAIN:
                stand_ins.update(self.origin.imports.current_containers())
                texts = {id(each): each for each in list(self.origin.namespace.values()) if _may_be_a_marker(each)}
            self._fences = Fences(stand_ins, texts)
        return self._fences

    def context(self, key: str, function: object, *arguments: object) -> str:
        """A call that the receiver makes, and makes again when its arguments change."""
        self.take(key, key, OnLoad(function, *arguments))
        return key

    def _take_global(self, key: str, name: str) -> None:
        origin, value = self.origin, self.watch.read_global(name)
        if origin.is_own_in_workers(name):
            return
        origin.setups.release(name)
        if value is ABSENT and key not in self._versions.latest and hasattr(builtins, name):
            return
        if (source := origin.import_source(name, value)) and (call := self._import_in_place_of(value, source)):
            self.context(key, *call)
        else:
            self.take(key, f"the global `{name}`", value)

    def _import_in_place_of(self, value: Any, source: tuple[str, str]) -> tuple[Any, ...] | None:
        if _is_librarys_table(value):
            self.watch.add_table(value if isinstance(value, dict) else getattr(value, "_data", value))
            return loading.import_table, *source, _plain_entries(value) if self.delivery in records.IN_PLACE else {}
        if not is_walked(value, self.moment.reader) or id(value) in self.fences.stand_ins:
            return None
        is_copy_useless = is_bare_marker(value) or Input(value, self.origin).error
        return (loading.import_name, *source) if is_copy_useless else None

    def _take_container(self, container: Container) -> None:
        changes = container.changes(self.moment.reader)
        assert container.contents is not None
        self.watch.contents.append((container.contents, self.delivery))
        self.take(container.key, f"`{container.module}.{container.path}`", changes)

    def _take_definition(self, definition: Definition) -> None:
        self.definitions[definition] = None
        self.watch.add_definition(definition)
        self.watch.read_global(definition.name)  # a reference says whether its name still means it
        self.nodes_of_definitions.update(DefinitionNodes(self, definition).nodes)

    def take(self, key: str, what: str, value: object, definition: Definition | None = None, slot: Any = None) -> None:
        if key not in self.values:
            self.origin.read_keys.add(key)
            resets = 0 if self.delivery == PLAIN else self.origin.resets.get(key, 0)
            self.values[key] = _Taken(what, self._versions.observe(key, value, resets, definition), slot)
            self._unplaced.append((key, self.values[key]))

    def _place_all(self) -> None:
        """Strings go first, so that a container which holds one links to it."""
        unplaced, self._unplaced = self._unplaced, []
        groups, reader = self._versions.groups, self.moment.reader
        for key, (what, version, _) in sorted(unplaced, key=lambda each: not _may_be_a_marker(each[1].version.value)):
            value = version.value
            is_object = value is not ABSENT and type(value) is not OnLoad and is_walked(value, reader)
            if (is_object or _may_be_a_marker(value)) and id(value) not in self.fences.stand_ins:
                groups.place(value, key, what, self.moment, self.fences)
                version.dump = None
                for group in reachable(
                    [groups.owners[id(value)]], lambda group: () if group in self._followed else group.lower
                ):
                    self._reached_by_group(group)
            elif value is not ABSENT:
                if is_object or version.dump is None:
                    notes = reader.notes()
                    version.dump = Dump(self.fences.stand_in(value, notes) if is_object else value, notes)
                self.reached_by(version.dump, [value] if is_object else [])

    def _reached_by_group(self, group: Group) -> None:
        if group not in self._followed:
            self._followed.add(group)
            self.meet([*group.definitions, *self._roots_for(group.usages, group.linked.values())])

    def reached_by(self, dump: Dump, linked: Iterable[object] = ()) -> tuple[str, ...]:
        self.meet(dump.notes.definitions)
        return unique(self.meet(self._roots_for(dump.notes.usages, linked)))

    def _roots_for(self, usages: Iterable[Usage], linked: Iterable[object]) -> list[Root]:
        roots = [root for usage in dict.fromkeys(usages) for root in roots_read_by(usage, self)]
        found = (self.fences.stand_ins.get(id(obj)) for obj in linked)
        return [*roots, *(each if isinstance(each, Container) else each.setup for each in found if each)]

    def groups(self) -> list[Group]:
        groups = self._versions.groups

        def lower(group: Group) -> Iterable[Group]:
            groups.settle(group, self.moment, self.fences)
            return group.lower

        found = (groups.owners.get(id(taken.version.value)) for taken in self.values.values() if not taken.version.dump)
        return reachable(filter(None, found), lower)

    def nodes(self, inherited: frozenset[str] | None = frozenset(), *, follow: bool = True) -> dict[str, Node]:
        """`inherited` are the groups that the readers were forked with, and need no pickle of; None for all."""
        if self._versions.has_garbage:
            self._versions.release_unbound(self.origin.namespace, self.values)
        while True:
            if follow:
                self._place_again_what_was_discarded()
            nodes = {group.key: self._group_node(group, inherited) for group in self.groups()}
            if not (follow and (self._pending or self._unplaced)):
                break
            self.reach([])  # a reducer has named, while it was pickled, something that the walk did not see
        self.watch.groups = self.groups()
        nodes.update({key: self._value_node(key, taken, nodes) for key, taken in self.values.items()})
        return {**self._in_order(self.nodes_of_definitions), **nodes}

    def _place_again_what_was_discarded(self) -> None:
        """A value that was reset takes with it the groups that link to it."""
        owners = self._versions.groups.owners
        for key, taken in self.values.items():
            if (
                taken.version.dump is None
                and taken.version.value is not ABSENT
                and id(taken.version.value) not in owners
            ):
                self._unplaced.append((key, taken))
        self.reach([])

    def _in_order(self, nodes: dict[str, Node]) -> dict[str, Node]:
        """A plain pickle has each definition's rank, which does not depend on what else the kernel has run."""
        if self.delivery != PLAIN:
            return nodes
        ranks = {
            self.key_of(each): rank
            for rank, each in enumerate(sorted(self.definitions, key=lambda each: each.recipe.order), 1)
        }
        for key, rank in ranks.items():
            recipe = nodes[key].body
            assert isinstance(recipe, Recipe)
            nodes[key] = nodes[key]._replace(body=recipe._replace(order=rank))
        return nodes

    def _group_node(self, group: Group, inherited: frozenset[str] | None) -> Node:
        needs: list[Any] = [*group.lower, *group.definitions]
        usages, version, at_fork = list(group.usages), "", None
        if inherited is None or not inherited.isdisjoint(records.lineage(group.key)):
            pickled = records.INHERITED
        else:
            pickled, dump = self._versions.groups.pickled(group, self.moment, self.fences)
            needs, usages = list(dict.fromkeys([*dump.notes.needs, *needs])), usages + dump.notes.usages
            self.leaves.update(dump.notes.leaves)
            self.startup_leaves.update(dump.notes.startup_leaves)
            version = dump.digest if self.delivery == PLAIN else ""
            if self.delivery in (records.FORK, records.MESSAGE):
                at_fork = group.at_fork(self.moment.reader)
        keys = tuple(need.key if isinstance(need, Group) else self.meet([need])[0] for need in needs)
        reaches = unique(self.meet(self._roots_for(usages, group.linked.values())))
        return Node(version, 0, keys, reaches, Value(pickled, None, None, bool(usages), at_fork))

    def _value_node(self, key: str, taken: _Taken, groups: dict[str, Node]) -> Node:
        what, version, slot = taken
        value, dump = version.value, version.dump
        needs: tuple[str, ...] = ()
        reaches: tuple[str, ...] = ()
        if value is ABSENT:
            text, body = "absent", Value(slot=slot)
        elif dump is not None:
            needs = tuple(self.meet(dump.notes.needs))
            reaches = self.reached_by(
                dump, [value] if id(value) in (self._fences.stand_ins if self._fences else ()) else []
            )
            identity = 0 if self.delivery == PLAIN or type(value) is OnLoad else id(value)
            body = Value(dump.pickled(what), None, slot, bool(dump.notes.usages))
            text = f"{dump.digest} {' '.join(needs)} {identity:x}:{version.resets}"
        else:
            group = self._versions.groups.owners[id(value)]
            needs, body = (group.key,), Value(None, (group.key, group.label_of(value)), slot)
            text = f"{records.lineage(group.key)[-1]} {group.label_of(value)}:{version.resets}"
            if key.startswith(GLOBAL) and records.size_of(groups[group.key]) >= LARGE:
                self._versions.large_names.add(key[len(GLOBAL) :])
        if text != version.text and self.delivery != PLAIN:
            version.text, version.since = text, time.monotonic_ns()
        return Node(text, version.since, needs + ((records.definition_key(slot[0]),) if slot else ()), reaches, body)


def _may_be_a_marker(value: Any) -> bool:
    return len(value) > 1 if type(value) in (str, bytes) else type(value) is float and value != value


def _is_librarys_table(value: object) -> bool:
    """Such as `rcParams` or `environ`. The library would not see what a task wrote to a copy."""
    return issubclass(type(value), MutableMapping) and type(value).__module__ not in ("builtins", "collections")


def _plain_entries(table: Any) -> dict[object, object]:
    entries = dict.items(table) if isinstance(table, dict) else table.items()  # reading `rcParams` has side effects
    return {key: value for key, value in entries if parts.is_plain_data(value)}
