"""One parallel call, as its user sees it, however many layers of libraries it goes through."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.hooks import STALE_VALUES, Hooks
from nbsafe.libraries.listener import Follower, Objects
from nbsafe.libraries.multiprocessing import managers
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import residents
from nbsafe.snapshot.sending.submission import Sealed, Submission, Work, sealed_before
from nbsafe.tasks import chunks
from nbsafe.tasks.kernel.dispatch import MANY_TASKS, Dispatcher
from nbsafe.tasks.kernel.host import Host
from nbsafe.tasks.kernel.pools import Heading, PoolTask, Series, UnmarkedTask
from nbsafe.tasks.watched import Order, WatchedTask

STALE_SETTINGS = "workers may not have the settings that the notebook has changed"
_SENDING_SETTINGS = surviving("sending the kernel's settings", STALE_SETTINGS)
_TAKING_VALUES = surviving("taking a task's values", STALE_VALUES)


class Place(NamedTuple):
    """Where in its call the work that goes to a pool belongs."""

    shape: int = chunks.SINGLE
    first: int | None = None  # how many of the call's items come before it
    is_counted: bool = False  # it is the next piece of a `map`, so the call knows that number
    is_portable: bool = False  # the library has pickled portable code into it already


ALONE = Place()
ITEM = Place(is_counted=True)  # of a lazy map without chunks: the pool calls the function with this one argument


class Call:
    """Shared by all the tasks of one `map` or `Parallel` call: they see the same values, and the guard looks once."""

    follower: Follower | None = None  # until it has seen enough
    order: Order | None = None

    def __init__(self, route: Route) -> None:
        self.route = route
        self.submission = Submission(route)
        self.announced = False
        self.moment = Dispatcher.here().now() if route.takes_settings and any_portable() else None
        self._items_sent = self._tasks_sent = 0
        self._heading: Heading | None = None
        self._series: Series | None = None

    def announce(self, hooks: Hooks, objects: Objects) -> None:
        if not self.announced:
            self.announced = True
            if (follower := hooks.departing(self.route, objects)) is not None:
                self.follower, self.order = follower, follower.order
            managers.update_servers()

    def show(self, function: object, arguments: Iterable[object]) -> None:
        """Shows the guard the call's next task, if it has asked for that. `carry` does so by itself."""
        follower = self.follower
        if follower is not None:
            follower.size -= 1
            self.follower = follower if follower.size > 0 else None
            with surviving("checking a call's first tasks"):
                follower.see([function, *arguments])

    def take_values(self, *objects: object) -> bool:
        """Takes now what these objects read. False if they hold nothing portable."""
        with _TAKING_VALUES:
            return self.submission.capture(*objects)
        return True

    def with_shared(self, argument: object) -> object:
        with _TAKING_VALUES:
            return self.submission.with_shared(argument)
        return argument

    def with_shared_arguments(self, work: Work) -> Work:
        """For a process's target. It stays as it is unless an argument is part of its globals too."""
        with _TAKING_VALUES:
            carried = self.submission.carry(work, work[0], [*work[1], *work[2].values()]) if any_portable() else work
            return carried if getattr(carried[0], "work", None) is work else work
        return work

    def carry(self, work: Work, function: object, arguments: Iterable[object], place: Place = ALONE) -> Work:
        """What to give a pool for `work`, so that the `function` and `arguments` in it have this call's values.

        It then also runs under the kernel's settings, and talks back to the calling cell.
        """
        if self.follower is not None:
            return self._carry_followed(work, function, list(arguments), place)
        if not any_portable():
            return work
        carried = work
        with _TAKING_VALUES:  # this may run on the pool's own thread, which an exception would end
            carried = self.submission.carry(work, function, arguments)
            if carried is work:
                carried = residents.carry_along(self.submission, work)
        if (moment := self.moment) is None:
            return carried
        series = self._series
        if series is not None and carried[0] is series.task and (args := series.add(work[1], self._items_sent)):
            self._items_sent += 1
            self._tasks_sent += 1
            return series, args, work[2]
        with _SENDING_SETTINGS:
            chunk, first = (place.shape, *work), place.first
            if first is None and place.is_counted:
                first = self._items_sent
                self._items_sent += len(chunks.items_of(*chunk))
                self._tasks_sent += 1
            heading = None
            if self._tasks_sent > MANY_TASKS and type(carried[0]) is Sealed:
                heading = self._heading_for(moment.orders(self.route.pool), carried[0])
                if place.shape in (chunks.SINGLE, chunks.EXECUTOR) and self._items_sent == self._tasks_sent:
                    self._series = Series(moment, heading, place.shape, work[0])  # for the items after this one
            if carried is not work or place.is_portable:
                return PoolTask(moment, self.route, carried[0], chunk, first, heading), carried[1], carried[2]
            if self.route.pool in moment.dispatcher.host.ordered_pools:
                return UnmarkedTask(work[0]), work[1], work[2]
        return carried

    def _heading_for(self, orders: bytes, carrier: Sealed) -> Heading:
        heading = self._heading
        if heading is None or heading.orders is not orders or heading.carrier is not carrier:
            heading = self._heading = Heading(orders, self.route.call, carrier)
            self.submission.keep_file(heading.file)
        return heading

    def _carry_followed(self, work: Work, function: object, arguments: list[object], place: Place) -> Work:
        self.show(function, arguments)
        waiting, self.follower = self.follower, None
        sent, args, kwargs = self.carry(work, function, arguments, place)
        self.follower = waiting
        return sent if self.order is None else WatchedTask(sent, self.order), args, kwargs


class OuterCall:
    """A call that a library such as joblib makes through another's pool, whose adapter alone knows the route."""

    def __init__(self, name: str, later_tasks: object = None) -> None:
        self._name, self._later_tasks = name, later_tasks
        self._call: Call | None = None

    def through(self, route: Route) -> Call:
        if self._call is None:
            self._call = Call(route._replace(call=self._name))
            later_tasks, self._later_tasks = self._later_tasks, None
            self._call.take_values(later_tasks)
        return self._call


class TightLoop:
    """Lets most of a run of like submissions skip their handler if nothing is portable, and else their `Call`.

    The guard hears of each cell's first few, of each that follows a pause, and of a sample of the rest. One that fails
    is explained in any case.
    """

    _GAP = 0.00025  # seconds; less than passes between two cells
    _FIRST = 8
    _SAMPLE = 256

    def __init__(self) -> None:
        self._likeness: object = None
        self._latest = 0.0
        self._count = 0
        self._cell: object = None

    def goes_on(self, pool: object, function: object, arguments: Iterable[object]) -> bool:
        likeness, now = (id(pool), id(function), *map(id, map(type, arguments))), time.perf_counter()
        count, is_tight = self._count + 1 if likeness == self._likeness else 1, now - self._latest < self._GAP
        if not is_tight:  # most often, the pool's own threads have had their turn
            cell = getattr(Host.here().shell, "execution_count", None)
            count, self._cell = count if cell == self._cell else 1, cell
        self._likeness, self._latest, self._count = likeness, now, count
        return is_tight and count > self._FIRST and count % self._SAMPLE != 0


class Repeats:
    """Lone tasks that have been sealed before. This is for a `TightLoop`, since it does not tell the guard."""

    def __init__(self) -> None:
        self._series: Callable[[], Series | None] = lambda: None  # only its waiting tasks keep it, and its files
        self._pool: Callable[[], object] = lambda: None  # that series'
        self._since_heading = 0

    def carry(self, route: Route, function: object, args: tuple[object, ...]) -> tuple[Any, Sequence[Any]] | None:
        """The function and arguments that `Call.carry` would give. None if what the task reads has changed."""
        sealed = sealed_before(route, function, args)
        if sealed is None:
            return None
        managers.update_servers()
        series = self._series()
        if series is None or series.task is not sealed or self._pool() is not route.pool:
            series = None
        elif series.moment.is_current.holds() and (numbered := series.add(args, None)):
            return series, numbered
        if (moment := Dispatcher.here().now()) is None:
            return sealed, args
        orders = moment.orders(route.pool)
        heading = series.heading if series is not None and series.heading.orders is orders else None
        if heading is None:
            self._since_heading = (self._since_heading + 1) % MANY_TASKS
            heading = None if self._since_heading else Heading(orders, route.call, sealed)
        series = Series(moment, heading, chunks.SINGLE, function) if heading else None
        if series and (numbered := series.add(args, None)):
            self._series, self._pool = weakref.ref(series), weakref.ref(route.pool)
            return series, numbered
        return PoolTask(moment, route, sealed, (chunks.SINGLE, function, args, {}), None), args


class Batch(NamedTuple):
    """The user's tasks inside what a library such as joblib is handing to a pool."""

    call: OuterCall
    tasks: Sequence[tuple[Any, Any, Any]]
    place: Place
    # For pools that are called where nobody would see an exception.
    fail: Callable[[BaseException], object] | None = None

    def objects(self) -> Iterator[object]:
        """Its functions and their arguments, out of the containers that a search would take a step for each of."""
        for function, args, kwargs in self.tasks:
            is_plain = type(args) is tuple and type(kwargs) is dict
            yield from (function, *args, *kwargs.values()) if is_plain else (function, args, kwargs)


current_batch: ContextVar[Batch | None] = ContextVar("nbsafe_batch", default=None)


def take_batch() -> Batch | None:
    """The batch being handed over. It is taken, because callbacks that run inside the hand-over make other calls."""
    batch = current_batch.get()
    if batch is not None:
        current_batch.set(None)
    return batch
