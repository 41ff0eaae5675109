"""The start of a task in a pool's worker, and the arguments that it shares with its globals."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

from nbsafe.definitions import registry
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.resolving import replica_of
from nbsafe.snapshot.records import PLAIN, Snapshot


def load_task(data: bytes) -> object:
    """A task that goes many times, which need not be loaded again unless something else has arrived in between."""
    task = state.last_task.get(data)
    if task is None:
        begin_task()
        task = pickle.loads(zlib.decompress(data))[0]
        state.last_task.clear()
        state.last_task[data] = task
    return task


def begin_task() -> None:
    """What the last task did to an argument must not stay in the global that holds it."""
    state.is_in_task = True
    for replica in registry.replicas.values():
        while isinstance(replica, Replica) and replica.lent:
            group, obj, signature = replica.lent.pop()
            if group in replica.groups and _signature(obj, replica) != signature:
                replica.drop(replica.table.with_holders([group]))


def find_shared_arguments(session: str, shared: list[tuple[Any, str, int, bytes]]) -> list[object]:
    """The worker's own objects. One that a task has changed is loaded again first, with its group."""
    snapshots = list({id(fields): Snapshot(*fields) for fields, *_ in shared}.values())
    with state.lock:
        replica = replica_of(session, snapshots[0])
        found = _members(replica, snapshots, shared)
        signatures = [_signature(obj, replica) for obj in found]
        expected = [replica.signatures.get((group, label), signature) for _, group, label, signature in shared]
        if changed := [
            each[1] for each, here, there in zip(shared, signatures, expected, strict=True) if here != there
        ]:
            replica.drop(replica.table.with_holders(changed))
            found = _members(replica, snapshots, shared)
            signatures = [_signature(obj, replica) for obj in found]
            replica.signatures = {key: each for key, each in replica.signatures.items() if key[0] in replica.groups}
            replica.signatures.update({each[1:3]: here for each, here in zip(shared, signatures, strict=True)})
        if replica.in_place:
            replica.lent += zip((each[1] for each in shared), found, signatures, strict=True)
    return found


def _members(replica: Replica, snapshots: list[Snapshot], shared: list[tuple[Any, str, int, bytes]]) -> list[object]:
    groups = {group for _, group, *_ in shared}
    for snapshot in snapshots:
        replica.receive(snapshot, keep_newer=False, wanted=groups)
    if not groups <= replica.groups.keys():
        raise NotPortableError("an argument is part of a global that could not be loaded in this process")
    return [replica.groups[group].find(label) for _, group, label, _ in shared]


def _signature(obj: object, replica: Replica) -> bytes:
    from nbsafe.snapshot.pickling.contents import signature_of

    return signature_of(obj, replica.session, PLAIN)
