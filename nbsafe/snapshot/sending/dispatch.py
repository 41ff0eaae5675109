"""Chooses the snapshot that goes with a portable object, by what its pickle is for."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner, Receiver
from nbsafe.snapshot import current
from nbsafe.snapshot.call import globals_read_by
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import CLUSTER, FORMAT, FORWARDED, MESSAGE, PLAIN, Path, Snapshot
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import origin_for
from nbsafe.snapshot.sending.reads import Root

Fields = tuple[Any, ...]


def refer_to_part(definition: Definition, path: Path) -> Fields:
    """Give the arguments of `restore_name` or `restore_object`."""
    snapshot = _snapshot(definition.owner, (definition,), definition.namespace)
    return FORMAT, definition.reference(path)[:-2], snapshot


def refer_to_namespace(function: FunctionType) -> Fields:
    """Give the arguments of `restore_namespace`."""
    owner = registry.owner_of(function.__globals__)
    assert owner is not None
    return FORMAT, owner.session, _snapshot(owner, globals_read_by(function), function.__globals__)


def _snapshot(owner: Owner, roots: tuple[Root, ...], namespace: dict[str, Any]) -> Fields | None:
    thread, submission = current.state.thread, current.submission()
    is_kernel = registry.kernel_of(owner.session) is owner
    replica = None if is_kernel else owner if isinstance(owner, Receiver) else registry.replicas.get(owner.session)
    is_message = thread.message is not None and submission is None
    is_answer = is_message and not is_kernel and not current.is_for_own_workers(thread.message or ())
    if replica is not None and (replica.is_on_cluster or (is_answer and replica.session in registry.replicas)):
        keys = tuple(root if isinstance(root, str) else root.key for root in roots)
        forwarded = replica.forward(keys, namespace)
        if forwarded is not None and submission is not None:
            return _whole(forwarded._replace(delivery=submission.delivery))
        return forwarded and (_for_one_message(forwarded) if is_message else _whole(forwarded))
    if is_answer and not isinstance(owner, Receiver):
        return None  # this process was forked, and so were the others that might read it
    origin = origin_for(owner)
    if thread.notes is not None:  # inside a value of another notebook
        delivery = MESSAGE if thread.notes.delivery == PLAIN else thread.notes.delivery
        return _whole(snapshots.take(origin, delivery, roots).snapshot)
    if submission is not None:
        fields: Fields = submission.taken_for(origin, roots).fields()
        return fields
    if thread.is_for_cluster:  # scattered, or passed on by a local scheduler
        return FORWARDED, *snapshots.take(origin, CLUSTER, roots).fields()[1:]
    taken = snapshots.take(origin, MESSAGE, roots)
    if thread.is_on_network or not is_message:
        return _whole(taken.snapshot)
    if thread.never_blocks and not taken.has_large_bytes:
        return taken.fields()
    snapshot = Snapshot(*taken.fields())
    return _for_one_message(snapshot if thread.never_blocks else snapshot._replace(table=taken.table_in_file()))


def _for_one_message(snapshot: Snapshot) -> Fields:
    table = spool.for_one_message(snapshot.table) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return snapshot.delivery, table, tuple(map(spool.for_one_message, snapshot.large)), snapshot.leaves


def _whole(snapshot: Snapshot) -> Fields:
    table = bytes(snapshot.table.read()) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return snapshot.delivery, table, tuple(large.whole() for large in snapshot.large), snapshot.leaves
