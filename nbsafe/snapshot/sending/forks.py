"""What a forked worker has inherited, so that the kernel need not pickle it and the worker need not load it."""

from __future__ import annotations

import ast
import contextlib
from _thread import get_ident
from array import array
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.graphs import in_dependency_order, reachable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.records import (
    CONTEXT,
    DEFINITION,
    FORK,
    GLOBAL,
    GROUP,
    Node,
    Recipe,
    Value,
    closure,
    lineage,
    serial_in,
)
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.builder import Builder
from nbsafe.snapshot.sending.groups import ChangeCheck, signature_in_memory
from nbsafe.snapshot.sending.origin import Origin, kernels, origin_for
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.sending.versions import Versions

_PATIENCE = 2  # seconds


class Inherited:
    """Nodes that a process has without loading them, with their objects."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.groups: dict[str, Members] = {}
        self.definitions: list[Definition] = []
        self.leaves: dict[int, object] = {}  # by address: the objects that might not survive pickling


class _Pool:
    def __init__(self, keys: frozenset[str]) -> None:
        self.keys = keys  # of the groups that all its workers were forked with
        self.leaves: list[object] = []  # held, so that nothing else gets their addresses
        self.latest: tuple[object, dict[str, Inherited]] = (None, {})


class Forks(InheritedState):
    def __init__(self) -> None:
        self.pools: WeakKeys[_Pool] = WeakKeys()
        self.forking: dict[int, dict[str, Inherited]] = {}  # by thread, then by session
        self.at_fork: dict[str, Inherited] = {}

    def after_fork(self) -> None:
        self.at_fork, self.forking, self.pools = self.forking.get(get_ident(), {}), {}, WeakKeys()


def inherited_by(pool: object, origin: Origin) -> frozenset[str]:
    found = None if pool is None else Forks.here().pools.get(pool)
    return frozenset() if found is None else found.keys


@contextlib.contextmanager
def forking(pool: object, *objects: object, replaces_workers: bool = False) -> Iterator[None]:
    """Around a fork. It notes the state of what these objects, and the running cell, are likely to have sent.

    Anything else is pickled, and the worker compares for itself. It cannot do so once an initializer has run.
    """
    state = Forks.here()
    with surviving("preparing a fork"):
        for container in [each for origin in kernels() for each in list(origin.imports.containers.values())]:
            container.note_keys()
        state.forking[get_ident()] = _prepare(pool, objects, replaces_workers) if registry.any_portable() else {}
    try:
        yield
    finally:
        state.forking.pop(get_ident(), None)


def expect(pool: object, *objects: object) -> None:
    """The pool will fork its workers just after its first task's values have been taken."""
    with forking(pool, *objects):
        pass


def _prepare(pool: object, objects: tuple[object, ...], replaces_workers: bool) -> dict[str, Inherited]:
    known = None if pool is None else Forks.here().pools.get(pool)
    occasion = (get_ident(), [(origin.revision, id(origin.running_cell)) for origin in kernels()])
    if known is not None and known.latest[0] == occasion:
        return known.latest[1]  # a pool is starting its workers one after another
    inherited = {origin.session: _note(origin, objects, is_pool=pool is not None) for origin in kernels()}
    if pool is not None:
        keys = frozenset(() if replaces_workers else (key for each in inherited.values() for key in each.groups))
        known = Forks.here().pools[pool] = known or _Pool(keys)
        known.keys &= keys
        known.leaves += [leaf for each in inherited.values() for leaf in each.leaves.values()]
        known.latest = occasion, inherited
    return inherited


def release() -> None:
    """Between cells."""
    for _, pool in Forks.here().pools.items():
        pool.latest = (None, {})


def _note(origin: Origin, objects: tuple[object, ...], *, is_pool: bool) -> Inherited:
    cell = ast.walk(origin.running_cell) if origin.running_cell and is_pool else ()
    named = [origin.namespace.get(node.id) for node in cell if isinstance(node, ast.Name)]
    searches = [search(objects), *(search([each], limit=500) for each in {id(each): each for each in named}.values())]
    roots: list[Root] = [each for found in searches for each in found.definitions if each.owner is origin]
    functions = [each for found in searches for each in found.functions] + [
        each for each in objects if _is_function_of(each, origin)
    ]
    roots += [GLOBAL + name for function in functions for name in usage_of(function.__code__).reads]  # type: ignore[attr-defined]
    if not roots:
        return Inherited()
    kept = snapshots.snapshots_of(origin)
    # Another thread may be in the user's own reducer, and waiting for this very process.
    if not kept.lock.acquire(timeout=-1 if is_pool else _PATIENCE):
        return Inherited()
    try:
        origin.before_snapshot()
        with kept.survey(origin, roots) as builder:
            return _inherited(builder, builder.nodes(None))
    finally:
        kept.lock.release()


def _is_function_of(obj: object, origin: Origin) -> bool:
    return type(obj) is FunctionType and obj.__globals__ is origin.namespace


def _inherited(builder: Builder, nodes: dict[str, Node]) -> Inherited:
    """A worker still has to run the set-up cells."""
    inherited = Inherited()
    inherited.definitions = [each for each in builder.definitions if each.kind != "setup"]
    for key, node in nodes.items():
        if not key.startswith(CONTEXT) and not (isinstance(node.body, Recipe) and node.body.kind == "setup"):
            inherited.nodes[key] = node
    for group in builder.groups():
        if any(
            each.key == link
            for each in builder.definitions
            if each.kind == "setup"
            for link in nodes[group.key].reaches
        ):
            del inherited.nodes[group.key]
            continue
        labels, objects = group.in_order()
        inherited.groups[group.key] = Members(
            range(len(objects)) if labels is None else memoryview(labels).cast("I"), objects
        )
        inherited.leaves.update({id(obj): obj for obj, _ in group.contents.states})
    return inherited


class Inheritance:
    """In a forked worker: finds which of the nodes that it is sent it has already, as the very same objects."""

    def __init__(self, owner: Owner) -> None:
        self.at_fork = Forks.here().at_fork.pop(owner.session, Inherited())
        self._origin = origin_for(owner)
        self._definitions = dict(owner.definitions.items())  # held, or a later task might find one gone
        self._met = set(self.at_fork.nodes)
        self._own_groups = set(self.at_fork.groups)

    def match(self, nodes: dict[str, Node], held: Any) -> Inherited:
        """Each key is looked at once, when it first arrives. One that differs is given another version."""
        keys = [key for key in nodes if key not in self._met and not key.startswith((CONTEXT, GROUP))]
        self._met.update(keys)
        found = Inherited()
        if not keys:
            return found
        definitions = [self._definitions.get(serial_in(key)) for key in keys if key.startswith(DEFINITION)]
        found.definitions = [each for each in definitions if each and each.kind != "setup"]
        versions = Versions(FORK)
        builder = Builder(self._origin, FORK, versions, ChangeCheck(self._origin.session, FORK))
        builder.reach([*found.definitions, *(key for key in keys if key.startswith(GLOBAL))], follow=False)
        own = builder.nodes(None, follow=False)
        objects = {key: obj for group in builder.groups() for key, obj in group.members.items()}
        self._match_groups(closure(keys, nodes), objects, held, builder, found)
        for key in [key for key in keys if key in own]:
            sent, version = nodes[key], own[key].version
            is_reset = sent.version.rpartition(":")[2] != version.rpartition(":")[2]
            if isinstance(sent.body, Value) and sent.body.member and not is_reset:
                value = builder.values[key].version.value if key in builder.values else None
                members = found.groups.get(sent.body.member[0]) or held(sent.body.member[0])
                version = sent.version if members and members.find(sent.body.member[1]) is value else version
            found.nodes[key] = sent._replace(version=version)
            if key in builder.values and not is_reset:
                found.leaves.update(_leaves_under(builder.values[key].version.value, versions))
        return found

    def _match_groups(
        self, nodes: dict[str, Node], objects: dict[int, Any], held: Any, builder: Builder, found: Inherited
    ) -> None:
        waiting = {key: node for key, node in nodes.items() if key.startswith(GROUP) and not held(key)}
        self._own_groups.update(
            key for key in nodes if key.startswith(GROUP) and not self._own_groups.isdisjoint(lineage(key))
        )
        for key in in_dependency_order(waiting, lambda key: [need for need in waiting[key].needs if need in waiting]):
            body = waiting[key].body
            assert isinstance(body, Value)
            if body.at_fork is None or any(
                need.startswith(GROUP) and need not in self._own_groups for need in waiting[key].needs
            ):
                continue
            places, signature = body.at_fork
            count = len(places) // 12
            members = list(map(objects.get, array("Q", places[: 8 * count])))
            if (
                all(each is not None for each in members)
                and signature_in_memory(members, builder.moment.reader) == signature
            ):
                found.groups[key], found.nodes[key] = Members(array("I", places[8 * count :]), members), waiting[key]
                self._own_groups.add(key)


def _leaves_under(value: object, versions: Versions) -> dict[int, object]:
    groups = reachable(filter(None, [versions.groups.owners.get(id(value))]), lambda group: group.lower)
    return {id(obj): obj for group in groups for obj, _ in group.contents.states}


def inheritance_of(owner: Owner) -> Inheritance:
    return Inheritance(owner)
