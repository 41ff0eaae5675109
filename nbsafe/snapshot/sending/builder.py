"""Builds the nodes of a snapshot, in the sender: every definition and value that some roots can reach.

The builder follows the names that each piece of code reads (`reads.py`), puts each value's objects into groups
(`groups.py`), and follows the definitions and functions that it finds among those, until nothing is new. It notes all
that it reads in a `Watch`. A root goes through these stages:

    met      `_meet` has queued it
    taken    it has been read from the notebook; a definition has its node, and a value is in `values`
    placed   the value is in a group, or has a pickle of its own; what it refers to has been met in turn

The values' nodes are made last, because a value's group is known only once all the others have been placed.
"""

from __future__ import annotations

import builtins
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, MutableMapping
from types import CodeType, ModuleType
from typing import Any

import xxhash

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, is_instance
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.graphs import reachable
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import records
from nbsafe.snapshot.files.large import LARGE
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.contents import is_walked
from nbsafe.snapshot.pickling.reducers import is_bare_marker
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import CONTEXT, GLOBAL, INPUT, PLAIN, Node, SlotAddress, Value
from nbsafe.snapshot.sending.changes import Version, Versions, Watch
from nbsafe.snapshot.sending.groups import ChangeCheck, Group
from nbsafe.snapshot.sending.imported import Container, cannot_travel
from nbsafe.snapshot.sending.inputs import Input, may_be_a_marker
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import IMPORT, Context, Root, roots_read_by, submodules_of
from nbsafe.snapshot.sending.record import usage_of_statement

Keys = tuple[str, ...]


class Builder:
    """Builds the nodes of one snapshot. Call `build` once."""

    def __init__(self, origin: Origin, delivery: str, versions: Versions, check: ChangeCheck) -> None:
        self.origin, self.delivery, self.watch = origin, delivery, Watch(origin)
        self._versions, self._groups, self._check = versions, versions.groups, check
        self.nodes: dict[str, Node] = {}
        self.definitions: list[Definition] = []
        self.values: dict[str, Version] = {}  # by key
        self.notes = check.reader.notes()  # for the `leaves` and `startup_leaves` of all the groups' pickles
        self.met: set[str] = set()  # keys
        self._pending: deque[Root] = deque()  # met, and not yet taken
        self._unplaced: list[str] = []  # taken, and not yet placed
        self._followed: set[Group] = set()
        check.made_by_workers.update(origin.setups.resources())
        if delivery != PLAIN:
            check.made_by_workers.update(origin.imports.current_containers())
            check.markers.update({id(each): each for each in list(origin.namespace.values()) if may_be_a_marker(each)})

    def build(self, roots: Iterable[Root], inherited: frozenset[str] | None) -> None:
        """Make `nodes` for these roots and all that they lead to. Only the groups that have changed are pickled.

        `inherited` are the keys of the groups that the readers were forked with, and need no pickle of; None for all.
        """
        self._meet(roots)
        group_nodes: dict[str, Node] = {}
        while self._pending:  # a reducer may name, while it is pickled, something that the walk did not see
            self._take_and_place()
            if self._versions.has_garbage:  # before new files are written, so that the old ones can go
                self._versions.release_unbound(self.origin.namespace, self.values)
            grouped = self._groups.of(each.value for each in self.values.values() if not each.dump)
            self.watch.groups = reachable(grouped, lambda group: self._groups.settled(group, self._check).lower)
            group_nodes = {group.key: self._group_node(group, inherited) for group in self.watch.groups}
        self.nodes.update(group_nodes)
        self.nodes.update({key: self._value_node(key, version) for key, version in self.values.items()})
        if self.delivery == PLAIN:  # so that it does not matter what else the kernel has run, or in which cell
            for rank, definition in enumerate(sorted(self.definitions, key=lambda each: each.recipe.order), 1):
                node: Any = self.nodes[self.key_of(definition)]
                recipe = node.body._replace(order=rank, cell="a portable cell", filename=f"<{node.body.module}>")
                self.nodes[self.key_of(definition)] = node._replace(body=recipe)

    def for_every_task(self) -> list[Root]:
        """Return the roots that go along though no code names them, such as set-up cells and the working directory."""
        origin, delivery = self.origin, self.delivery
        is_local = delivery in records.IN_PLACE if delivery in records.TASKS else None
        roots: list[Root] = [*origin.for_every_task(is_local=is_local)]
        if delivery != PLAIN:
            roots += origin.imports.kept.values()
            # A worker that has a large global should free it once the notebook has deleted it.
            large = sorted(self._versions.large_names)
            roots += [GLOBAL + name for name in large if self.watch.read_global(name) is ABSENT]
        if is_local:
            roots.append(Context(CONTEXT + "path", OnLoad(loading.follow_import_path, tuple(map(str, sys.path)))))
            if directory := origin.note_directory():
                change = OnLoad(loading.follow_directory, directory, tuple(origin.directories))
                roots.append(Context(CONTEXT + "cwd", change))
        return roots

    def key_of(self, root: Root) -> str:
        """Return the key of the node that a root gets."""
        if isinstance(root, Definition):
            return records.definition_key(self._serial_of(root))
        return root if isinstance(root, str) else root.key

    def _serial_of(self, definition: Definition) -> int:
        return repeatable_serial(definition) if self.delivery == PLAIN else definition.recipe.serial

    # Finding what the roots reach.

    def _meet(self, roots: Iterable[Root]) -> Keys:
        """Have these roots taken later, unless they have been met before. Return their keys, each once."""
        by_key = {self.key_of(root): root for root in roots}
        new = [root for key, root in by_key.items() if key not in self.met]
        self._pending += [root for root in new if not isinstance(root, str) or root.startswith(GLOBAL)]
        self.met.update(by_key)
        return tuple(by_key)

    def _meet_reads(self, usages: Iterable[Usage], linked: Iterable[object] = ()) -> Keys:
        """Meet what some functions read, and what makes those of the linked objects that a worker has its own of."""
        roots: list[Root] = []
        for usage in dict.fromkeys(usages):
            roots += roots_read_by(usage, self.watch, is_for_worker=self.delivery != PLAIN)
        for made in filter(None, map(self._check.made_by_workers.get, map(id, linked))):
            roots.append(made if isinstance(made, Container) else made.setup)
        return self._meet(roots)

    def _take_and_place(self) -> None:
        """Take and place in turns, since placing a value can show more roots, such as the class of an instance."""
        while self._pending or self._unplaced:
            while self._pending:
                self._take(self._pending.popleft())
            # Strings go first, so that a container which holds one links to it.
            for key in sorted(self._unplaced, key=lambda key: not may_be_a_marker(self.values[key].value)):
                self._place(key, self.values[key])
            self._unplaced = []
            if not self._pending:  # a value that was reset has discarded the groups that link to it, placed or not
                grouped = {key: each.value for key, each in self.values.items() if not each.dump}
                owners = self._groups.owners
                self._unplaced = [key for key, each in grouped.items() if each is not ABSENT and id(each) not in owners]

    def _take(self, root: Root) -> None:
        if isinstance(root, Definition):
            self._take_definition(root)
        elif isinstance(root, Context):
            self._take_value(root.key, root.key, root.call)
        elif isinstance(root, Container):  # only the kernel's changes to it are sent
            changes, contents = root.changes(self._check.plain_reader)
            self.watch.contents.append(contents)
            self._take_value(root.key, f"`{root.module}.{root.path}`", changes)
        else:
            self._take_global(root.removeprefix(GLOBAL))

    def _take_value(self, key: str, description: str, value: object, definition: Definition | None = None) -> str:
        """Add a value, and return its key. `definition` is the one that holds it, if any."""
        self.origin.read_keys.add(key)
        # A reset tells a worker to drop what its tasks wrote. On Dask no write lasts, and keys must repeat.
        resets = 0 if self.delivery in (PLAIN, records.CLUSTER) else self.origin.resets.get(key, 0)
        self.values[key] = self._versions.observe(key, value, resets, definition)
        self.values[key].description = description
        self._unplaced.append(key)
        return key

    def _take_global(self, name: str) -> None:
        """Add a global: its value, the import that made it, or word that the notebook has no such name."""
        origin, key, value = self.origin, GLOBAL + name, self.watch.read_global(name)
        lazy_import = origin.lazy_import(name, value)
        is_built_in = value is ABSENT and key not in self._versions.latest and hasattr(builtins, name)
        if lazy_import or not (is_built_in or origin.is_own_in_workers(name)):
            origin.setups.release(name)
            call = lazy_import or self._import_in_place_of(name, value)
            self._take_value(key, f"the global `{name}`", OnLoad(*call) if call else value)

    def _import_in_place_of(self, name: str, value: Any) -> tuple[Any, ...] | None:
        """Return the call by which a worker imports what `from ... import` bound, if a copy would not do.

            from os import environ               its changes go with the settings, and never through a file
            from matplotlib import rcParams      the library would not read a copy
            from dataclasses import MISSING      a copy would fail `is`
            from database import connection      it cannot be pickled

        The result is a function and its arguments. None means that the value is sent in the usual way.
        """
        source, kind, reader = self.origin.import_source(name, value), type(value), self._check.reader
        if source is None or id(value) in self._check.made_by_workers:
            return None
        if kind is type(os.environ):
            return loading.import_name, *source
        if issubclass(kind, MutableMapping) and kind.__module__ not in ("builtins", "collections"):
            self.watch.add_table(value)
            entries = dict.items(value) if isinstance(value, dict) else value.items()  # reading `rcParams` changes it
            plain = {key: each for key, each in entries if parts.is_plain_data(each)}
            return loading.import_table, *source, plain if self.delivery in records.IN_PLACE else {}
        is_copy_useless = is_walked(value, reader) and (is_bare_marker(value) or cannot_travel(value, reader.session))
        return (loading.import_name, *source) if is_copy_useless else None

    def _place(self, key: str, version: Version) -> None:
        """Put a value into a group, or pickle it by itself if it has no identity to keep. Meet what it refers to."""
        value, reader = version.value, self._check.reader
        if value is ABSENT:
            return
        if made_by_worker := self._check.made_by_workers.get(id(value)):  # a worker has its own, so a stand-in goes
            version.dump = Dump(made_by_worker.stand_in(notes := reader.notes()), notes)
        elif may_be_a_marker(value) or (type(value) is not OnLoad and is_walked(value, reader)):
            version.dump = None
            self._groups.place(value, key, version.description, self._check)
        else:  # something like a number, a module or a definition
            version.dump = version.dump or Dump(value, reader.notes())
        if version.dump:
            self._meet(version.dump.notes.definitions)
            self._meet_reads(version.dump.notes.usages, [value])
        for group in reachable(self._groups.of([value]), lambda group: () if group in self._followed else group.lower):
            if group not in self._followed:
                self._followed.add(group)
                self._meet(group.definitions)
                self._meet_reads(group.usages, group.linked.values())

    # The nodes of groups and values.

    def _group_node(self, group: Group, inherited: frozenset[str] | None) -> Node:
        """Make a group's node, with its pickle unless the readers have inherited it.

        It needs no version, since a change gives a group a new key. Only in a plain pickle do keys repeat.
        """
        needs: list[Any] = [*group.lower, *group.definitions]
        usages, version, body = group.usages, "", Value(records.INHERITED)
        if inherited is not None and inherited.isdisjoint(records.lineage(group.key)):
            dump = self._groups.dump_of(group, self._check)
            needs = [*dump.notes.needs, *needs]  # the pickle refers to them by position
            usages, body = usages + dump.notes.usages, Value(dump.pickled(group.description))
            version = dump.digest if self.delivery == PLAIN else ""
            self.notes.leaves.update(dump.notes.leaves)
            self.notes.startup_leaves.update(dump.notes.startup_leaves)
            if self.delivery in (records.FORK, records.MESSAGE):
                body = body._replace(at_fork=group.at_fork(self._check.reader))
        keys = self._meet(need.key if isinstance(need, Group) else need for need in needs)
        reaches = self._meet_reads(usages, group.linked.values())
        return Node(version, 0, keys, reaches, body._replace(holds_functions=bool(usages)))

    def _value_node(self, key: str, version: Version) -> Node:
        """Make the node of a global, attribute or input.

        Its version is text that differs whenever a worker must bind it again: it has another object, that object's
        group has changed, or the notebook has reset it. The count of resets comes last, after a colon.
        """
        value, dump, slot = version.value, version.dump, version.slot
        needs: Keys = ()
        reaches: Keys = ()
        if value is ABSENT:
            text, body = "absent", Value(slot=slot)
        elif dump is not None:
            needs, reaches = self._meet(dump.notes.needs), self._meet_reads(dump.notes.usages, [value])
            body = Value(dump.pickled(version.description), slot=slot, holds_functions=bool(dump.notes.usages))
            identity = 0 if self.delivery == PLAIN or type(value) is OnLoad else id(value)
            text = f"{dump.digest} {' '.join(needs)} {identity:x}:{version.resets}"
        else:
            group = self._groups.owners[id(value)]
            label = group.labels[id(value)]
            needs, body = (group.key,), Value(member=(group.key, label), slot=slot)
            text = f"{records.lineage(group.key)[-1]} {label}:{version.resets}"  # a split does not change it
            if key.startswith(GLOBAL) and self.delivery in records.LOCAL:
                # By this a worker knows that the name has kept its object, which has only changed in place.
                body = body._replace(binding=f"{id(value):x}:{self.origin.rebindings.get(key, 0)}")
            if key.startswith(GLOBAL) and records.size_of(self.nodes[group.key]) >= LARGE:
                self._versions.large_names.add(key.removeprefix(GLOBAL))
        if text != version.text and self.delivery != PLAIN:
            if version.text:  # if the value comes back, a kept snapshot of it would look older than this one
                self._groups.on_change()
            version.text, version.since = text, time.monotonic_ns()
        owner = () if slot is None else (records.definition_key(slot.serial),)
        return Node(text, version.since, needs + owner, reaches, body)

    # The node of a definition. A worker gets one in two steps. It replays the statement with the *inputs* that it saw
    # in the kernel. Then it sets the *slots*: the attributes, defaults and closure cells, as they are at present.

    def _take_definition(self, definition: Definition) -> None:
        """Make a definition's node, and take its inputs and slots."""
        self.definitions.append(definition)
        self.watch.add_definition(definition)
        node = self._recorded_node(definition) if definition.record else self._pass_on(definition, definition.key)
        recipe, known = definition.recipe, definition.owner.definitions
        inner = {place: each for place, serial in recipe.inner.items() if (each := known.get(serial))}
        recipe = recipe._replace(
            serial=self._serial_of(definition),
            inputs={name: self._input_key(definition, name) for name in recipe.inputs},
            inner={place: self._serial_of(each) for place, each in inner.items()},
        )
        # Plain dill's pickle leaves out the data that its code reads, so its nodes do not name that.
        left_out = self._meet_reads([usage_of_statement(recipe)]) if self.origin.fallback else ()
        reaches = self._meet([*node.reaches, *left_out, *inner.values()])
        version = "" if self.delivery == PLAIN and not definition.record else node.version
        self.nodes[self.key_of(definition)] = node._replace(version=version, reaches=reaches, body=recipe)

    def _input_key(self, definition: Definition, name: str | int) -> str:
        return f"{INPUT}{self._serial_of(definition)}:{name}"

    def _recorded_node(self, definition: Definition) -> Node:
        """In the kernel: make a definition's node from its record.

        The version changes with each registration on it, and each `cache_clear()`: a worker then makes it again.
        """
        record = definition.record
        clearings = 0 if self.delivery == PLAIN else record.clearings
        needs: list[Root] = list(record.registrants.values())
        version, since = " ".join([*map(self.key_of, needs), str(clearings)]), len(needs) + clearings
        reaches: list[Root] = [*self._meet_reads([record.usage])]
        for name, given in record.inputs.items():
            key = self._take_input(definition, self._input_key(definition, name), given)
            # If no copy was kept, the definition is made again when the value changes. Otherwise a worker sees the same
            # whether it gets the value or the copy.
            needs += [key] if given.follows else given.definitions
            reaches += [] if given.follows else [key]
            if isinstance(name, str) and is_instance(module := self.watch.read_global(name), ModuleType):
                reaches += submodules_of(module, record.usage.attributes, self.origin)
        for (path, step), value, is_first in record.state(self._check.plain_reader):
            if not (is_first and record.cannot_travel((path, step), value)):  # a lock, say: a worker makes its own
                reaches += self._take_slot(definition, path, step, value)
        self.watch.contents += record.watched.values()

        # A class's subclasses go along for `__subclasses__()`. Those that were redefined stay behind.
        subclasses: list[type] = type.__subclasses__(definition.obj) if isinstance(definition.obj, type) else []
        for subclass in subclasses:
            found = registry.definition_of(subclass)
            is_named = self.watch.read_global(found.name if found else subclass.__name__) is subclass
            if is_named and found and found.owner.session == self.origin.session:
                reaches.append(found)
            elif is_named and self.origin.lists_subclasses:
                reaches.append(GLOBAL + subclass.__name__)  # from an unmarked cell
        return Node(version, since, self._meet(needs), self._meet(reaches), definition.recipe)

    def _take_input(self, definition: Definition, key: str, given: Input) -> str:
        """Add one input, and return its key. If it has changed since the statement ran, its old pickle goes instead.

        While it is unchanged it goes as the value itself, and so is one object with any global that holds it.
        """
        given.check(self._check.plain_reader)
        if given.dump is None or not given.has_changed:
            self.watch.contents += [given.contents] if given.contents else []
            return self._take_value(key, f"what `{definition.name}` was defined with", given.get(), definition)
        dump = given.dump
        needs = [  # an `Input` among them is an object inside this one that a global names too
            self._take_input(definition, f"{key}.{position}", need) if isinstance(need, Input) else need
            for need, position in dump.notes.needs.items()
        ]
        body = Value(dump.pickled(""), holds_functions=bool(dump.notes.usages))
        self.nodes[key] = Node(dump.digest, 0, self._meet(needs), self._meet_reads(dump.notes.usages), body)
        return key

    def _take_slot(self, definition: Definition, path: records.Path, step: records.Step, value: object) -> Keys:
        """Add an attribute or default. Return its key, after those of the globals that it reads if it is new code."""
        serial, spelling = self._serial_of(definition), parts.label_of(path, step)
        reads = self._meet_reads([usage_of(value)]) if step == parts.CODE and isinstance(value, CodeType) else ()
        if step[0] == parts.DISPATCH and value is not ABSENT:
            value = OnLoad(tuple, value)  # it is made afresh each time, so only its content counts
        key = self._take_value(f"{records.SLOT}{serial}{spelling}", f"`{definition.name}{spelling}`", value, definition)
        self.values[key].slot = SlotAddress(serial, path, step)
        return *reads, key

    def _pass_on(self, definition: Definition, key: str) -> Node:
        """In a worker that starts workers of its own: give a node that came with a definition, and take all it names.

        There is no record here. The recipe and inputs go on as they came, and slots and globals as they are now, since
        a task may have changed them.
        """
        node = definition.received[key]
        needs = self._meet(root for each in node.needs for root in self._received_roots(definition, each))
        reaches = self._meet(root for each in node.reaches for root in self._received_roots(definition, each))
        return node._replace(needs=needs, reaches=reaches)

    def _received_roots(self, definition: Definition, key: str) -> Iterable[Root]:
        """Give what stands in this snapshot for a key in a received node. Nothing, if it is not for the next worker."""
        owner: Any = definition.owner
        if key.startswith(records.DEFINITION):
            return [owner.definitions.get(records.serial_in(key)) or ""]  # a pickle counts its needs by position
        if key.startswith(IMPORT):
            return [Context(key, OnLoad(loading.import_if_possible, key.removeprefix(IMPORT)))]
        if key not in definition.received:
            return [key] if key.startswith(GLOBAL) else []
        body: Any = definition.received[key].body
        if body.slot is not None:
            _, path, step = body.slot
            value = dict(parts.slots_of(definition.parts[path])).get(step, ABSENT)
            value = value if value is ABSENT else parts.value_to_send(definition.parts[path], step, value)
            return self._take_slot(definition, path, step, value)
        # What is left is an input. It goes as a value if this process has it as an object, or else as it came.
        renamed = self._input_key(definition, key.removeprefix(INPUT).partition(":")[2])  # a copy has other serials
        if key in definition.seen or body.member is not None:
            value = definition.seen[key] if key in definition.seen else owner.input_value(key)
            self._take_value(renamed, f"what `{definition.name}` was defined with", value, definition)
        else:
            self.nodes[renamed] = self._pass_on(definition, key)
        return [renamed]


def repeatable_serial(definition: Definition) -> int:
    """Return a number for a definition that is the same in the notebook's next kernel: the digest of its statement.

    If the same statement has run again since, and so made another object, the older one gets a number of its own.
    """
    recipe, owner = definition.recipe, definition.owner
    _, latest_serial = owner.latest_runs[recipe.digest]
    if latest_serial == recipe.serial:
        return recipe.digest
    return xxhash.xxh64_intdigest(f"{recipe.digest} {owner.session} {recipe.serial}".encode()) >> 2
