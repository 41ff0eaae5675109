"""The seam to the adapters: what a call takes when it is made."""

from __future__ import annotations

import itertools
import sys
import weakref
from functools import partial
from typing import Any

from nbsafe.runtime.faults import surviving
from nbsafe.runtime.patches import Patches
from nbsafe.runtime.state import ProcessState
from nbsafe.tasks.kernel import notices
from nbsafe.tasks.kernel.audience import Audience, figure_options, hook_streams
from nbsafe.tasks.kernel.changes import Ledger
from nbsafe.tasks.kernel.delivery import Delivery
from nbsafe.tasks.kernel.failures import Failures
from nbsafe.tasks.kernel.mailbox import Mailbox
from nbsafe.tasks.kernel.readings import Reader, Reading
from nbsafe.tasks.kernel.settings_files import SettingsFiles
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.worker import inheritance
from nbsafe.tasks.worker.running import Stage
from nbsafe.wire.route import Route

_FORK_PATIENCE = 2  # seconds
MANY_TASKS = 100  # after these, it pays to prepare for more of the same


class Dispatcher(ProcessState):
    """The kernel's side of every task. It outlives `%reload_ext`, as warm workers do."""

    def __init__(self) -> None:
        self.shell: Any = None  # None while nbsafe is not loaded
        self.forwards_output = True
        self.reader, self.ledger, self.failures = Reader(), Ledger(), Failures()
        self.delivery = Delivery(self.failures)
        self.mailbox: Mailbox | None = None
        self.settings_files = SettingsFiles()
        self.ordered_pools: weakref.WeakSet[object] = weakref.WeakSet()  # their workers keep a task's settings
        self.audience_numbers = itertools.count()
        self._latest: tuple[tuple[object, ...], Moment | None] = (), None
        self._forks: list[bool] = []

    def install(self, patches: Patches, shell: Any) -> None:
        self.shell, Stage.here().is_kernel = shell, True
        self.reader.install(patches)
        patches.when_imported("ipykernel.iostream", partial(hook_streams, patches))
        patches.at_fork(self._before_fork, self._after_fork, inheritance.note)
        patches.on_undo(self._stand_down)

    def _stand_down(self) -> None:
        mailbox, self.shell, self.mailbox, self._latest = self.mailbox, None, None, ((), None)
        if mailbox is not None:
            mailbox.close()

    def _before_fork(self) -> None:
        """In the middle of a delivery, a child would inherit the lock of ipykernel's stream, and hang at its print."""
        self._forks.append(self.delivery.lock.acquire(timeout=_FORK_PATIENCE))

    def _after_fork(self) -> None:
        if self._forks and self._forks.pop():
            self.delivery.lock.release()

    def now(self) -> Moment | None:
        """Call this on the thread that makes the call. It takes a few microseconds if nothing has changed."""
        shell = self.shell
        if shell is None:
            return None
        reading = self.reader.read()
        request = getattr(shell, "parent_header", None)
        place = (request, shell.execution_count, sys.stdout, sys.stderr, shell.display_pub, self.forwards_output)
        earlier, moment = self._latest
        if moment is None or place != earlier:
            moment = Moment(self, reading, Audience(next(self.audience_numbers), shell))
        elif reading is not moment.reading:
            moment = Moment(self, reading, moment.audience)
        else:
            return moment
        self._latest = place, moment
        return moment

    def mailbox_folder(self) -> str:
        """Empty if there is no room for one, and workers then print as they do without nbsafe."""
        old = self.mailbox
        if self.shell is not None and (old is None or not old.is_intact()):
            with self.delivery.lock:
                try:
                    if self.mailbox is old:
                        self.mailbox = Mailbox(self.delivery.deliver, self.delivery.lock)
                except OSError:
                    return ""
            if old is not None:
                old.close()
        return self.mailbox.folder if self.mailbox else ""


class Moment:
    """The settings and the audience of a call. Calls share one until either changes."""

    def __init__(self, dispatcher: Dispatcher, reading: Reading, audience: Audience) -> None:
        self.dispatcher, self.reading, self.audience = dispatcher, reading, audience
        self._forwards_output, self._figures = dispatcher.forwards_output, figure_options()
        self._orders: dict[int, _Issued] = {}  # by pool

    def orders(self, pool: object, *, topic: str = "", is_local: bool = True) -> bytes:
        """The packed `Orders`. Workers answer on Dask's `topic`, if there is one, and else through the mailbox."""
        issued = self._orders.get(id(pool))
        if issued is None or issued.pool() is not pool or issued.version != self.dispatcher.ledger.version:
            issued = self._issue(pool, topic, is_local)
        issued.uses += 1
        if issued.uses == MANY_TASKS and not topic:
            issued.data = self.dispatcher.settings_files.shortened(issued.orders).packed()
        return issued.data

    def _issue(self, pool: object, topic: str, is_local: bool) -> _Issued:
        dispatcher, ledger = self.dispatcher, self.dispatcher.ledger
        version = ledger.version
        dispatcher.delivery.expect(self.audience)
        for name in dispatcher.reader.unreadable():
            notices.setting_stays(name, "", "nbsafe cannot read them from this version of the library")
        beginnings = ledger.beginnings(pool, self.reading)
        orders = Orders(
            ledger.changes(self.reading, beginnings, is_local=is_local),
            beginnings.is_customised,
            topic or dispatcher.mailbox_folder(),
            self.audience.number,
            self.audience.cell,
            self._forwards_output,
            self._figures,
            sys.modules["IPython"].version_info >= (8, 16),
        )
        dispatcher.ordered_pools.add(pool)
        if len(self._orders) > 16:
            self._orders.clear()
        issued = self._orders[id(pool)] = _Issued(pool, version, orders)
        return issued


class _Issued:
    """One pool's orders, which hold for one version of the ledger."""

    def __init__(self, pool: object, version: int, orders: Orders) -> None:
        self.pool, self.version, self.orders = weakref.ref(pool), version, orders
        self.data, self.uses = orders.packed(), 0


def catch_up() -> None:
    """Adapters call this before they hand over a worker's answer, so that the task's output comes first."""
    if (mailbox := Dispatcher.here().mailbox) is not None:
        mailbox.catch_up()


def note_start(route: Route, *, has_initializer: bool) -> None:
    """Adapters call this before a process starts, as it may inherit settings that the kernel later undoes."""
    dispatcher = Dispatcher.here()
    if dispatcher.shell is not None:
        with surviving("noting the settings that a worker inherits"):
            dispatcher.ledger.note_start(dispatcher.reader.read(), route, has_initializer=has_initializer)
