"""The seam to the adapters: what a call takes when it is made."""

from __future__ import annotations

import itertools
import sys
import weakref

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.route import Route
from nbsafe.tasks.kernel import notices, setting_code
from nbsafe.tasks.kernel.audience import Audience, figure_options
from nbsafe.tasks.kernel.changes import Ledger
from nbsafe.tasks.kernel.delivery import Delivery
from nbsafe.tasks.kernel.failures import Failures
from nbsafe.tasks.kernel.host import Host
from nbsafe.tasks.kernel.mailbox import Mailbox
from nbsafe.tasks.kernel.readings import Reading
from nbsafe.tasks.kernel.settings_files import SettingsFiles
from nbsafe.tasks.protocol import LATE_START, Orders
from nbsafe.tasks.settings import NEVER, Check
from nbsafe.tasks.worker.running import Stage

MANY_TASKS = 100  # after these, it pays to prepare for more of the same


class Dispatcher(ProcessState):
    """The kernel's side of every task. It outlives `%reload_ext`, as warm workers do."""

    def __init__(self) -> None:
        self.host, self.ledger, self.failures = Host.here(), Ledger(), Failures()
        self.delivery = Delivery(self.failures, self.ledger)
        self.settings_files = SettingsFiles()
        self.audience_numbers = itertools.count()
        self._latest: Moment | None = None

    def now(self) -> Moment | None:
        """Call this on the thread that makes the call. It takes a few microseconds if nothing has changed."""
        shell, moment = self.host.shell, self._latest
        if shell is None:
            return None
        if moment is not None and moment.is_current.holds():
            return moment
        reading, has_same_settings = self.host.reader.watch()
        if moment is None or not moment.is_same_place.holds():
            is_same_place = self._watch_place(shell)
            moment = Moment(self, reading, Audience(next(self.audience_numbers), shell), is_same_place)
        elif reading is not moment.reading or not moment.has_same_code.holds():
            moment = Moment(self, reading, moment.audience, moment.is_same_place)
        moment.is_current = Check.of_all([has_same_settings, moment.is_same_place, moment.has_same_code])
        self._latest, Stage.here().is_kernel = moment, True
        return moment

    def _watch_place(self, shell: object) -> Check:
        """A check that output still belongs where it does now."""
        of_shell = ["display_pub", "parent_header"] if hasattr(shell, "parent_header") else ["display_pub"]
        names = [(self.host, ["revision"]), (shell, of_shell), (sys, ["stdout", "stderr"])]
        return Check.of_all([Check.of_result(getattr, owner, name) for owner, its in names for name in its])

    def mailbox_folder(self) -> str:
        """Empty if there is no room for one, and workers then print as they do without nbsafe."""
        host = self.host
        old = host.mailbox
        if host.shell is not None and (old is None or not old.is_intact()):
            with host.output_lock:
                try:
                    if host.mailbox is old:
                        host.mailbox = Mailbox(self.delivery.deliver, host.output_lock)
                except OSError:
                    return ""
            if old is not None:
                old.close()
        return host.mailbox.folder if host.mailbox else ""


class Moment:
    """The settings and the audience of a call. Calls share one until either changes."""

    def __init__(self, dispatcher: Dispatcher, reading: Reading, audience: Audience, is_same_place: Check) -> None:
        self.dispatcher, self.reading, self.audience = dispatcher, reading, audience
        self.is_same_place, self.is_current = is_same_place, NEVER  # the latter checks the settings too
        self.has_same_code = Check.of_all([])
        with surviving("reading the functions among the kernel's settings"):
            self.has_same_code = setting_code.watch(reading)
        self._forwards_output, self._figures = dispatcher.host.forwards_output, figure_options()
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
        for name in dispatcher.host.reader.unreadable():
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
        dispatcher.host.ordered_pools.add(pool)
        if len(self._orders) > 16:
            self._orders.clear()
        issued = self._orders[id(pool)] = _Issued(pool, version, orders)
        return issued


class _Issued:
    """One pool's orders, which hold for one version of the ledger."""

    def __init__(self, pool: object, version: int, orders: Orders) -> None:
        self.pool, self.version, self.orders = weakref.ref(pool), version, orders
        self.data, self.uses = orders.packed(), 0


def note_start(process: object, route: Route, *, has_initializer: bool) -> None:
    """Adapters call this before a process starts, as it may inherit settings that the kernel later undoes."""
    dispatcher = Dispatcher.here()
    if dispatcher.host.shell is not None:
        with surviving("noting the settings that a worker inherits"):
            ledger, reading = dispatcher.ledger, dispatcher.host.reader.read()
            inherited = ledger.note_start(reading, route, has_initializer=has_initializer)
            if route.pool in dispatcher.host.ordered_pools and (
                late := ledger.late_start(reading, route.pool, inherited)
            ):
                setattr(process, LATE_START, late)
