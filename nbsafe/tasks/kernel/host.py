"""What tasks need of the kernel from `%load_ext` on. The rest is imported with the first adapter."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks.kernel.audience import hook_streams
from nbsafe.tasks.kernel.readings import Reader
from nbsafe.tasks.worker import inheritance

if TYPE_CHECKING:
    from nbsafe.tasks.kernel.mailbox import Mailbox

_FORK_PATIENCE = 2  # seconds


class Host(ProcessState):
    """It outlives `%reload_ext`, as warm workers do."""

    def __init__(self) -> None:
        self.shell: Any = None  # None while nbsafe is not loaded
        self.revision = 0  # counts cells, and the changes to `shell` and `forwards_output`
        self.forwards_output = True
        self.reader = Reader()
        self.mailbox: Mailbox | None = None
        self.output_lock = threading.RLock()
        self.ordered_pools: weakref.WeakSet[object] = weakref.WeakSet()  # their workers keep a task's settings
        self._forks: list[bool] = []
        self._forked_filters: dict[int, object] = {}  # a worker names them by address, which no other may take

    def install(self, patches: Patches, shell: Any) -> None:
        self.shell = shell
        self.revision += 1
        self.reader.install(patches)
        patches.when_imported("ipykernel.iostream", partial(hook_streams, patches))
        patches.at_fork(self._before_fork, self._after_fork, inheritance.note)
        patches.on_undo(self._stand_down)

    def _stand_down(self) -> None:
        mailbox, self.shell, self.mailbox = self.mailbox, None, None
        self.revision += 1
        if mailbox is not None:
            mailbox.close()

    def _before_fork(self) -> None:
        """In the middle of a delivery, a child would inherit the lock of ipykernel's stream, and hang at its print."""
        self._forked_filters.update({id(each): each for each in inheritance.of_loggers("filters")})
        self._forks.append(self.output_lock.acquire(timeout=_FORK_PATIENCE))

    def _after_fork(self) -> None:
        if self._forks and self._forks.pop():
            self.output_lock.release()


def catch_up() -> None:
    """Adapters call this before they hand over a worker's answer, so that the task's output comes first."""
    if (mailbox := Host.here().mailbox) is not None:
        mailbox.catch_up()
