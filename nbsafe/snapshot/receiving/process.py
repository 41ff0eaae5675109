"""The state of a process that receives snapshots, and the hooks with which it can send portable things on or back."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from nbsafe.definitions import registry
from nbsafe.hooks import upcalls
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.pickling import by_value, class_tracking, messages, shared_globals

if TYPE_CHECKING:
    from nbsafe.snapshot.receiving.replica import Replica


class Receiving(ProcessState):
    """What this process keeps about the snapshots that it has received. There is one: `state`, below.

    The main replica of each notebook is in `registry.replicas`, where the sending side looks for it.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while any replica changes
        self.branches: dict[str, Replica] = {}  # by session: the replica with views, for functions that may wait
        self.opened: list[weakref.ref[Replica]] = []  # the replicas of cloudpickle's bytes, the one last used first
        self.has_had_a_task = False  # a pool has given this process a task
        self.copies_globals = False  # and its library would have given that task a copy of the globals
        self.after_task: list[Callable[[], object]] = []  # to be called before the next one is loaded
        self.around_task: AbstractContextManager[None] | None = None  # for the one that has just been loaded
        self._patches: Patches | None = None

    def after_fork(self) -> None:
        self.lock, self.after_task, self.copies_globals = threading.RLock(), [], False

    def main_replicas(self) -> list[Replica]:
        return cast("list[Replica]", list(registry.replicas.values()))

    def prepare(self) -> None:
        """Install the hooks with which this process pickles portable things, in results or for workers of its own.

        They stay for as long as the process lives, and a second call does nothing. A kernel, and so a fork of one, has
        its own.
        """
        if self._patches is not None or registry.origins:
            return
        patches = self._patches = Patches()
        patches.when_imported("numba", lambda _: upcalls.install_numba(patches))
        for name in ("multiprocessing.reduction", "multiprocess.reduction"):
            patches.when_imported(name, lambda found: by_value.extend(patches, found.ForkingPickler))
        messages.announce_other_messages(patches)
        class_tracking.share_with_joblib(patches)
        shared_globals.install(patches)
        upcalls.install_file_hooks(patches)


state = Receiving.here()
