"""Has classes see the values of a task's own call."""

import contextlib
import pickle

from nbsafe.snapshot.records import Snapshot


@contextlib.contextmanager
def values_of_call(data, *, may_wait):
    from nbsafe.snapshot.receiving.threads import Turn

    conflicts = []
    snapshots = [(session, Snapshot(*fields)) for session, fields in pickle.loads(data)]
    with Turn(None, snapshots, may_wait=may_wait, report=conflicts.extend):
        yield conflicts
