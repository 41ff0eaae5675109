"""In a worker: loads arguments that the task's globals hold too, as the very objects that those globals have here.

    def position(row):
        return next(i for i, each in enumerate(ROWS) if each is row)    # a copy of `row` would not be found

    pool.map(position, ROWS)

The kernel's side is `sending/shared_arguments.py`, which sends the place of such an object in its stead. Unmarked, an
argument is a copy, made for one task. This one is the worker's own, so two things are seen to in a pool, where writes
to globals last:

- If an earlier task has changed the object through a global, its group is loaded again first.
- What this task does to it is undone before the next.

On Dask, `threads.Turn` loads these arguments, once the task has a replica to take them from.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbsafe.errors import NotPortableError
from nbsafe.snapshot.pickling.contents import signature_of
from nbsafe.snapshot.receiving import resolving
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replay import overriding
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.writes import Checkpoint
from nbsafe.snapshot.records import PLAIN, Snapshot


class Selection(NamedTuple):
    """The objects of one group that are among a task's arguments. They are compared and undone together."""

    group: str  # its key
    labels: tuple[int, ...]

    def objects_in(self, replica: Replica) -> list[object]:
        return list(map(replica.groups[self.group].find, self.labels))


class PickleAroundShared:
    """A pickle of some arguments, with numbers in place of the shared objects and of the *leaves*.

    The leaves are all else that it holds. They are left to the library's pickler, and come beside it.
    """

    def __init__(self, session: str, data: bytes, places: list[tuple[str, int]], leaves: list[object]) -> None:
        self.session, self.data, self.leaves = session, data, leaves
        self.places = places  # of each shared object: its group and its label
        self.snapshots: list[Any] = []  # from which those groups can be loaded
        self.signatures: dict[Selection, bytes] = {}  # of the kernel's objects; empty where no write lasts

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(group for group, _ in self.places)

    def objects_in(self, replica: Replica) -> list[object]:
        """Return the replica's own objects for the shared ones, in their order."""
        if not self.groups <= replica.groups.keys():
            raise NotPortableError("an argument is part of a global that could not be loaded in this process")
        return [replica.groups[group].find(label) for group, label in self.places]

    def load(self, shared: list[object], leaves: list[object]) -> Any:
        """Unpickle the arguments around these objects. Numbers from 0 up are leaves, and from -1 down are shared."""
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.objects = [*leaves, *reversed(shared)]
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    objects: list[object]

    def persistent_load(self, number: Any) -> object:
        return self.objects[number]


class MethodOfShared(PickleAroundShared):
    """A bound method that holds a shared object, as in `client.submit(model.fit)` where the task reaches `model`.

    Dask takes only a callable as a task. `threads.Turn` puts the method itself in its place before it is called.
    """

    __name__ = "method"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        raise NotPortableError("a method of one of the notebook's objects was called outside its Dask task")


def load_in_pool(pickled: PickleAroundShared) -> Any:
    """Return a task's function and arguments, with the replica's own objects in them, as the task is unpickled."""
    with state.lock:
        replica = resolving.main_replica(pickled.session)
        objects = _catch_up(replica, pickled)
        kept = _unchanged_since_last_task(replica, pickled.signatures)
        if stale := [each for each in pickled.signatures.keys() - kept.keys() if _differs(replica, each, pickled)]:
            replica.unload(each.group for each in stale)
            objects, kept = _catch_up(replica, pickled), {}
        replica.last_shared = {each: kept.get(each) or _checkpoint_of(replica, each) for each in pickled.signatures}
        state.after_task += [functools.partial(_undo, replica, each) for each in replica.last_shared.values()]
    return pickled.load(objects, pickled.leaves)


def _catch_up(replica: Replica, pickled: PickleAroundShared) -> list[object]:
    for fields in pickled.snapshots:
        snapshot = Snapshot(*fields)
        resolving.receive_task(replica, snapshot, wanted=pickled.groups.intersection(replica.nodes_of(snapshot)))
    return pickled.objects_in(replica)


def _unchanged_since_last_task(replica: Replica, selections: Iterable[Selection]) -> dict[Selection, Checkpoint]:
    """Return the last task's checkpoints that still hold. A large table that every task is given is walked once."""
    found = {each: replica.last_shared[each] for each in selections if each in replica.last_shared}
    return {
        each: checkpoint
        for each, checkpoint in found.items()
        if all(id(obj) in checkpoint.objects for obj in each.objects_in(replica)) and checkpoint.is_unchanged()
    }


def _differs(replica: Replica, selection: Selection, pickled: PickleAroundShared) -> bool:
    """Whether a task has changed these objects since they were loaded. False if there is no signature to go by."""
    expected = pickled.signatures[selection]
    return bool(expected) and signature_of(selection.objects_in(replica), replica.session, PLAIN) != expected


def _checkpoint_of(replica: Replica, selection: Selection) -> Checkpoint:
    """Note some arguments' contents. Rows of a table get copies: loading it again for each would be quadratic."""
    checkpoint = Checkpoint(selection.objects_in(replica), replica.session)
    if len(checkpoint.objects) < len(replica.groups[selection.group].objects):
        checkpoint.save_copies()
    return checkpoint


def _undo(replica: Replica, checkpoint: Checkpoint) -> None:
    """Undo what a task did to its shared arguments. If they cannot be put back, their groups are loaded again."""
    if not (checkpoint.is_unchanged() or checkpoint.restore()):
        ids, groups = checkpoint.objects.keys(), replica.groups  # some of the objects may be in other groups
        replica.unload([key for key in groups if not ids.isdisjoint(map(id, groups[key].objects))])


def bind_for_task(work: object, session: str, mapped: dict[str, object]) -> object:
    """Have some globals name the arguments that joblib has mapped from its own files, as they do unmarked.

    joblib sends a large array as a memory map. If a global is that same array, it names the map for this one task. It
    must let go as the task ends, since joblib waits for that to delete the file. `work` is returned as it came, so
    that this call can stand in its place in the pickle.
    """
    with state.lock:
        state.around_task = overriding([resolving.main_replica(session).namespace], mapped)
    return work
