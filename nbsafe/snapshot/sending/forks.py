"""What a forked worker has inherited, so that the kernel need not pickle it and the worker need not load it.

That saves time, and it keeps what no pickle could carry, such as a lock or a C library. But the notebook may change a
value after the fork, and then the worker must get the new one. There are two ways to know that it has not:

- In the kernel, `forking` puts the values that the pool is likely to need into groups just before the fork. A later
  snapshot leaves out the pickle of each such group that is unchanged.
- Any other value is pickled, with its members' addresses and a signature. In the worker, `Inheritance` looks for the
  same objects in its own memory, and uses those if the signatures agree. It cannot if an initializer has changed them.
"""

from __future__ import annotations

import ast
import contextlib
from _thread import get_ident
from array import array
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.graphs import in_dependency_order, reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.records import CONTEXT, DEFINITION, FORK, GLOBAL, GROUP, Node, Value
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.builder import Builder, resets_in
from nbsafe.snapshot.sending.groups import ChangeCheck, signature_in_memory
from nbsafe.snapshot.sending.origin import Origin, kernels, origin_for
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.sending.versions import Versions

_PATIENCE = 2  # seconds
# How many objects are searched for portable code: in each variable that the cell names, and in what a process is given.
_GLANCE, _LOOK = 500, 10_000


class Inherited:
    """Nodes that a process has without loading them, with their objects."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.groups: dict[str, Members] = {}
        self.definitions: list[Definition] = []
        self.leaves: dict[int, object] = {}  # by address: the objects that no pickle can replace


class _ForkedPool:
    """What the kernel remembers of a pool that forks."""

    def __init__(self, keys: frozenset[str]) -> None:
        self.keys = keys  # of the groups that all its workers were forked with
        self.leaves: dict[int, object] = {}  # held, so that nothing else gets their addresses
        # A pool starts its workers one after another. They share what was noted for the first.
        self.occasion: object = None
        self.inherited: dict[str, Inherited] = {}


class _Forks(InheritedState):
    """This module's state. Through it a forked child learns what it has inherited.

    The parent puts that in `forking` just before the fork. The child wakes with a copy, and keeps its own thread's.
    """

    def __init__(self) -> None:
        self.pools: WeakKeys[_ForkedPool] = WeakKeys()
        self.forking: dict[int, dict[str, Inherited]] = {}  # by the thread that is forking, then by session
        self.at_fork: dict[str, Inherited] = {}  # in a forked process, by session

    def after_fork(self) -> None:
        self.at_fork, self.forking, self.pools = self.forking.get(get_ident(), {}), {}, WeakKeys()


# In the kernel.


@contextlib.contextmanager
def forking(pool: object, *objects: object, replaces_workers: bool = False) -> Iterator[None]:
    """Note, around a fork, the values that these objects and the running cell are likely to send.

    `pool` is None for a single process. A pool that `replaces_workers` will fork more of them at times unknown, so its
    snapshots can leave nothing out.
    """
    state = _Forks.here()
    with surviving("preparing a fork"):
        for origin in kernels():
            for container in list(origin.imports.containers.values()):
                container.note_keys()
        state.forking[get_ident()] = _prepare(pool, objects, replaces_workers) if registry.any_portable() else {}
    try:
        yield
    finally:
        state.forking.pop(get_ident(), None)


def expect(pool: object, *objects: object) -> None:
    """Note what a pool's workers will inherit, as `forking` does, when the fork comes later.

    This is for an executor, which forks its workers just after its first task's snapshot has been taken.
    """
    with forking(pool, *objects):
        pass


def inherited_by(pool: object) -> frozenset[str]:
    """Return the keys of the groups that every worker of this pool has."""
    found = None if pool is None else _Forks.here().pools.get(pool)
    return frozenset() if found is None else found.keys


def release() -> None:
    """After each cell: let go of the values that were noted for its pools."""
    for _, pool in _Forks.here().pools.items():
        pool.occasion, pool.inherited = None, {}


def _prepare(pool: object, objects: tuple[object, ...], replaces_workers: bool) -> dict[str, Inherited]:
    """Return what the next forked process will inherit from each notebook, and remember that for its pool."""
    pools = _Forks.here().pools
    known = None if pool is None else pools.get(pool)
    occasion = (get_ident(), [(origin.revision, id(origin.running_cell)) for origin in kernels()])
    if known is not None and known.occasion == occasion:
        return known.inherited
    inherited = {origin.session: _note(origin, objects, is_pool=pool is not None) for origin in kernels()}
    if pool is not None:
        # Any worker may get any task, so a group can be left out only if it was there at every one of the pool's forks.
        keys = frozenset(() if replaces_workers else (key for each in inherited.values() for key in each.groups))
        known = pools[pool] = known or _ForkedPool(keys)
        known.keys &= keys
        known.occasion, known.inherited = occasion, inherited
        for each in inherited.values():
            known.leaves.update(each.leaves)
    return inherited


def _note(origin: Origin, objects: tuple[object, ...], *, is_pool: bool) -> Inherited:
    """Put a notebook's likely values into groups, or check those that are there. Nothing is pickled."""
    roots = _likely_roots(origin, objects, is_pool=is_pool)
    kept = snapshots.snapshots_of(origin)
    # Another thread may hold the lock while it runs a reducer of the user's, which is starting this very process.
    if not roots or not kept.lock.acquire(timeout=-1 if is_pool else _PATIENCE):
        return Inherited()
    try:
        return _inherited(*kept.without_pickling(roots))
    finally:
        kept.lock.release()


def _likely_roots(origin: Origin, objects: tuple[object, ...], *, is_pool: bool) -> list[Root]:
    """Guess what tasks will reach, from `objects` and, for a pool, from the names in the running cell.

    A pool is made before its first `map`, but usually in the same cell. A value that is missed here is pickled, and
    `Inheritance` looks for it in the worker.
    """
    cell = ast.walk(origin.running_cell) if origin.running_cell and is_pool else ()
    names = dict.fromkeys(node.id for node in cell if isinstance(node, ast.Name))
    searches = [search([each], limit=_LOOK) for each in objects]
    searches += [search([origin.namespace.get(name)], limit=_GLANCE) for name in names]
    roots: list[Root] = [each for found in searches for each in found.definitions if each.owner is origin]
    functions = [each for found in searches for each in found.functions]
    functions += [each for each in objects if type(each) is FunctionType and each.__globals__ is origin.namespace]
    return roots + [GLOBAL + name for function in functions for name in usage_of(function.__code__).reads]


def _inherited(builder: Builder, nodes: dict[str, Node]) -> Inherited:
    """Pair the nodes with their objects. A worker must still run set-up cells, and load what holds their resources."""
    setups = {each.key for each in builder.definitions if each.kind == "setup"}
    inherited = Inherited()
    inherited.definitions = [each for each in builder.definitions if each.kind != "setup"]
    inherited.nodes = {key: node for key, node in nodes.items() if not key.startswith(CONTEXT) and key not in setups}
    for group in builder.groups():
        if setups.isdisjoint(nodes[group.key].reaches):
            labels, objects = group.in_order()
            numbers = range(len(objects)) if labels is None else memoryview(labels).cast("I")
            inherited.groups[group.key] = Members(numbers, objects)
            inherited.leaves.update(group.irreplaceable())
        else:
            del inherited.nodes[group.key]
    return inherited


# In a forked worker.


class Inheritance:
    """Finds which of the nodes that a forked worker is sent it has already, as the very same objects."""

    def __init__(self, owner: Owner) -> None:
        self.at_fork = _Forks.here().at_fork.pop(owner.session, Inherited())
        self._origin = origin_for(owner)
        self._definitions = dict(owner.definitions.items())  # held, or a later task might find one gone
        self._met = set(self.at_fork.nodes)
        self._own_groups = set(self.at_fork.groups)

    def match(self, nodes: dict[str, Node], held: Callable[[str], Members | None]) -> Inherited:
        """Return what this process inherited for those of the nodes that have not arrived before.

        It builds nodes from its own namespace, as the kernel would. One that differs from what was sent keeps its own
        version, so the replica will replace it. `held` gives the members of a group that the replica has.
        """
        keys = [key for key in nodes if key not in self._met and not key.startswith((CONTEXT, GROUP))]
        self._met.update(keys)
        found = Inherited()
        if not keys:
            return found
        definitions = [self._definitions.get(records.serial_in(key)) for key in keys if key.startswith(DEFINITION)]
        found.definitions = [each for each in definitions if each and each.kind != "setup"]
        # Build this process's own nodes for the same keys, without pickling their groups, and compare the groups first.
        versions = Versions(FORK)
        builder = Builder(self._origin, FORK, versions, ChangeCheck(self._origin.session, FORK))
        builder.reach([*found.definitions, *(key for key in keys if key.startswith(GLOBAL))], follow=False)
        own = builder.nodes(inherited=None, follow=False)
        missing = {key: node for key, node in records.closure(keys, nodes).items() if key.startswith(GROUP)}
        self._own_groups.update(key for key in missing if not self._own_groups.isdisjoint(records.lineage(key)))
        self._match_groups({key: node for key, node in missing.items() if not held(key)}, builder, found)

        # A group's key, and so the version of a value in it, differs from one process to the next. So a value takes
        # the version that was sent if it is the very member that the node names, and has not been reset since.
        for key in filter(own.__contains__, keys):
            sent, version = nodes[key], own[key].version
            if key in builder.values and resets_in(sent.version) == resets_in(version):
                value = builder.values[key].version.value
                if isinstance(sent.body, Value) and sent.body.member:
                    group_key, label = sent.body.member
                    members = found.groups.get(group_key) or held(group_key)
                    version = sent.version if members and members.find(label) is value else version
                for group in reachable(versions.groups.of([value]), lambda group: group.lower):
                    found.leaves.update(group.irreplaceable())
            found.nodes[key] = sent._replace(version=version)
        return found

    def _match_groups(self, groups: dict[str, Node], builder: Builder, found: Inherited) -> None:
        """Add to `found` those of the sent groups that this process has inherited.

        A group is inherited if all that it links to are, and its members are at their addresses, unchanged. An address
        is only looked up among the objects that `builder` has reached, so a stale one does no harm.
        """
        objects: dict[int, Any] = {key: obj for group in builder.groups() for key, obj in group.members.items()}
        for key in in_dependency_order(groups, lambda key: filter(groups.__contains__, groups[key].needs)):
            node = groups[key]
            assert isinstance(node.body, Value)
            lower = [need for need in node.needs if need.startswith(GROUP)]
            if node.body.at_fork is None or not self._own_groups.issuperset(lower):
                continue
            places, signature = node.body.at_fork
            middle = len(places) // 3 * 2  # eight bytes for each address, and then four for each label
            addresses, labels = array("Q", places[:middle]), array("I", places[middle:])
            if all(map(objects.__contains__, addresses)):
                members = list(map(objects.__getitem__, addresses))
                if signature_in_memory(members, builder.reader) == signature:
                    found.groups[key], found.nodes[key] = Members(labels, members), node
                    self._own_groups.add(key)
