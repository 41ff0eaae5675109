"""In a pool's worker: what happens between two tasks.

In `multiprocessing` and `concurrent.futures` a task's writes stay in its worker, as they do unmarked. joblib and loky
would have pickled an unmarked function with a copy of its globals, so there they are undone (see `writes`).
"""

from __future__ import annotations

from nbsafe.definitions import registry
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica


def begin_task(copies_globals: bool = False) -> None:
    """Run before a task is loaded. Only now is the last one over: its result was pickled after it returned."""
    with state.lock:
        is_first, state.is_in_task, state.copies_globals = not state.is_in_task, True, copies_globals
        while state.after_task:
            state.after_task.pop()()
        for replica in [each for each in registry.replicas.values() if isinstance(each, Replica) and each.in_place]:
            if is_first:
                replica.note_initializers_names()
            if replica.writes is not None:
                replica.writes.undo()
            elif copies_globals:
                from nbsafe.snapshot.receiving import writes  # workers of other pools are spared its imports

                writes.of(replica).keep_initializers_work()


def load_task(data: bytes) -> object:
    import pickle
    import zlib

    begin_task()
    return pickle.loads(zlib.decompress(data))[0]


def find_shared_arguments(session: str, shared: list) -> list[object]:
    from nbsafe.snapshot.receiving import shared_objects as new

    snapshots = list({id(fields): fields for fields, *_ in shared}.values())
    pickled = new.PickleAroundShared(session, snapshots, [new.SharedObject(*each[1:]) for each in shared], [], b"")
    pickled.load = lambda objects, leaves: objects
    if snapshots[0][0] != "cluster":
        return new.load_in_pool(pickled)
    replica = state.branches.get(session) or registry.replicas.get(session) or new.resolving.main_replica(session)
    for fields in snapshots:
        replica.receive(new.Snapshot(*fields), wanted=pickled.groups)
    return pickled.objects_in(replica)
