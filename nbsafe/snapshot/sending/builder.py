"""Builds the nodes of a snapshot, in the kernel: every definition and value that some roots can reach.

A root is a definition, an imported container, or the key of a global. The builder follows the names that each piece of
code reads (`reads.py`), puts each value's objects into groups (`groups.py`), and follows the definitions and functions
that it finds among those, until nothing is new. It notes all that it reads in a `Watch`.
"""

from __future__ import annotations

import builtins
import os
import sys
import time
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import records
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.contents import Walk, is_walked
from nbsafe.snapshot.pickling.reducers import is_bare_marker
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, PLAIN, Node, Recipe, Value
from nbsafe.snapshot.sending.definition_nodes import DefinitionNodes
from nbsafe.snapshot.sending.groups import ChangeCheck, Fences, Group, Source
from nbsafe.snapshot.sending.imported import Container
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import Root, roots_read_by, unique
from nbsafe.snapshot.sending.versions import Version, Versions
from nbsafe.snapshot.sending.watch import Watch

_LONGEST_TRIAL = 200_000  # references that are followed to learn whether an imported object can be copied


class _Reached(NamedTuple):
    """A value that the snapshot will hold."""

    source: Source
    version: Version
    slot: Any  # for an attribute or default of a definition: whose, and which


class Builder:
    """Builds the nodes of one snapshot. Call `reach`, and then `nodes`.

    There are two steps because a value's group is known only once all the others have been placed. A root goes through
    these stages:

        met      `meet` has queued it
        taken    it has been read from the notebook; a definition has its node, and a value is in `values`
        placed   the value is in a group, or has a pickle of its own; what it refers to has been met in turn
    """

    def __init__(self, origin: Origin, delivery: str, versions: Versions, check: ChangeCheck) -> None:
        self.origin, self.delivery = origin, delivery
        self.reader, self.reader_for = check.reader, check.reader_for
        self.watch = Watch(origin, follows_paths=delivery in records.IN_PLACE)
        self.definitions: dict[Definition, None] = {}
        self.values: dict[str, _Reached] = {}  # by key
        self.leaves: dict[int, object] = {}  # see `Notes`
        self.startup_leaves: dict[int, object] = {}
        self._versions, self._groups, self._check = versions, versions.groups, check
        self._nodes_of_definitions: dict[str, Node] = {}
        self._met: set[Root] = set()
        self._pending: list[Root] = []  # met, and not yet read
        self._unplaced: list[_Reached] = []  # read, and not yet in a group
        self._followed: set[Group] = set()

        # Where walks must stop: at what a worker makes for itself, and at the strings and NaNs that globals name.
        made_by_workers: dict[int, Any] = origin.setups.resources()
        texts = {}
        if delivery != PLAIN:
            made_by_workers.update(origin.imports.current_containers())
            texts = {id(each): each for each in list(origin.namespace.values()) if _may_be_a_marker(each)}
        self._fences = Fences(made_by_workers, texts)

    def key_of(self, root: Root) -> str:
        """Return the key of the node that a root gets."""
        if isinstance(root, Definition):
            return records.definition_key(self.serial_of(root))
        return root if isinstance(root, str) else root.key

    def serial_of(self, definition: Definition) -> int:
        """Return a definition's number. In a plain pickle that comes from its source, so that the bytes repeat."""
        return repeatable_serial(definition) if self.delivery == PLAIN else definition.recipe.serial

    def names_sent_before(self) -> list[str]:
        """Return the globals that a warm worker may have from earlier snapshots."""
        return sorted(key.removeprefix(GLOBAL) for key in self._versions.latest if key.startswith(GLOBAL))

    def for_every_task(self) -> list[Root]:
        """Return the roots that go along though no code names them, such as set-up cells and the working directory."""
        origin, delivery = self.origin, self.delivery
        is_local = delivery in records.IN_PLACE if delivery in records.TASKS else None
        roots: list[Root] = [*origin.for_every_task(is_local=is_local)]
        if delivery != PLAIN:
            roots += origin.imports.kept.values()
            # A worker that has a large global should free it once the notebook has deleted it.
            deleted = [name for name in sorted(self._versions.large_names) if self.watch.read_global(name) is ABSENT]
            roots += [GLOBAL + name for name in deleted]
        if delivery in records.IN_PLACE:
            roots.append(self.context(CONTEXT + "path", loading.follow_import_path, tuple(map(str, sys.path))))
            if directory := origin.note_directory():
                earlier = tuple(origin.directories)
                roots.append(self.context(CONTEXT + "cwd", loading.follow_directory, directory, earlier))
        return roots

    # Finding what the roots reach.

    def reach(self, roots: Iterable[Root], *, follow: bool = True) -> None:
        """Read these roots, and with `follow` all that they lead to.

        Placing a value can show more roots, such as the class of an instance, so reading and placing take turns.
        """
        self.meet(roots)
        while self._pending or self._unplaced:
            pending, self._pending = self._pending, []
            for root in pending:
                if isinstance(root, Definition):
                    self._take_definition(root)
                elif isinstance(root, Container):
                    self._take_container(root)
                elif root.startswith(GLOBAL):
                    self._take_global(root.removeprefix(GLOBAL))
            if not self._pending or not follow:
                self._place_all()
            if not follow:
                self._pending.clear()

    def meet(self, roots: Iterable[Root]) -> list[str]:
        """Have these roots read later, unless they have been, and return their keys."""
        keys = []
        for root in roots:
            if root not in self._met:
                self._met.add(root)
                self._pending.append(root)
            keys.append(self.key_of(root))
        return keys

    def take(self, key: str, what: str, value: object, definition: Definition | None = None, slot: Any = None) -> None:
        """Add a value. `what` describes it for messages. `definition` is the one that holds it, if any."""
        if key not in self.values:
            self.origin.read_keys.add(key)
            # A reset tells a worker to drop what its tasks wrote. On Dask no write lasts, and keys must repeat.
            resets = 0 if self.delivery in (PLAIN, records.CLUSTER) else self.origin.resets.get(key, 0)
            version = self._versions.observe(key, value, resets, definition)
            self.values[key] = _Reached(Source(key, what), version, slot)
            self._unplaced.append(self.values[key])

    def context(self, key: str, function: object, *arguments: object) -> str:
        """Add a call that the receiver makes, and makes again when its arguments change. Return `key`."""
        self.take(key, key, OnLoad(function, *arguments))
        return key

    def _take_definition(self, definition: Definition) -> None:
        self.definitions[definition] = None
        self.watch.add_definition(definition)
        self.watch.read_global(definition.name)  # a reference to it says whether its name still means it
        self._nodes_of_definitions.update(DefinitionNodes(self, definition).nodes)

    def _take_container(self, container: Container) -> None:
        """Add the kernel's changes to a module's own container. The container itself is not sent."""
        changes, contents = container.changes(self.reader)
        self.watch.contents.append((contents, self.delivery))
        self.take(container.key, f"`{container.module}.{container.path}`", changes)

    def _take_global(self, name: str) -> None:
        """Add a global: its value, the import that made it, or word that the notebook has no such name."""
        origin, key, value = self.origin, GLOBAL + name, self.watch.read_global(name)
        if origin.is_own_in_workers(name):
            return
        origin.setups.release(name)
        if value is ABSENT and key not in self._versions.latest and hasattr(builtins, name):
            return  # a built-in name, which no global has ever hidden
        if (source := origin.import_source(name, value)) and (call := self._import_in_place_of(value, source)):
            self.context(key, *call)
        else:
            self.take(key, f"the global `{name}`", value)

    def _import_in_place_of(self, value: Any, source: tuple[str, str]) -> tuple[Any, ...] | None:
        """Return the call by which a worker imports what `from ... import` bound, if a copy would not do.

            from os import environ               the worker must use its own
            from matplotlib import rcParams      the library would not read a copy
            from dataclasses import MISSING      a copy would fail `is`
            from database import connection      it cannot be pickled

        The result is a function and its arguments. None means that the value is sent in the usual way.
        """
        if type(value) is type(os.environ):  # its changes go with the settings, and never through a file
            return loading.import_name, *source
        if _is_librarys_table(value):
            self.watch.add_table(value)
            return loading.import_table, *source, _plain_entries(value) if self.delivery in records.IN_PLACE else {}
        if not is_walked(value, self.reader) or id(value) in self._fences.made_by_workers:
            return None
        is_copy_useless = is_bare_marker(value) or Walk([value], self.reader, limit=_LONGEST_TRIAL).errors
        return (loading.import_name, *source) if is_copy_useless else None

    def _place_all(self) -> None:
        """Put each new value into a group, or pickle it by itself if it has no identity to keep."""
        unplaced, self._unplaced = self._unplaced, []
        # Strings go first, so that a container which holds one links to it.
        for source, version, _ in sorted(unplaced, key=lambda each: not _may_be_a_marker(each.version.value)):
            value = version.value
            if value is ABSENT:
                continue
            # Three cases: a worker has its own, so a stand-in goes; it has an identity to keep, so it joins a group;
            # or it is something like a number, a module or a definition, and is pickled alone.
            if made_by_worker := self._fences.made_by_workers.get(id(value)):
                notes = self.reader.notes()
                version.dump = Dump(made_by_worker.stand_in(notes), notes)
                self.reached_by(version.dump, [value])
            elif _may_be_a_marker(value) or (type(value) is not OnLoad and is_walked(value, self.reader)):
                version.dump = None
                self._groups.place(value, source, self._check, self._fences)
                self._follow_groups_of(value)
            else:
                version.dump = version.dump or Dump(value, self.reader.notes())
                self.reached_by(version.dump)

    def _follow_groups_of(self, value: object) -> None:
        """Meet the definitions that a value's objects refer to, and what the functions among them read."""
        for group in reachable(self._groups.of([value]), lambda group: () if group in self._followed else group.lower):
            if group not in self._followed:
                self._followed.add(group)
                self.meet([*group.definitions, *self._roots_for(group.usages, group.linked.values())])

    def reached_by(self, dump: Dump, linked: Iterable[object] = ()) -> tuple[str, ...]:
        """Meet all that a pickle depends on. Return the keys of what its functions look up when they run."""
        self.meet(dump.notes.definitions)
        return unique(self.meet(self._roots_for(dump.notes.usages, linked)))

    def _roots_for(self, usages: Iterable[Usage], linked: Iterable[object]) -> list[Root]:
        """Return what some functions read, and what makes those of the linked objects that a worker has its own of."""
        roots = [root for usage in dict.fromkeys(usages) for root in roots_read_by(usage, self)]
        for made in filter(None, map(self._fences.made_by_workers.get, map(id, linked))):
            roots.append(made if isinstance(made, Container) else made.setup)
        return roots

    # Making the nodes.

    def groups(self) -> list[Group]:
        """Return the groups of all the values that were reached, and those that they link to, each settled."""

        def lower(group: Group) -> Iterable[Group]:
            self._groups.settle(group, self._check, self._fences)
            return group.lower

        grouped = (each.version.value for each in self.values.values() if not each.version.dump)
        return reachable(self._groups.of(grouped), lower)

    def nodes(self, inherited: frozenset[str] | None = frozenset(), *, follow: bool = True) -> dict[str, Node]:
        """Pickle what has changed, and return the nodes by key.

        `inherited` are the keys of the groups that the readers were forked with, and need no pickle of; None for all.
        """
        if self._versions.has_garbage:
            self._versions.release_unbound(self.origin.namespace, self.values)
        while True:
            if follow:
                self._place_again_what_was_discarded()
            nodes = {group.key: self._group_node(group, inherited) for group in self.groups()}
            if not (follow and self._pending):
                break  # or else a reducer has named, while it was pickled, something that the walk did not see
        self.watch.groups = self.groups()
        nodes.update({key: self._value_node(reached, nodes) for key, reached in self.values.items()})
        if self.delivery == PLAIN:
            self._rank_definitions()
        return self._nodes_of_definitions | nodes

    def _place_again_what_was_discarded(self) -> None:
        """Place again each value whose group has gone, and read whatever has been met since `reach`.

        A value that was reset takes with it the groups that link to it, which may have been placed already.
        """
        for reached in self.values.values():
            value = reached.version.value
            if reached.version.dump is None and value is not ABSENT and id(value) not in self._groups.owners:
                self._unplaced.append(reached)
        self.reach([])

    def _rank_definitions(self) -> None:
        """Number them from 1 in the order in which they ran, so that it does not matter what else the kernel ran."""
        nodes = self._nodes_of_definitions
        for rank, definition in enumerate(sorted(self.definitions, key=lambda each: each.recipe.order), 1):
            node = nodes[self.key_of(definition)]
            assert isinstance(node.body, Recipe)
            nodes[self.key_of(definition)] = node._replace(body=node.body._replace(order=rank))

    def _group_node(self, group: Group, inherited: frozenset[str] | None) -> Node:
        """Make a group's node, with its pickle unless the readers have inherited it.

        It needs no version, since a change gives a group a new key. Only in a plain pickle do keys repeat.
        """
        needs: list[Any] = [*group.lower, *group.definitions]
        usages, pickled, version, at_fork = group.usages, records.INHERITED, "", None
        if inherited is not None and inherited.isdisjoint(records.lineage(group.key)):
            dump = self._groups.dump_of(group, self._check, self._fences)
            pickled = dump.pickled(group.source.description)
            needs = list(dict.fromkeys([*dump.notes.needs, *needs]))  # the pickle refers to them by position
            usages = usages + dump.notes.usages
            self.leaves.update(dump.notes.leaves)
            self.startup_leaves.update(dump.notes.startup_leaves)
            if self.delivery == PLAIN:
                version = dump.digest
            if self.delivery in (records.FORK, records.MESSAGE):
                at_fork = group.at_fork(self.reader)
        keys = tuple(need.key if isinstance(need, Group) else self.meet([need])[0] for need in needs)
        reaches = unique(self.meet(self._roots_for(usages, group.linked.values())))
        return Node(version, 0, keys, reaches, Value(pickled, holds_functions=bool(usages), at_fork=at_fork))

    def _value_node(self, reached: _Reached, group_nodes: dict[str, Node]) -> Node:
        """Make the node of a global, attribute or input.

        Its version is text that differs whenever a worker must bind it again: it has another object, that object's
        group has changed, or the notebook has reset it. The count of resets comes last; see `resets_in`.
        """
        (key, what), version, slot = reached
        value, dump = version.value, version.dump
        needs: tuple[str, ...] = ()
        reaches: tuple[str, ...] = ()
        if value is ABSENT:
            text, body = "absent", Value(slot=slot)
        elif dump is not None:
            needs, reaches = tuple(self.meet(dump.notes.needs)), self.reached_by(dump, [value])
            body = Value(dump.pickled(what), slot=slot, holds_functions=bool(dump.notes.usages))
            identity = 0 if self.delivery == PLAIN or type(value) is OnLoad else id(value)
            text = f"{dump.digest} {' '.join(needs)} {identity:x}:{version.resets}"
        else:
            group = self._groups.owners[id(value)]
            label = group.label_of(value)
            needs, body = (group.key,), Value(member=(group.key, label), slot=slot)
            text = f"{records.lineage(group.key)[-1]} {label}:{version.resets}"  # a split does not change it
            if key.startswith(GLOBAL) and self.delivery in records.LOCAL:
                # By this a worker knows that the name has kept its object, which has only changed in place.
                body = body._replace(binding=f"{id(value):x}:{self.origin.rebindings.get(key, 0)}")
            if key.startswith(GLOBAL) and records.size_of(group_nodes[group.key]) >= LARGE:
                self._versions.large_names.add(key.removeprefix(GLOBAL))
        if text != version.text and self.delivery != PLAIN:
            version.text, version.since = text, time.monotonic_ns()
        if slot is not None:
            serial, *_ = slot
            needs += (records.definition_key(serial),)
        return Node(text, version.since, needs, reaches, body)


def repeatable_serial(definition: Definition) -> int:
    """Return a number for a definition that is the same in the notebook's next kernel: the digest of its statement.

    If the same statement has run again since, and so made another object, the older one gets a number of its own.
    """
    recipe, owner = definition.recipe, definition.owner
    _, latest_serial = owner.latest_runs[recipe.digest]
    if latest_serial == recipe.serial:
        return recipe.digest
    return xxhash.xxh64_intdigest(f"{recipe.digest} {owner.session} {recipe.serial}".encode()) >> 2


def resets_in(version: str) -> str:
    """Return the part of a value's version that counts how often the notebook has reset it."""
    return version.rpartition(":")[2]


def _may_be_a_marker(value: Any) -> bool:
    """Whether code may compare it with `is`, though it cannot change: a string such as `ALL = "all"`, or a NaN."""
    return len(value) > 1 if type(value) in (str, bytes) else type(value) is float and value != value


def _is_librarys_table(value: object) -> bool:
    """Whether it is a mapping of a library's own class, such as matplotlib's `rcParams`.

    The library would not see what a task wrote to a copy.
    """
    return issubclass(type(value), MutableMapping) and type(value).__module__ not in ("builtins", "collections")


def _plain_entries(table: Any) -> dict[object, object]:
    entries = dict.items(table) if isinstance(table, dict) else table.items()  # reading `rcParams` has side effects
    return {key: value for key, value in entries if parts.is_plain_data(value)}
