"""Chooses the snapshot that goes with a portable object, by what its pickle is for."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Owner, Receiver
from nbsafe.hooks import stack
from nbsafe.hooks.state import PROCESS
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import CLUSTER, FORMAT, FORWARDED, MESSAGE, PLAIN, Path, Snapshot
from nbsafe.snapshot.sending import saving, snapshots
from nbsafe.snapshot.sending.origin import Origin, origin_for
from nbsafe.snapshot.sending.plain import plain_reference
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.snapshots import Taken
from nbsafe.snapshot.sending.submission import globals_read_by

Fields = tuple[Any, ...]
_EACH_LOAD = OnLoad(set)  # a pickler writes it once, and each load of that pickle then makes one new set


def refer_to_part(definition: Definition, path: Path) -> Fields:
    """The arguments of `restore_name` or `restore_object`."""
    owner = definition.owner
    if current.is_announced() or not isinstance(owner, Origin) or owner.pid != PROCESS.pid:
        snapshot = _snapshot(owner, (definition,), definition.namespace, definition.name)
        if snapshot is None or snapshot[0] != PLAIN:
            return FORMAT, definition.reference(path)[:-2], snapshot
        return FORMAT, tuple(plain_reference(definition, path)), snapshot, _EACH_LOAD
    taken = _plain(owner, (definition,), definition.name)
    if (key := (path, stack.copies_globals())) not in taken.references:  # a loop may pickle many small objects
        taken.references[key] = tuple(plain_reference(definition, path))
    return FORMAT, taken.references[key], taken.fields(), _EACH_LOAD


def refer_to_namespace(function: FunctionType) -> Fields:
    """The arguments of `restore_namespace`."""
    owner = registry.owner_of(function.__globals__)
    assert owner is not None
    snapshot = _snapshot(owner, globals_read_by(function), function.__globals__, "")
    if snapshot is None or snapshot[0] != PLAIN:
        return FORMAT, owner.session, snapshot
    return FORMAT, owner.notebook, snapshot, _EACH_LOAD, owner.session


def _snapshot(owner: Owner, roots: tuple[Root, ...], namespace: dict[str, Any], name: str) -> Fields | None:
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
    if thread.notes is not None and thread.notes.delivery != PLAIN:  # inside a value of another notebook
        return _whole(snapshots.take(origin, thread.notes.delivery, roots).snapshot)
    if submission is not None and thread.notes is None:
        fields: Fields = submission.taken_for(origin, roots).fields()
        return fields
    if is_message and thread.is_for_cluster and thread.notes is None:  # scattered, or passed on by a local scheduler
        return FORWARDED, *snapshots.take(origin, CLUSTER, roots).fields()[1:]
    if is_message and thread.is_on_network and thread.notes is None:
        return _whole(snapshots.take(origin, MESSAGE, roots).snapshot)
    if is_message and thread.notes is None:
        taken = snapshots.take(origin, MESSAGE, roots)
        if thread.never_blocks and not taken.has_large_bytes:
            return taken.fields()
        snapshot, thread.is_filling_a_pipe = Snapshot(*taken.fields()), not thread.never_blocks
        return _for_one_message(snapshot if thread.never_blocks else snapshot._replace(table=taken.table_in_file()))
    return _plain(origin, roots, name).fields()


def _plain(origin: Origin, roots: tuple[Root, ...], name: str) -> Taken:
    taken = snapshots.take(origin, PLAIN, roots)
    saving.mention_if_saved(taken.data_names, name)
    return taken


def _for_one_message(snapshot: Snapshot) -> Fields:
    table = spool.for_one_message(snapshot.table) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return snapshot.delivery, table, tuple(map(spool.for_one_message, snapshot.large)), snapshot.leaves


def _whole(snapshot: Snapshot) -> Fields:
    table = bytes(snapshot.table.read()) if isinstance(snapshot.table, LargeBytes) else snapshot.table
    return snapshot.delivery, table, tuple(large.whole() for large in snapshot.large), snapshot.leaves
