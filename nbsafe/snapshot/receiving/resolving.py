"""Finds or makes the definition that a task, a message or a result names."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import modules, registry
from nbsafe.definitions.registry import Definition
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.placeholder import BrokenNamespace, broken_class
from nbsafe.snapshot.receiving import opening
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.restoration import raise_if_failed
from nbsafe.snapshot.records import (
    CLUSTER,
    FORWARDED,
    IN_PLACE,
    MESSAGE,
    PLAIN,
    TASKS,
    Recipe,
    Reference,
    Snapshot,
    definition_key,
)


def find_definition(target: Reference, snapshot: Snapshot | None, load: set[int] | None) -> object:
    """The definition, or else an object that stands in for it."""
    if snapshot is not None and snapshot.delivery == PLAIN:
        return opening.open_definition(target, snapshot, load)
    if snapshot is not None and snapshot.delivery == MESSAGE and (known := _unchanged(target, snapshot)):
        return known
    own = _in_this_kernel(target) if registry.origins else None
    try:
        if own is None:
            return replicate(target, snapshot)
        if snapshot is None or snapshot.delivery != CLUSTER or target.is_class:
            return own
        problem = ""
    except Exception as error:
        if snapshot is None or snapshot.delivery not in TASKS:
            raise
        problem = _explain(error)  # raised while unpickling, it would kill the worker and hang the pool
    finally:
        _release(snapshot)
    from nbsafe.snapshot.receiving.stand_ins import BrokenFunction, Relay

    if own is not None:
        return Relay(own, target, snapshot, replicate)
    return broken_class(target.name, problem) if target.is_class else BrokenFunction(problem, target, snapshot)


def find_namespace(session: str, snapshot: Snapshot | None, load: set[int] | None, made_in: str) -> dict[str, Any]:
    try:
        if own := registry.kernel_of(made_in or session):
            return own.namespace
        if snapshot is not None and snapshot.delivery == PLAIN:
            return opening.open_namespace(session, snapshot, load, made_in)
        with state.lock:
            replica = replica_of(session, snapshot)
            if snapshot is not None:
                replica = _for_function_in(snapshot, replica)
                keep_newer = replica.in_place and snapshot.delivery not in IN_PLACE
                raise_if_failed(replica.receive(snapshot, keep_newer=keep_newer, lender=lender_for(session)), "")
            return replica.view
    except Exception as error:
        if snapshot is None or snapshot.delivery not in TASKS:
            raise
        return BrokenNamespace(_explain(error))
    finally:
        _release(snapshot)


def _unchanged(target: Reference, snapshot: Snapshot) -> Definition | None:
    """For a stream of small messages: the replica is as this very snapshot left it, and there is no file to release."""
    replica = registry.replicas.get(target.session)
    if type(replica) is not Replica or snapshot.large or snapshot.table not in replica.current:
        return None
    return None if registry.kernel_of(target.session) else replica.definitions.get(target.serial)


def _release(snapshot: Snapshot | None) -> None:
    if snapshot is not None and snapshot.delivery in (MESSAGE, FORWARDED):
        for each in (snapshot.table, *snapshot.large):
            if isinstance(each, LargeBytes):
                each.release()


def _in_this_kernel(target: Reference) -> Definition | None:
    """A result never alters the notebook."""
    kernel = registry.kernel_of(target.session)
    if kernel is None:
        return None
    if own := kernel.definitions.get(target.serial):
        return own
    # The same cell has run again since: it is the notebook's class, as it would be unmarked.
    found = modules.published(target.module, target.name)
    is_same = found and target.path in found[0].parts and found[0].is_current and found[0].owner is kernel
    replica = registry.replicas.get(target.session)
    return found[0] if found and is_same and not (replica and target.serial in replica.definitions) else None


def replicate(target: Reference, snapshot: Snapshot | None) -> Definition:
    with state.lock:
        if (opened := opening.replica_named(target.session)) and (own := opened.definitions.get(target.serial)):
            return own  # from a file that this process opened, and back from a worker
        replica = replica_of(target.session, snapshot)
        if snapshot is not None:
            replica = replica if target.is_class else _for_function_in(snapshot, replica)
            # A result or a message may be older than the last task, and must not take the worker back in time.
            is_late = replica.in_place or (snapshot.delivery == FORWARDED and target.is_class)
            keep_newer = snapshot.delivery not in IN_PLACE and is_late
            failures = replica.receive(snapshot, keep_newer=keep_newer, lender=lender_for(target.session))
            raise_if_failed(failures, definition_key(target.serial))
        definition = replica.definitions.get(target.serial)
    if definition is None and target.session in registry.origins:
        definition = registry.origins[target.session].definitions.get(target.serial)
    if definition is None:
        raise NotPortableError(
            f"this process does not have that `{target.name}`: it has been redefined since, or no task here has used it"
        )
    return definition


def _for_function_in(snapshot: Snapshot, replica: Replica) -> Replica:
    """Messages may be read in any order, and called much later. One with other values must not change the others'."""
    if snapshot.delivery != MESSAGE or not replica.in_place or not replica.would_change(snapshot):
        return replica
    if replica.session not in state.branches:
        state.branches[replica.session] = replica.branch()
    branch: Replica = state.branches[replica.session]
    return branch


def lender_for(session: str) -> Any:
    """A second namespace in one process shares the classes of the first, and does not run its set-up cells again."""

    def lend(recipe: Recipe) -> Definition | None:
        first = registry.kernel_of(session) or (session in state.branches and registry.replicas.get(session))
        return first.definitions.get(recipe.serial) if first else None

    return lend


def replica_of(session: str, snapshot: Snapshot | None) -> Replica:
    state.last_task.clear()
    replica = registry.replicas.get(session)
    if not isinstance(replica, Replica):
        state.prepare()
        parent = (
            None if registry.kernel_of(session) else registry.origins.get(session) or opening.replica_named(session)
        )
        is_pools = snapshot is not None and snapshot.delivery in IN_PLACE and session not in registry.origins
        replica = Replica(
            session, in_place=is_pools or parent is not None, namespace=parent.namespace if parent else None
        )
        if parent is not None:
            replica.notebook = parent.notebook
            replica.adopt_from(parent)
        registry.replicas[session] = replica
    replica.is_on_cluster |= snapshot is not None and snapshot.delivery == CLUSTER
    return replica


def _explain(error: Exception) -> str:
    if isinstance(error, NotPortableError):
        return str(error)
    import traceback

    return "the notebook's code could not be loaded in this process:\n" + "".join(traceback.format_exception(error))
