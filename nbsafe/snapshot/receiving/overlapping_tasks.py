"""Has classes see the values of a task's own call, on a worker that may have loaded later tasks since."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from nbsafe.definitions import registry
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot import tables
from nbsafe.snapshot.receiving.class_values import Claim
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.resolving import lender_for
from nbsafe.snapshot.receiving.restoration import Restoration, clear_caches
from nbsafe.snapshot.records import Node, Snapshot

# A task waits for one that needs other values, until that has run for this many seconds. The other may be waiting for
# it in turn, so it then goes ahead, and the user is told.
PATIENCE = 5


@functools.lru_cache(maxsize=1)
def _unpacked(data: bytes) -> list[tuple[str, Snapshot, dict[str, Node], Claim]]:
    unpacked = []
    for session, fields in pickle.loads(data):
        nodes, _ = tables.decode(snapshot := Snapshot(*fields))
        unpacked.append((session, snapshot, nodes, Claim(nodes)))
    return unpacked


class _Running(NamedTuple):
    session: str
    claim: Claim
    since: float


class _Turns(ProcessState):
    def __init__(self) -> None:
        self.running: list[_Running] = []
        self.one_has_ended = threading.Condition(state.lock)

    def wait_for(self, claims: list[tuple[str, Claim]], patience: float) -> list[str]:
        """Returns the names that running tasks still need at other values."""
        while True:
            found = [
                (other.since, name)
                for other in self.running
                for session, claim in claims
                for name in (claim.disagreements(other.claim) if session == other.session else ())
            ]
            if not found or (left := min(found)[0] + patience - time.monotonic()) <= 0:
                return sorted({name for _, name in found})
            self.one_has_ended.wait(left)


@contextlib.contextmanager
def values_of_call(data: bytes, *, may_wait: bool) -> Iterator[list[str]]:
    """`data` is from `Submission.snapshots_with_classes`. Gives the names that a running task needs at other values."""
    turns = _Turns.here()
    with contextlib.ExitStack() as stack:
        with state.lock:
            unpacked = _unpacked(data)
            conflicts = turns.wait_for([(each[0], each[-1]) for each in unpacked], PATIENCE if may_wait else 0)
            for session, snapshot, nodes, claim in unpacked:
                replica = registry.replicas.get(session)
                if isinstance(replica, Replica) and not replica.in_place and _classes(replica, claim):
                    stack.enter_context(_in_place(replica, snapshot, nodes, claim))
        yield conflicts


@contextlib.contextmanager
def _in_place(replica: Replica, snapshot: Snapshot, nodes: dict[str, Node], claim: Claim) -> Iterator[None]:
    turns, lender = _Turns.here(), lender_for(replica.session)
    replica.receive(snapshot, keep_newer=False, lender=lender)
    classes = _classes(replica, claim)
    has_changed = replica.class_values.take(
        claim, classes, replica.view, lambda key: Restoration(replica, nodes, snapshot, lender).needed(key)
    )
    turns.running.append(running := _Running(replica.session, claim, time.monotonic()))
    try:
        for definition in classes if has_changed else ():
            clear_caches(definition)
        yield
    finally:
        with state.lock:
            turns.running.remove(running)
            turns.one_has_ended.notify_all()
            for definition in classes if replica.class_values.release(claim) else ():
                clear_caches(definition)


def _classes(replica: Replica, claim: Claim) -> list[registry.Definition]:
    """Those that are here, but for any that were lent by another namespace."""
    found = map(replica.definitions.get, claim.classes)
    return [each for each in found if each is not None and each.namespace is replica.namespace]
