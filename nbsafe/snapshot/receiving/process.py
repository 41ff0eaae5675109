"""The state of a process that receives, and the hooks with which it can send portable things onward or back."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from nbsafe.definitions import registry
from nbsafe.hooks import upcalls
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.pickling import by_value, class_tracking, messages


class Receiving(ProcessState):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_task: dict[bytes, object] = {}
        self.branches: dict[
            str, Any
        ] = {}  # by session: a replica for functions in messages that came with other values
        self.opened: list[weakref.ref[Any]] = []  # the replicas of plain pickles, the one last used first
        self.is_in_task = False  # an adapter has announced a task to this process
        self.patches: Patches | None = None

    def after_fork(self) -> None:
        self.lock, self.last_task = threading.RLock(), {}

    def prepare(self) -> None:
        """The hooks stay for as long as the process lives. A kernel has its own."""
        if self.patches is not None or registry.origins:
            return
        patches = self.patches = Patches()
        patches.when_imported("numba", lambda _: upcalls.install_numba(patches))
        for name in ("multiprocessing.reduction", "multiprocess.reduction"):
            patches.when_imported(name, lambda found: by_value.extend(patches, found.ForkingPickler))
        messages.announce_other_messages(patches)
        class_tracking.share_with_joblib(patches)
        patches.at_exit(_flush)


def _flush() -> None:
    from nbsafe.definitions import lookups

    if lookups.has_unanswered():
        upcalls.flush_saved_names()


state = Receiving.here()
