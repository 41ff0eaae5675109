"""Chooses the snapshot that goes with a portable object in a task or a message. It runs in the sending process.

| The sender is                          | The snapshot is                                              |
| -------------------------------------- | ------------------------------------------------------------ |
| making a call                          | the call's, taken when the user made it                      |
| writing to a queue, pipe or connection | taken now                                                    |
| a worker that answers, or Dask's       | the one that it received, since its task may have changed it |
| a forked worker that received none     | none: its readers were forked with the same objects          |
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner, Receiver
from nbsafe.hooks import upcalls
from nbsafe.snapshot import current
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import CLUSTER, FORMAT, FORWARDED, MESSAGE, PLAIN, Path, Snapshot, closure
from nbsafe.snapshot.sending.search import globals_read_by

Fields = tuple[Any, ...]


def refer_to_part(definition: Definition, path: Path) -> Fields:
    """Give the arguments of `restore_name` or `restore_object`."""
    if _reads_tasks_writes(definition):
        return tuple(upcalls.copies.refer_to_part(definition, path, "frozen"))
    return FORMAT, tuple(definition.reference(path)), _snapshot(definition.owner, (definition,), definition.namespace)


def _reads_tasks_writes(definition: Definition) -> bool:
    """Whether it is a function in a result of joblib's, and reads something that the task has changed.

        def fit(power):
            SETTINGS["power"] = power
            return make_pipeline(FunctionTransformer(features), model).fit(X, y)    # `features` reads SETTINGS

    Unmarked, it comes back with the task's copy of the globals. As the kernel's own, it would read another power.
    """
    owner: Any = definition.owner
    if getattr(owner, "writes", None) is None or owner.is_on_cluster or definition.kind != "function":
        return False
    purpose = current.purpose()
    is_answer = purpose.call is None and purpose.notes is None and not current.is_for_own_workers(purpose.message or ())
    return is_answer and bool(owner.writes.has_changed(closure([definition.key], owner.nodes)))


def refer_to_namespace(function: FunctionType) -> Fields:
    """Give the arguments of `restore_namespace`."""
    owner: Any = registry.owner_of(function.__globals__)
    return FORMAT, owner.session, _snapshot(owner, globals_read_by(function), function.__globals__)


def _snapshot(owner: Owner, roots: tuple[Any, ...], namespace: dict[str, Any]) -> Fields | None:
    """Choose a snapshot of these roots by the table above, and give its fields. None if none is to go."""
    purpose = current.purpose()
    call = purpose.call
    # Outside the kernel, a result takes no new snapshot, and nor does anything on a cluster.
    if registry.kernel_of(owner.session) is not owner:
        replica = owner if isinstance(owner, Receiver) else registry.replicas.get(owner.session)
        is_answer = call is None and purpose.message is not None and not current.is_for_own_workers(purpose.message)
        if replica is not None and (replica.is_on_cluster or (is_answer and replica.session in registry.replicas)):
            return _as_received(replica, roots, namespace)
        if is_answer and not isinstance(owner, Receiver):
            return None
    # Taking a snapshot needs thirty more files. A worker that only answers takes none, so they are imported only now.
    from nbsafe.snapshot.sending import snapshots
    from nbsafe.snapshot.sending.origin import origin_for

    origin = origin_for(owner)
    if purpose.notes is not None:  # inside a value of another notebook
        delivery = MESSAGE if purpose.notes.delivery == PLAIN else purpose.notes.delivery
        return tuple(without_files(snapshots.take(origin, delivery, roots).snapshot))
    if call is not None:
        taken = call.taken_for(origin, roots)
        return tuple(without_files(taken.snapshot) if call.route.is_on_network else taken.fields())

    # The rest belong to no call, as in `queue.put(model)`.
    if purpose.is_for_cluster:  # scattered, or passed on by a local scheduler
        return tuple(Snapshot(*snapshots.take(origin, CLUSTER, roots).fields())._replace(delivery=FORWARDED))
    taken = snapshots.take(origin, MESSAGE, roots)
    if purpose.is_on_network or purpose.message is None:
        return tuple(without_files(taken.snapshot))
    if not purpose.never_blocks:  # nobody may be reading a pipe yet, and it must not fill sooner than it would unmarked
        return _with_own_files(taken.with_table_in_file())
    return _with_own_files(Snapshot(*taken.fields())) if taken.has_large_bytes else taken.fields()


def _as_received(replica: Receiver, roots: tuple[Any, ...], namespace: dict[str, Any]) -> Fields | None:
    """Give the snapshot in which these roots reached this process, to pass on. None if the replica has none."""
    forwarded = replica.forward(tuple(root if isinstance(root, str) else root.key for root in roots), namespace)
    if forwarded is None:
        return None
    if (call := current.purpose().call) is not None:
        return tuple(without_files(forwarded._replace(delivery=call.delivery)))
    return tuple(without_files(forwarded)) if current.purpose().message is None else _with_own_files(forwarded)


def _with_own_files(snapshot: Snapshot) -> Fields:
    """Give each temporary file a second name, which keeps it until this message has been read."""
    table = spool.for_one_message(snapshot.table) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return tuple(snapshot._replace(table=table, large=tuple(map(spool.for_one_message, snapshot.large))))


def without_files(snapshot: Snapshot) -> Snapshot:
    """Put the bytes themselves in place of each temporary file, for a reader that may not be able to open one."""
    table = bytes(snapshot.table.read()) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return snapshot._replace(table=table, large=tuple(large.whole() for large in snapshot.large))
