"""In a worker: sees what a task has written to the notebook's values, and undoes it.

joblib and Dask pickle an unmarked function with a copy of its globals, so each task starts from the kernel's values:

    def revenue(markup):
        df["price"] *= markup    # the next task must not see this

A replica keeps its values from one task to the next, which is what makes large ones cheap. So it notes their contents
before a task and compares them after, in the way that the kernel looks for its own changes. A group that differs is
loaded again from its pickle. One that does not stays the same objects, and a cache that holds them stays right.

Where looking would cost more than loading, a group is loaded again without a look: after a task has written to it once,
and if it is mostly large arrays, which are only mapped again.

What an initializer made, and a container that a class's body made, is put back in place instead. Three things are left
as the task made them: an attribute added to a class, a name that a cached function binds, and shared memory.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import global_use
from nbsafe.graphs import reachable
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.contents import Walk, by_type
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.records import GLOBAL, GROUP, POOL, SLOT, Node, Path, Recipe, Step, Value

_WORTH_MAPPING_AGAIN = 4 * 1024 * 1024  # bytes; a new mapping has to fault its pages in again
_HASHED_PER_LOADED = 64  # about so many bytes of an array are hashed in the time that one byte of a pickle is loaded
_CONTAINERS = (collections.OrderedDict, dict, set, list, collections.deque, bytearray)
_REBINDABLE = (parts.VARIABLE, parts.CELL, parts.DEFAULT, parts.KEYWORD)


class Checkpoint:
    """The contents of some objects, and of all that they hold, at one time.

    By itself it can only tell whether they have changed since. After `save_copies` it can put them back too.
    """

    def __init__(self, roots: Collection[Any], session: str, outside: Collection[int] = ()) -> None:
        """It does not cover the objects whose ids are in `outside`."""
        self._session = session
        walk = Walk(list(roots), Reader(session, POOL), [outside] if outside else ())
        self.objects, self._contents = walk.members | walk.internals, walk.contents()
        self._restorers: list[Callable[[], object]] = []

    def save_copies(self) -> None:
        """Make it possible to put the objects back in place, where loading them again would cost or lose too much."""
        by_kind = by_type(self.objects.values()).items()
        self._restorers = [restorer for kind, alike in by_kind for restorer in _restorers_for(kind, alike)]

    def is_unchanged(self) -> bool:
        return self._contents.is_current(Reader(self._session, POOL))

    def restore(self) -> bool:
        """Put back what has copies. Return whether all is then as it was: an object written in C may not be.

        Without `save_copies` it does nothing, and returns False.
        """
        for restorer in self._restorers:
            with contextlib.suppress(Exception):  # such as an array that has another shape by now
                restorer()
        return bool(self._restorers) and self.is_unchanged()


def _restorers_for(kind: type, objects: list[Any]) -> Iterator[Callable[[], object]]:
    """Yield calls that put back one side of some objects of one type: their items, attributes, slots or array data.

    The copies are shallow, since what the objects hold gets restorers of its own.
    """
    if issubclass(kind, type | FunctionType):
        return
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        yield _refiller(base, objects)
    if kind is not base:
        yield _refiller(dict, [each for each in map(parts.own_variables, objects) if type(each) is dict])
    members = [member for cls in kind.__mro__ if "__slots__" in vars(cls) for member in vars(cls).values()]
    for slot, obj in itertools.product([each for each in members if type(each) is MemberDescriptorType], objects):
        with contextlib.suppress(AttributeError):  # it is empty
            yield functools.partial(slot.__set__, obj, slot.__get__(obj))
    for array in objects if arrays.is_array_type(kind) else ():
        if not arrays.shares_memory(array):  # what a task writes to shared memory is meant to last
            yield functools.partial(array.__setitem__, ..., array.copy())


def _refiller(base: Any, containers: list[Any]) -> Callable[[], None]:
    """Return a call that gives some containers their present items again, in place.

    It calls the methods of the built-in type `base`, so that no method of a subclass runs.
    """
    is_dict = issubclass(base, dict)
    items = [tuple(base.__iter__(each)) for each in containers]
    values = [tuple(base.values(each)) for each in containers] if is_dict else []

    def refill() -> None:
        for position, container in enumerate(containers):
            base.clear(container)
            if is_dict:  # `OrderedDict.update` would call a subclass's `__setitem__`
                for key, value in zip(items[position], values[position], strict=True):
                    base.__setitem__(container, key, value)
            else:
                (base.update if base is set else base.extend)(container, items[position])

    return refill


class _Watched(NamedTuple):
    members: Members
    checkpoint: Checkpoint


class Writes:
    """Finds and undoes what tasks write in one replica.

    Call `watch` with each snapshot that a task brings, and `undo` once its result has been pickled: in a pool, that is
    as the next task is loaded. There are three kinds of write:

        global count; count += 1    a name: the namespace is compared with `replica.expected`, and put back
        Model.scale = 2             an attribute, default or closure variable: it is set to its old object
        rows.append(1)              a group's contents: they are put back from copies, or else loaded again
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._watched: dict[str, _Watched] = {}  # by group; they serve for many tasks
        self._written: set[str] = set()  # groups that some task has changed
        self._in_use: set[str] = set()  # the groups that the present task can reach
        self._lent_names: set[str] = set()  # that are bound for the present task alone
        self._lasting_names: set[str] = set()  # that its cached functions bind
        self._attributes: dict[tuple[Definition, Path], dict[Step, object]] = {}  # of each part, before the task
        self._own_containers: list[Checkpoint] = []

    def keep_initializers_work(self) -> None:
        """Have tasks start from the groups as they are now, before the first one.

        A pool's initializer may have filled a global in place, as with `CACHE.update(load())`. The kernel's pickle
        lacks that, so these groups get copies, from which they are put back.
        """
        for key in self._replica.groups:
            self._watch_group(key, self._replica.nodes).save_copies()

    def watch(self, nodes: Mapping[str, Node], but: Collection[str] = ()) -> None:
        """Note the state of all that these nodes reach, which the replica has just caught up with.

        The groups in `but` are left out, so what is written to them stays.
        """
        replica = self._replica
        if replica.expected is None:
            replica.expected = dict(replica.namespace)
        self._forget_dropped_groups()
        groups = [key for key in nodes if key in replica.groups and key not in but]
        self._in_use.update(groups)
        if unwatched := [key for key in groups if key not in self._watched]:
            # These get no checkpoint, and nor do the groups that hold them. `undo` unloads them without a look.
            reloaded = [key for key in unwatched if key in self._written or self._is_mostly_mapped(key, nodes[key])]
            for key in set(unwatched).difference(reachable(reloaded, self._groups_holding)):
                self._watch_group(key, nodes)
        for node in nodes.values():
            if isinstance(node.body, Recipe):
                self._watch_attributes(node.body.serial, ())
            elif node.body.slot is not None:
                self._watch_attributes(node.body.slot.serial, node.body.slot.path)

    def _forget_dropped_groups(self) -> None:
        groups = self._replica.groups
        self._watched = {key: each for key, each in self._watched.items() if groups.get(key) is each.members}
        self._written.intersection_update(self._replica.nodes)

    def _is_mostly_mapped(self, key: str, group: Node) -> bool:
        """Whether it is mostly arrays in a file, which is mapped again sooner than it could be hashed."""
        if not (self._replica.groups[key].is_mapped and isinstance(group.body, Value) and group.body.pickled):
            return False
        stream, *buffers = group.body.pickled.sizes
        return sum(buffers) >= max(_WORTH_MAPPING_AGAIN, _HASHED_PER_LOADED * stream)

    def _groups_holding(self, key: str) -> list[str]:
        return [holder for holder in self._replica.table.holders_of(key) if holder.startswith(GROUP)]

    def _watch_group(self, key: str, nodes: Mapping[str, Node]) -> Checkpoint:
        """Make a checkpoint of one group, without the objects of the groups that it links to.

        Its members are walked again, since a `__setstate__` may have made other objects out of them.
        """
        groups = self._replica.groups
        linked = [groups[need] for need in nodes[key].needs if need in groups and groups[need] is not groups[key]]
        outside = {id(obj) for members in linked for obj in members.objects}
        checkpoint = Checkpoint(groups[key].objects, self._replica.session, outside)
        self._watched[key] = _Watched(groups[key], checkpoint)
        return checkpoint

    def _watch_attributes(self, serial: int, path: Path) -> None:
        """Note the attributes, defaults and closure of one part of a definition, such as a class or a method."""
        replica = self._replica
        definition = replica.definitions.get(serial)
        if definition is None or definition.namespace is not replica.namespace or path not in definition.parts:
            return  # it is borrowed, or it is a set-up cell or a registration
        if (definition, path) in self._attributes:
            return
        before = self._attributes[definition, path] = _attributes_of(definition, path, replica)
        self._lasting_names.update(_bound_by_cache(definition.parts[path]))
        # A container that a class's body made, and that the kernel has not changed since, is in no group.
        for step, value in before.items() if definition.kind == "class" else ():
            if type(value) in _CONTAINERS and _key_of(definition, path, step) not in replica.nodes:
                self._own_containers.append(Checkpoint([value], replica.session))
                self._own_containers[-1].save_copies()

    def changed_groups(self) -> list[Members]:
        """Return the groups that have been written to, and undo nothing. Each is looked at once after `watch`."""
        self._forget_dropped_groups()
        in_use, self._in_use = self._in_use & self._watched.keys(), set()
        self._written.update(key for key in in_use if not self._watched[key].checkpoint.is_unchanged())
        self._attributes, self._own_containers = {}, []
        return [self._watched[key].members for key in self._written if key in self._watched]

    def has_changed(self, keys: Collection[str]) -> bool:
        """Whether the present task has rebound one of these globals, or it or an earlier one has changed a group."""
        now, before = self._replica.namespace, self._replica.expected or {}
        names = [key.removeprefix(GLOBAL) for key in keys if key.startswith(GLOBAL)]
        if any(now.get(name) is not before.get(name) for name in names) or not self._written.isdisjoint(keys):
            return True
        return not all(self._watched[key].checkpoint.is_unchanged() for key in keys if key in self._watched)

    def sharing_memory_among(self, objects: Mapping[int, Any]) -> list[Any]:
        """Return those of `objects`, by id, that are in the task's groups or share their arrays' or tensors' memory."""
        spans = arrays.spans_among(objects)
        found: set[int] = set()
        for key in self._in_use & self._replica.groups.keys():
            members = self._replica.groups[key].objects
            own = self._watched[key].checkpoint.objects if key in self._watched else {id(obj): obj for obj in members}
            found.update(filter(own.__contains__, objects))
            found.update(arrays.overlapping(spans, arrays.spans_among(own).values()) if spans else ())
        return [objects[key] for key in found]

    def bind_for_task(self, names: dict[str, Any]) -> None:
        """Bind globals that `undo` will take back, and not count as the task's writes."""
        self._replica.namespace.update(names)
        self._lent_names.update(names)

    def give_up_groups(self) -> None:
        """Leave the present task's groups to something that outlives it, such as its result. The next loads others."""
        self._replica.unload(self._in_use)

    def undo(self) -> set[str]:
        """Undo what has been written since `watch`. Return the keys of the globals, attributes and groups concerned."""
        return {*self._undo_names(), *self._undo_attributes(), *self._undo_groups()}

    def _undo_names(self) -> list[str]:
        """Delete the globals that the task added, and put back those that it rebound or deleted. Return their keys."""
        replica = self._replica
        names, expected, replica.expected = replica.namespace, replica.expected, None
        if expected is None:
            return []
        lasting, self._lasting_names = self._lasting_names, set()
        expected.update({name: names[name] for name in lasting if name in names})
        added = names.keys() - expected.keys()
        rebound = {name: value for name, value in expected.items() if names.get(name, ABSENT) is not value}
        for name in added:
            del names[name]
        names.update(rebound)
        lent, self._lent_names = self._lent_names, set()
        return [f"{GLOBAL}{name}" for name in {*added, *rebound} - lent]

    def _undo_attributes(self) -> Iterator[str]:
        """Put back the attributes, defaults and closure variables that the task rebound.

        It yields the keys of those that the kernel sent. What a task adds to a class stays, as it does unmarked:
        cloudpickle only sets what it brings.
        """
        watched, self._attributes = self._attributes, {}
        for (definition, path), before in watched.items():
            part, after = definition.parts[path], _attributes_of(definition, path, self._replica)
            for step in {*before, *after} if type(part) is FunctionType else before:
                if after.get(step, ABSENT) is not before.get(step, ABSENT):
                    parts.set_slot(part, step, before.get(step, ABSENT))
                    if (key := _key_of(definition, path, step)) in self._replica.nodes:
                        self._replica.unload([key])  # on Dask, a snapshot may have set it meanwhile
                        yield key
        while self._own_containers:
            if not (checkpoint := self._own_containers.pop()).is_unchanged():
                checkpoint.restore()

    def _undo_groups(self) -> set[str]:
        """Restore or unload the groups that the task changed or may have. Return those known to be written to."""
        replica = self._replica
        in_use, self._in_use = self._in_use, set()
        changed = {key for key in in_use if key in self._watched and not self._watched[key].checkpoint.is_unchanged()}
        self._written.update(key for key in changed if not self._watched[key].checkpoint.restore())
        stale = {key for key in in_use if key in self._written or key not in self._watched}
        # A part that the kernel split off after this task's snapshot was reached through the whole.
        others = replica.groups.keys() - in_use if stale else ()
        replica.unload([*stale, *(key for key in others if not stale.isdisjoint(records.lineage(key)))])
        return changed | (stale & self._written)


def of(replica: Replica) -> Writes:
    """Return a replica's `Writes`, making it at the first use."""
    if replica.writes is None:
        replica.writes = Writes(replica)
    writes: Writes = replica.writes
    return writes


def _bound_by_cache(part: object) -> Collection[str]:
    """Return the globals that a `functools.cache` function binds. It will not run again, so they must last.

    @functools.cache
    def load():
        global model
        model = read_model()    # were this undone, the next task's `load()` would not bind it again
    """
    function = parts.own_variables(part).get("__wrapped__") if hasattr(type(part), "cache_info") else None
    return global_use(function.__code__).assigned if type(function) is FunctionType else ()


def _key_of(definition: Definition, path: Path, step: Step) -> str:
    return f"{SLOT}{definition.recipe.serial}{parts.label_of(path, step)}"


def _attributes_of(definition: Definition, path: Path, replica: Replica) -> dict[Step, object]:
    """Return what a task could rebind on a part. That leaves out the bookkeeping of a library."""
    part = definition.parts[path]
    found = {step: value for step, value in parts.slots_of(part) if step[0] in _REBINDABLE}
    if type(part) is FunctionType:
        return found

    def is_the_users(step: Step) -> bool:
        is_in_source = isinstance(part, type) and not step[1].endswith("_") and step[1] in definition.source
        return is_in_source or _key_of(definition, path, step) in replica.nodes

    return {step: value for step, value in found.items() if is_the_users(step)}
