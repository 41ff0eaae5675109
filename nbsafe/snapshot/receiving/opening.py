"""Opens a plain pickle: a saved file, or bytes that came by a way that nbsafe does not know.

A process that has the definition as its own keeps that, and its own globals. Anywhere else the pickle gets a replica
that agrees with all its values. So each file keeps its own, and files that agree share their classes.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from nbsafe.definitions import modules, registry
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.hooks import upcalls
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import records, tables
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica, table_key
from nbsafe.snapshot.receiving.restoration import raise_if_failed
from nbsafe.snapshot.records import Node, Recipe, Reference, Snapshot, definition_key

_COMPARING = surviving("comparing a saved file with the notebook")


def open_definition(target: Reference, snapshot: Snapshot, load: set[int] | None) -> Definition:
    own = _own(target, snapshot) if registry.origins or registry.replicas or target.made_as else None
    if own is not None and load is not None and registry.origins:
        # One load has one class of each kind, whichever part of it named that class first.
        for each in state.opened:
            if (replica := each()) and id(replica) in load and (met := replica.definitions.get(target.serial)):
                own = met
                break
        load.add(id(own))
    if own is not None:
        return own
    with state.lock:
        replica = _receive(target.session, snapshot, load, definition_key(target.serial), is_class=target.is_class)
        definition = replica.definitions.get(target.serial)
    assert definition is not None
    return definition


def open_namespace(notebook: str, snapshot: Snapshot, load: set[int] | None, made_in: str) -> dict[str, Any]:
    own = registry.replicas.get(made_in) or registry.origins.get(made_in)
    if own is not None and load is not None and getattr(own, "in_place", True) and state.is_in_task:
        return own.namespace
    with state.lock:
        return _receive(notebook, snapshot, load, "", is_class=False).view


def _own(target: Reference, snapshot: Snapshot) -> Definition | None:
    for kernel in () if target.made_as else registry.kernels():
        if (latest := kernel.latest_run(target.serial)) and latest.is_current and target.path in latest.parts:
            return _compared(latest, snapshot)
    session, serial = target.made_as or (target.session, target.serial)  # format 1 had the real ones
    makers = [
        registry.kernel_of(session),
        registry.replicas.get(session),
        registry.origins.get(session),
        replica_named(session),
    ]
    made = next((found for maker in makers if maker and (found := maker.definitions.get(serial))), None)
    is_worker = made is not None and not registry.kernel_of(session)
    if made is not None and (is_worker or made.is_current or not target.is_current):
        return made if target.made_as else _compared(made, snapshot)
    same = [found for owner in _own_notebooks() if (found := _same_statement(owner, target))]
    if not registry.kernels():
        # Unmarked, a name finds the function that a fork inherited, with its locks and what an initializer has set.
        inherited = () if target.is_copy else registry.origins.values()
        return next((each for each in same if target.is_class or each.owner in inherited), None)
    if current := next((each for each in same if each.is_current), None):
        return _compared(current, snapshot)
    for kernel in registry.kernels() if target.is_class and target.is_current else ():
        with _COMPARING:
            if twin := upcalls.same_class_in(kernel, target, snapshot):
                return twin  # type: ignore[no-any-return]
        if isinstance(kernel.namespace.get(target.name), type):
            from nbsafe.diagnostics import notices

            notices.older_class(target.name)
    return made or next(iter(same), None)


def _own_notebooks() -> list[Owner]:
    return [
        *registry.replicas.values(),
        *registry.origins.values(),
    ]


def _same_statement(owner: Owner, target: Reference) -> Definition | None:
    """The same cell has run here, perhaps after a restart: it is the notebook's class, as it would be unmarked."""
    found = owner.latest_run(target.serial)
    if found is None and (published := modules.published(target.module, target.name)):
        found = published[0] if published[0].owner is owner and not target.made_as and published[0].is_current else None
    return found if found is not None and target.path in found.parts else None


def _compared(own: Definition, snapshot: Snapshot) -> Definition:
    if registry.kernel_of(own.owner.session):
        with _COMPARING:
            upcalls.mention_other_values(own, snapshot)
    return own


def replica_named(session: str) -> Replica | None:
    return next((replica for each in state.opened if (replica := each()) and replica.session == session), None)


def _receive(notebook: str, snapshot: Snapshot, load: set[int] | None, key: str, *, is_class: bool) -> Replica:
    state.prepare()
    alive = [replica for each in state.opened if (replica := each())]
    siblings = [replica for replica in alive if replica.notebook == notebook and replica.pid == PROCESS.pid]
    nodes = tables.decode(snapshot)[0]
    agreeing = (each for each in siblings if table_key(snapshot) in each.current or _agrees(each, nodes))
    replica = next(agreeing, None) or Replica(os.urandom(8).hex(), in_place=False)
    replica.notebook = notebook
    state.opened = [weakref.ref(each) for each in dict.fromkeys([replica, *alive])]

    def lend(recipe: Recipe) -> Definition | None:
        for owner in _own_notebooks():
            if (own := owner.latest_run(recipe.digest)) and (recipe.kind == "setup" or own.is_current):
                return own
        for kernel in registry.kernels() if load else ():
            twin = registry.definition_of(kernel.namespace.get(recipe.name))
            if twin is not None and id(twin) in (load or ()) and twin.source == recipe.source:
                return twin
        reached = records.closure([definition_key(recipe.serial)], nodes)
        found = (
            each.definitions.get(recipe.serial) for each in siblings if each is not replica and _agrees(each, reached)
        )
        return next(filter(None, found), None)

    # Each load gives fresh values, as with cloudpickle: Spark's accumulators register themselves as they load.
    has_state = not is_class or any(each.startswith(records.GROUP) for each in nodes)
    afresh = load is not None and id(replica) not in load and has_state
    if load is not None:
        load.add(id(replica))
    raise_if_failed(replica.receive(snapshot, keep_newer=False, afresh=afresh, lender=lend), key)
    return replica


def _agrees(replica: Replica, nodes: dict[str, Node]) -> bool:
    held = replica.class_values.newest
    return all(held[key].version == nodes[key].version for key in nodes.keys() & held.keys())
