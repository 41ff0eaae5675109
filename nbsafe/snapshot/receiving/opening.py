"""Loads a copy: a pickle of cloudpickle's or dill's, which `sending/copies.py` wrote. It runs in any process.

It behaves as the same pickle would unmarked. A function is a frozen copy, with the values of its pickle. A class is the
notebook's own where that is the same class with the same values, so that `isinstance` holds. Anything else is made in
a replica that agrees with all the pickle's values: each pickle keeps its own, and those that agree share their classes.
"""

from __future__ import annotations

import builtins
import enum
import os
import sys
import weakref
from collections.abc import Callable

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.graphs import reachable
from nbsafe.hooks import upcalls
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import records, tables
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.restoration import raise_if_failed
from nbsafe.snapshot.records import GLOBAL, GROUP, Node, Recipe, Reference, Snapshot, definition_key

# One set for each load of a pickle: the ids of the replicas, and of the process's own definitions, that it has used.
Load = set[int]
_MOST_COMPARED = 64


def open_definition(target: Reference, snapshot: Snapshot, load: Load | None) -> Definition:
    """Find or make the definition that a copy names. Raise `NotPortableError` if it cannot be made.

    This process's own definition is used if it would behave as the pickled one. If not, the snapshot is opened in a
    replica, which borrows those of the process's classes that would.
    """
    load = set() if load is None else load
    nodes, key = tables.decode(snapshot)[0], definition_key(target.serial)
    recipe = nodes[key].body
    assert isinstance(recipe, Recipe)
    own = _made_here(target) or _same_statement(recipe)
    # A worker's values may differ because its task changed them, and its results are still the notebook's objects.
    is_from_kernel = target.made_as is None or registry.kernel_of(target.made_as[0]) is not None
    # A worker compares a file that a task wrote too, as the kernel does. One from Dask has keys that match none.
    is_from_task = bool(target.made_as and target.made_as[0] in registry.replicas) and target.serial == recipe.digest
    changed = _changed_keys(own, snapshot) if (is_from_kernel or is_from_task) and own is not None else set()

    def serves(definition: Definition, its_key: str) -> bool:
        """Whether the process's own definition would behave as the one in the pickle."""
        if isinstance(definition.obj, type) and issubclass(definition.obj, BaseException | enum.Enum):
            return True  # these are nothing without their identity
        return id(definition) in load or changed.isdisjoint(_carried_with(its_key, nodes, globals=target.is_copy))

    def lend(needed: Recipe) -> Definition | None:
        found = _same_statement(needed)
        return found if found and (needed.kind == "setup" or serves(found, definition_key(needed.serial))) else None

    # A function that came with a copy of its globals must keep those values, so it is never this process's own.
    is_frozen_function = target.is_copy and recipe.kind != "class"
    is_workers_function = recipe.kind != "class" and own is not None and isinstance(own.owner, Replica)
    may_be_own = not is_frozen_function and not (is_workers_function and target.made_as is None)
    if own is not None and may_be_own and target.path in own.parts and serves(own, key):
        return as_in_this_load(load, target.serial) or use_own(own, load)
    replica = open_in_replica(target.session, snapshot, load, lend, key, lacks_data=target.lacks_data)
    definition = replica.definitions.get(target.serial)
    assert definition is not None
    return definition


def _changed_keys(own: Definition, snapshot: Snapshot) -> set[str]:
    """List the nodes of a copy that differ from this process's values.

    A worker looks once for all the files that hold the same, until the kernel sends it something new. So a loop of
    loads stays quick, and what its own tasks write does not part it from the notebook's class.
    """
    owner = registry.replicas.get(own.owner.session) or own.owner
    known = {} if registry.kernel_of(owner.session) else owner.compared_copies
    if (key := (own.recipe.serial, snapshot.table)) not in known:
        if len(known) > _MOST_COMPARED:
            known.clear()
        known[key] = upcalls.copies.changed_keys(own, snapshot)
    return known[key]


def _made_here(target: Reference) -> Definition | None:
    """Find the very definition that was pickled, if this process has it. None too if the pickle does not say which."""
    if target.made_as is None:
        return None
    session, serial = target.made_as
    makers = registry.kernel_of(session), registry.replicas.get(session), registry.origins.get(session)
    found = (maker.definitions.get(serial) for maker in (*makers, replica_named(session)) if maker is not None)
    return next(filter(None, found), None)


def _same_statement(recipe: Recipe) -> Definition | None:
    """Find the last run of the same statement in this process's notebook, perhaps from after a restart."""
    for owner in [*registry.replicas.values(), *registry.origins.values()]:
        found = owner.latest_run(recipe.digest)
        if found is not None and (found.is_current or found.kind == "setup" or isinstance(owner, Replica)):
            return found
    return None


def _carried_with(key: str, nodes: dict[str, Node], *, globals: bool) -> list[str]:
    """List the nodes that an unmarked definition would take into the pickle. Plain dill takes no globals."""

    def successors(each: str) -> list[str]:
        keys = nodes[each].needs + nodes[each].reaches if each in nodes else ()
        return [other for other in keys if globals or not other.startswith(GLOBAL)]

    return reachable([key], successors)


def use_own(definition: Definition, load: Load) -> Definition:
    """Return one of this process's own definitions, and note that the rest of this load is to use it too."""
    load.add(id(definition))
    return definition


def as_in_this_load(load: Load, serial: int) -> Definition | None:
    """Return the definition that this load has opened already with that serial, or None.

    One load has one class of each kind, whichever part of the pickle named that class first.
    """
    found = (replica.definitions.get(serial) for replica in _opened() if id(replica) in load)
    return next(filter(None, found), None)


def replica_named(session: str) -> Replica | None:
    """Find an opened replica by its session. Each has a random one of its own, which is not its notebook's."""
    return next((replica for replica in _opened() if replica.session == session), None)


def _opened() -> list[Replica]:
    return [replica for reference in state.opened if (replica := reference()) is not None]


class _MainThenBuiltins(dict[str, object]):
    """Built-ins that look in `__main__` first, since that is where an unmarked function from dill finds its globals."""

    def __getitem__(self, name: str) -> object:
        main = vars(sys.modules["__main__"])
        return main[name] if name in main else super().__getitem__(name)


def open_in_replica(
    notebook: str,
    snapshot: Snapshot,
    load: Load,
    own: Callable[[Recipe], Definition | None],
    key: str = "",
    *,
    lacks_data: bool = False,
) -> Replica:
    """Make what the snapshot holds, in a replica that agrees with its values, and return that replica.

    One that an earlier pickle of the same notebook made will do, if it has none of these nodes at another version.
    `own` gives the classes and set-up cells that this process has already. Other classes may be borrowed from the
    notebook's other replicas, where those agree on all that the class reaches.

    Raises `NotPortableError` if the definition with this `key` cannot be made.
    """
    nodes = tables.decode(snapshot)[0]
    notebook += " without data" if lacks_data else ""  # so that it does not get another pickle's
    with state.lock:
        state.prepare()
        opened = _opened()
        siblings = [each for each in opened if each.notebook == notebook and each.pid == PROCESS.pid]
        replica = next((each for each in siblings if each.agrees_with(nodes)), None)
        if replica is None:
            replica = Replica(os.urandom(8).hex(), in_place=False)
            replica.notebook = notebook
            if lacks_data:
                replica.fallback = vars(sys.modules["__main__"])
                replica.namespace["__builtins__"] = replica.view["__builtins__"] = _MainThenBuiltins(vars(builtins))
        state.opened = [weakref.ref(each) for each in dict.fromkeys([replica, *opened])]

        def lend(recipe: Recipe) -> Definition | None:
            reached = records.closure([definition_key(recipe.serial)], nodes)
            lenders = (each for each in siblings if each is not replica and each.agrees_with(reached))
            return own(recipe) or next(filter(None, (each.definitions.get(recipe.serial) for each in lenders)), None)

        # Each load gives fresh values, as with cloudpickle: Spark's accumulators register themselves as they load.
        is_class = key in nodes and getattr(nodes[key].body, "kind", "") == "class"
        afresh = id(replica) not in load and (not is_class or any(each.startswith(GROUP) for each in nodes))
        load.add(id(replica))
        raise_if_failed(replica.receive(snapshot, afresh=afresh, lender=lend), key)
    return replica
