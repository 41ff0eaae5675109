"""Takes the notebook's state at one moment: every definition and value that some tasks can reach."""

from __future__ import annotations

import builtins
import sys
import threading
import time
from collections.abc import Iterable, Iterator, MutableMapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nbsafe.analysis.bytecode import Usage, names_in_text
from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import loading
from nbsafe.pickling.values import Call, Packed, is_bare_marker
from nbsafe.sending.record import Live
from nbsafe.sending.versions import Version, Versions
from nbsafe.wire import records
from nbsafe.wire.payload import LARGE, Payload
from nbsafe.wire.records import CONTEXT, DEFINITION, GLOBAL, INPUT, POOL, SLOT, Blob, Node, Value

if TYPE_CHECKING:
    from nbsafe.sending.origin import Origin

_IMPORT = CONTEXT + "import "


class Taken:
    """A value as it was when the capture reached it."""

    def __init__(self, label: str, value: object, packed: Packed, version: Version) -> None:
        self.label, self.value, self.packed, self.version = label, value, packed, version


class Capture:
    def __init__(self, origin: Origin, route: str) -> None:
        self.origin, self.route = origin, route
        self.is_local = route == POOL  # so that large values can go through temporary files
        self.nodes: dict[str, Node] = {}  # a value's blob is filled in when it goes into a cargo
        self.taken: dict[str, Taken] = {}
        self.keeps: list[object] = []  # what must outlive the tasks: temporary files, and definitions
        self._definitions: dict[str, Definition] = {}
        self._cargoes: dict[tuple[str, ...], tuple[tuple[Any, ...], dict[int, object]]] = {}
        self._lock = threading.RLock()
        self._always = self._keys_for_every_task()

    @property
    def has_leaves(self) -> bool:
        """Whether it holds objects that only the library's own pickler can send."""
        return any(each.packed.leaves or each.packed.startup_leaves for each in list(self.taken.values()))

    def cargo(self, roots: tuple[str, ...]) -> tuple[Any, ...]:
        if roots not in self._cargoes:
            with self._lock:
                self._cargoes[roots] = self._load(self.reach([*roots, *self._always]))
        cargo, startup_leaves = self._cargoes[roots]
        if startup_leaves and _is_starting_a_process():
            return (*cargo[:-1], {**cargo[-1], **startup_leaves})
        return cargo

    def reach(self, roots: Iterable[str]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        pending = list(roots)
        while pending:
            key = pending.pop()
            if key not in found and (node := self.node(key)) is not None:
                found[key] = node
                pending += node.needs + node.reaches
        return found

    def node(self, key: str) -> Node | None:
        if key not in self.nodes:
            if key.startswith(GLOBAL):
                started = time.perf_counter()
                self._take_global(key, key[len(GLOBAL) :])
                if self.route != records.PLAIN:
                    self.origin.costs.add(key[len(GLOBAL) :], time.perf_counter() - started)
            elif key.startswith(DEFINITION):
                definition = self._definitions.get(key) or self.origin.definitions.get(int(key[len(DEFINITION) :]))
                if definition is not None:
                    self._take_definition(definition)
            elif key.startswith(_IMPORT):
                self._take_context(key, loading.import_if_possible, key[len(_IMPORT) :])
        return self.nodes.get(key)

    def _keys_for_every_task(self) -> list[str]:
        origin = self.origin
        keys = [definition.key for definition in [*origin.setups, *origin.everywhere.values()]]
        residents = [each for route, found in list(origin.residents.values()) if route == self.route for each in found]
        keys += sorted(map(self._meet, residents))
        keys += [GLOBAL + name for name in sorted(origin.large_names) if name not in origin.namespace]
        if self.route == POOL:
            keys.append(self._take_context(CONTEXT + "path", loading.follow_import_path, tuple(map(str, sys.path))))
            if directory := origin.note_directory():
                earlier = tuple(origin.directories)
                keys.append(self._take_context(CONTEXT + "cwd", loading.follow_directory, directory, earlier))
        return keys

    def _take_context(self, key: str, function: object, *arguments: object) -> str:
        last = self.origin.versions.latest.get(key)
        is_same = last is not None and last.reusable is not None and last.keeps == arguments
        packed = last.reusable if last and last.reusable and is_same else self._pack(Call(function, *arguments))
        version = self._take(key, key, None, packed.snapshot(key), self.origin.versions)
        version.reusable, version.keeps = packed, arguments
        return key

    def _take_global(self, key: str, name: str) -> None:
        origin = self.origin
        value = origin.namespace.get(name, ABSENT)
        if origin.is_own_in_workers(name):
            return
        origin.setups.release(name)
        if value is ABSENT:
            if key in origin.versions.latest or not hasattr(builtins, name):
                self._take_absence(key, origin.versions, Value(None))
            return
        source = origin.import_source(name, value)
        if source and _is_librarys_table(value):
            packed = self._pack(
                Call(loading.import_table, *source, _plain_entries(value) if self.route == POOL else {})
            )
        else:
            packed = self._pack_or_reuse(key, value, origin.versions)
        if source and (packed.error or is_bare_marker(value)):
            packed = self._pack(Call(loading.import_name, *source))
        if self._take(key, f"the global `{name}`", value, packed, origin.versions).is_large:
            origin.large_names.add(name)

    def _take_definition(self, definition: Definition) -> None:
        record = definition.record
        assert record is not None
        self.keeps.append(definition)
        needs = [self._meet(registrant) for registrant in record.registrants.values()]
        version = " ".join([*needs, str(record.clearings)])
        reaches = self.keys_read_by(record.usage)
        inputs: dict[str | int, Blob | str] = {}
        for name, given in record.inputs.items():
            label = f"what `{definition.name}` was defined with"
            if isinstance(given, Live):
                inputs[name] = key = f"{INPUT}{definition.recipe.serial}:{name}"
                value = given.get()
                self._take(key, label, value, self._pack(value), record.versions)
                needs.append(key)
            else:
                inputs[name] = given.blob(label)
                needs += map(self._meet, given.needs.values())
                reaches += self._keys_read_by_functions_in(given)
            if isinstance(name, str) and isinstance(module := self.origin.namespace.get(name), ModuleType):
                reaches += self._submodule_keys(module, record.usage.attributes)
        reaches += self._take_state(definition)
        reaches += self._subclass_keys(definition)
        reaches += [records.definition_key(serial) for serial in definition.recipe.inner.values()]
        recipe = definition.recipe._replace(inputs=inputs)
        self.nodes[definition.key] = Node(
            version, len(record.registrants) + record.clearings, _unique(needs), _unique(reaches), recipe
        )

    def _take_state(self, definition: Definition) -> Iterator[str]:
        assert definition.record is not None
        versions, serial = definition.record.versions, definition.recipe.serial
        for (path, step), value, is_original in definition.record.state():
            spelling = parts.label_of(path, step)
            key = f"{SLOT}{serial}{spelling}"
            body = Value(None, slot=(serial, path, step))
            if value is ABSENT:
                self._take_absence(key, versions, body, (definition.key,))
            elif not (packed := self._pack_or_reuse(key, value, versions)).error or not is_original:
                self._take(key, f"`{definition.name}{spelling}`", value, packed, versions, body)
            else:
                continue  # a lock, say: the worker has made its own
            yield key

    def _subclass_keys(self, definition: Definition) -> Iterator[str]:
        """They go along for `__subclasses__()`. Those that were redefined stay behind."""
        subclasses: list[type] = type.__subclasses__(definition.obj) if isinstance(definition.obj, type) else []
        for subclass in subclasses:
            found = registry.definition_of(subclass)
            if found and found.owner is self.origin and found.is_current:
                yield self._meet(found)
            elif self.origin.lists_subclasses and self.origin.namespace.get(subclass.__name__) is subclass:
                yield GLOBAL + subclass.__name__  # from an unmarked cell

    def keys_read_by(self, usage: Usage) -> list[str]:
        namespace = self.origin.namespace
        keys = [GLOBAL + name for name in usage.reads]
        for name in usage.reads:
            if isinstance(module := namespace.get(name), ModuleType):
                keys += self._submodule_keys(module, usage.attributes)
            elif type(text := namespace.get(name)) is str:
                keys += [GLOBAL + named for named in names_in_text(text, usage.attributes)]
        if usage.computes_names:  # whatever is cheap to send, as there is no telling which name it will want
            keys += [GLOBAL + name for name, value in list(namespace.items()) if self._may_be_wanted(name, value)]
        return keys

    def _may_be_wanted(self, name: str, value: object) -> bool:
        is_light = _cannot_change(value) and sys.getsizeof(value) < LARGE and not name.startswith("_")
        return registry.is_portable(value) or (is_light and self.route != records.PLAIN)

    def _keys_read_by_functions_in(self, packed: Packed) -> list[str]:
        return [key for usage in packed.usages for key in self.keys_read_by(usage)]

    def _submodule_keys(self, module: ModuleType, attributes: frozenset[str]) -> list[str]:
        """Importing a package does not import the submodules that the kernel happens to have."""
        package = str(vars(module).get("__name__"))
        names = {name for name in self.origin.submodules if name.startswith(package + ".")}
        parents = [package] if "__path__" in vars(module) else []
        for parent in parents:
            children = [name for attribute in attributes if (name := f"{parent}.{attribute}") in sys.modules]
            names.update(children)
            parents += children
        return [_IMPORT + name for name in sorted(names)]

    def _meet(self, definition: Definition) -> str:
        self._definitions[definition.key] = definition
        return definition.key

    def _pack(self, value: object) -> Packed:
        packed = Packed(value, self.origin, local=self.is_local)
        if packed.error and (own := self.origin.setups.resources()):
            return Packed(value, self.origin, local=self.is_local, own=own)
        return packed

    def _pack_or_reuse(self, key: str, value: object, versions: Versions) -> Packed:
        last = versions.latest.get(key)
        return last.reusable if last and last.reusable and last.is_of(value) else self._pack(value)

    def _take(
        self, key: str, label: str, value: object, packed: Packed, versions: Versions, body: Value | None = None
    ) -> Version:
        body = body or Value(None)
        is_made_afresh = body.slot is not None and body.slot[2][0] == parts.DISPATCH
        version = versions.observe(key, value, packed, by_content=is_made_afresh)
        if packed.size < LARGE and _cannot_change(value):
            version.reusable = packed.snapshot(label)
        needs = [
            *map(self._meet, packed.needs.values()),
            *([records.definition_key(body.slot[0])] if body.slot else []),
        ]
        body = Value(None, (), body.slot, bool(packed.usages), packed.is_shared_memory)
        reaches = _unique(self._keys_read_by_functions_in(packed))
        self.nodes[key] = Node(version.text, version.since, _unique(needs), reaches, body)
        self.taken[key] = Taken(label, value, packed, version)
        return version

    def _take_absence(self, key: str, versions: Versions, body: Value, needs: tuple[str, ...] = ()) -> None:
        version = versions.observe(key, ABSENT, None)
        self.nodes[key] = Node(version.text, version.since, needs, (), body)

    def _load(self, nodes: dict[str, Node]) -> tuple[tuple[Any, ...], dict[int, object]]:
        taken = {key: self.taken[key] for key in nodes if key in self.taken}
        blobs: dict[str, tuple[Blob, tuple[str, ...]]] = {}
        # An input stands alone: it is loaded before its definition, which the others may need.
        for group in _groups({key: each.packed for key, each in taken.items() if not key.startswith(INPUT)}):
            together = self._pack(tuple(taken[key].value for key in group))
            blobs.update(dict.fromkeys(group, (together.blob(taken[group[0]].label), group)))
        leaves: dict[int, object] = {}
        startup_leaves: dict[int, object] = {}
        for key, each in taken.items():
            blob, group = blobs.get(key) or (each.packed.blob(each.label), ())
            node = nodes[key]
            assert isinstance(node.body, Value)
            nodes[key] = Node(*node[:-1], Value(blob, group, *node.body[2:]))
            leaves.update(each.packed.leaves)
            startup_leaves.update(each.packed.startup_leaves)
            if isinstance(blob.data, Payload) and blob.data.path is not None:
                each.version.keeps = blob.data
        manifest, payloads = records.encode(nodes, self._always)
        self.keeps += payloads
        return (self.route, manifest, payloads, leaves), startup_leaves


def _groups(packs: dict[str, Packed]) -> list[tuple[str, ...]]:
    """The sets of values that share an object, and so must be pickled together."""
    candidates = [key for key, packed in packs.items() if packed.may_share_objects]
    if len(candidates) < 2:
        return []
    groups = {key: {key} for key in candidates}
    holders: dict[int, str] = {}
    for key in candidates:
        objects = packs[key].mutable_objects
        for other in {holders[identity] for identity in objects.keys() & holders.keys()}:
            merged = groups[key] | groups[other]
            groups.update(dict.fromkeys(merged, merged))
        holders.update(dict.fromkeys(objects, key))
    return sorted({tuple(sorted(group)) for group in groups.values() if len(group) > 1})


def _unique(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(keys))


def _cannot_change(value: object) -> bool:
    is_imported = isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value
    return type(value) in parts.ATOMS or is_imported or registry.is_portable(value)


def _is_librarys_table(value: object) -> bool:
    """Such as `rcParams` or `environ`. The library would not see what a task wrote to a copy."""
    return issubclass(type(value), MutableMapping) and type(value).__module__ not in ("builtins", "collections")


def _plain_entries(table: Any) -> dict[object, object]:
    entries = dict.items(table) if isinstance(table, dict) else table.items()  # reading `rcParams` has side effects
    return {key: value for key, value in entries if parts.is_plain_data(value)}


def _is_starting_a_process() -> bool:
    contexts = (sys.modules.get(f"{package}.context") for package in ("multiprocessing", "multiprocess"))
    return any(context is not None and context.get_spawning_popen() is not None for context in contexts)
