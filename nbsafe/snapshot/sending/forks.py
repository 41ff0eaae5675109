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
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.graphs import in_dependency_order
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.records import CONTEXT, FORK, GLOBAL, GROUP, Node
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.builder import Builder
from nbsafe.snapshot.sending.changes import Versions
from nbsafe.snapshot.sending.groups import ChangeCheck, signature_in_memory
from nbsafe.snapshot.sending.origin import Origin, kernels, origin_for
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import globals_read_by, search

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


class _Forks(InheritedState):
    """This module's state. Through it a forked child learns what it has inherited.

    The parent puts that in `forking` just before the fork. The child wakes with a copy, and keeps its own thread's.
    """

    def __init__(self) -> None:
        # By pool: the keys of the groups that all its workers have; and their leaves, so that none loses its address.
        self.pools: WeakKeys[tuple[frozenset[str], dict[int, object]]] = WeakKeys()
        self.latest: tuple[object, dict[str, Inherited]] = (None, {})  # what was last noted for a pool, and when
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
    """Do the same for an executor, which forks its workers just after its first task's snapshot has been taken."""
    with forking(pool, *objects):
        pass


def inherited_by(pool: object) -> frozenset[str]:
    """Return the keys of the groups that every worker of this pool has."""
    keys, _ = _Forks.here().pools.get(pool) or (frozenset(), None)
    return keys


def stop_leaving_out(pool: object) -> None:
    """Have this pool's snapshots hold every group's pickle from now on."""
    if (known := _Forks.here().pools.get(pool)) and known[0]:
        _Forks.here().pools[pool] = frozenset(), known[1]


def release() -> None:
    """After each cell: let go of the values that were noted for its last pool, and of the pools that have gone."""
    _Forks.here().latest = None, {}
    _Forks.here().pools.items()


def _prepare(pool: object, objects: tuple[object, ...], replaces_workers: bool) -> dict[str, Inherited]:
    """Return what the next forked process will inherit from each notebook, and remember that for its pool."""
    state = _Forks.here()
    known, (noted_on, noted) = state.pools.get(pool), state.latest
    occasion = (id(pool), get_ident(), [(origin.revision, id(origin.running_cell)) for origin in kernels()])
    if known and occasion == noted_on:
        return noted  # a pool starts its workers one after another, and they share what was noted for the first
    noted = {origin.session: _note(origin, objects, is_pool=pool is not None) for origin in kernels()}
    if pool is not None:
        # Any worker may get any task, so a group can be left out only if it was there at every one of the pool's forks.
        keys = frozenset(() if replaces_workers else (key for each in noted.values() for key in each.groups))
        earlier_keys, leaves = known or (keys, {})
        leaves.update({key: leaf for each in noted.values() for key, leaf in each.leaves.items()})
        state.pools[pool], state.latest = (keys & earlier_keys, leaves), (occasion, noted)
    return noted


def _note(origin: Origin, objects: tuple[object, ...], *, is_pool: bool) -> Inherited:
    """Put a notebook's likely values into groups, or check those that are there. Nothing is pickled.

    What tasks will reach is guessed from `objects` and, for a pool, from the names in the running cell: a pool is made
    before its first `map`, but usually in the same cell. A value that is missed here is left to `Inheritance`.
    """
    cell = ast.walk(origin.running_cell) if origin.running_cell and is_pool else ()
    names = dict.fromkeys(node.id for node in cell if isinstance(node, ast.Name))
    given = [search([each], limit=_LOOK) for each in objects]
    searches = given + [search([origin.namespace.get(name)], limit=_GLANCE) for name in names]
    functions = [each for found in searches for each in found.functions]
    functions += [each for found in given for each in found.unmarked if id(each) in map(id, objects)]
    roots: list[Root] = [each for found in searches for each in found.definitions if each.owner is origin]
    roots += [key for function in functions for key in globals_read_by(function)]

    # Another thread may hold the lock while it runs a reducer of the user's, which is starting this very process.
    inherited, lock = Inherited(), snapshots.kept_for(origin).lock
    if not roots or not lock.acquire(timeout=-1 if is_pool else _PATIENCE):
        return inherited
    try:
        builder = snapshots.without_pickling(origin, roots)
        # A worker must still run the set-up cells, and load the groups that hold their resources.
        setups = {each.key for each in builder.definitions if each.kind == "setup"}
        inherited.definitions = [each for each in builder.definitions if each.kind != "setup"]
        for group in builder.watch.groups:
            if setups.isdisjoint(builder.nodes[group.key].reaches):
                inherited.groups[group.key] = group.listed
                inherited.leaves.update(group.irreplaceable())
        for key, node in builder.nodes.items():
            if key in inherited.groups or not (key in setups or key.startswith((CONTEXT, GROUP))):
                inherited.nodes[key] = node
        return inherited
    finally:
        lock.release()


# In a forked worker.


class Inheritance:
    """Finds which of the nodes that a forked worker is sent it has already, as the very same objects."""

    def __init__(self, owner: Owner) -> None:
        self.at_fork = _Forks.here().at_fork.pop(owner.session, Inherited())
        self._origin = origin_for(owner)
        # Held, or a later task might find one gone.
        self._definitions = {each.key: each for each in owner.definitions.values() if each.kind != "setup"}
        self._met = set(self.at_fork.nodes)
        self._own_groups = set(self.at_fork.groups)

    def match(self, nodes: dict[str, Any], held: Callable[[str], Members | None]) -> Inherited:
        """Return what this process inherited for those of the nodes that have not arrived before.

        It builds nodes from its own namespace, as the kernel would. One that differs from what was sent keeps its own
        version, so the replica will replace it. `held` gives the members of a group that the replica has.
        """
        keys = [key for key in nodes if key not in self._met and not key.startswith((CONTEXT, GROUP))]
        self._met.update(keys)
        found = Inherited()
        if not keys:
            return found
        found.definitions = [self._definitions[key] for key in keys if key in self._definitions]
        roots: list[Root] = [*found.definitions, *(key for key in keys if key.startswith(GLOBAL))]
        versions, check = Versions(FORK), ChangeCheck(self._origin.session, FORK)
        builder = Builder(self._origin, FORK, versions, check)
        builder.met = nodes.keys() - map(builder.key_of, roots)  # so that it reads nothing else that was sent
        builder.build(roots, inherited=None)

        # A group is inherited if all that it links to are, and its members are at their addresses, unchanged. An
        # address is only looked up among the objects that the builder has reached, so a stale one does no harm.
        objects = {key: obj for group in builder.watch.groups for key, obj in group.members.items()}
        groups = [key for key in records.closure(keys, nodes) if key.startswith(GROUP)]
        lower = {key: [need for need in nodes[key].needs if need.startswith(GROUP)] for key in groups}
        self._own_groups.update(key for key in groups if not self._own_groups.isdisjoint(records.lineage(key)))
        for key in in_dependency_order(groups, lower.__getitem__):
            if not held(key) and nodes[key].body.at_fork and self._own_groups.issuperset(lower[key]):
                places, signature = nodes[key].body.at_fork
                middle = len(places) // 3 * 2  # eight bytes for each address, and then four for each label
                members = [objects[address] for address in array("Q", places[:middle]) if address in objects]
                if 8 * len(members) == middle and signature_in_memory(members, check.reader) == signature:
                    found.groups[key], found.nodes[key] = Members(array("I", places[middle:]), members), nodes[key]
                    self._own_groups.add(key)

        # A group's key, and so the version of a value in it, differs from one process to the next. So a value takes
        # the version that was sent if it is the very member that the node names, and has not been reset since.
        for key in filter(builder.nodes.__contains__, keys):
            sent, version, own = nodes[key], builder.nodes[key].version, builder.values.get(key)
            if own and sent.body.member and sent.version.endswith(f":{own.resets}"):
                group_key, label = sent.body.member
                candidates = found.groups.get(group_key) or held(group_key)
                version = sent.version if candidates and candidates.find(label) is own.value else version
                for group in versions.groups.under([own.value]):
                    found.leaves.update(group.irreplaceable())
            found.nodes[key] = sent._replace(version=version)
        return found
