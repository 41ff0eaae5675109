"""One parallel call, as its user sees it, however many layers of libraries it goes through."""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import any_portable
from nbsafe.senders import pickles
from nbsafe.senders.departure import Departure, Pickler, Returned, StartMethod
from nbsafe.senders.hooks import Hooks, Stop
from nbsafe.sending.submission import Submission
from nbsafe.wire.records import POOL
from nbsafe.wire.route import Route as WireRoute


class Task(NamedTuple):
    function: Any
    args: Any
    kwargs: Any

    def objects(self) -> dict[str, object]:
        return {"task": self.function, "args": self.args, "kwargs": self.kwargs}


@dataclass(frozen=True)
class Route:
    """How objects get to the workers."""

    pickler: Pickler
    start_method: StartMethod
    pool: object | None = None
    starts_process: bool = False
    hangs: bool = False
    inherited: bool = False  # by a forked process, so `pickler` is not used

    def departure(self, call: str, objects: dict[str, object]) -> Departure:
        pickler: Pickler = "none" if self.inherited else self.pickler
        return Departure(
            call, pickler, self.start_method, objects, self.pool, self.starts_process, self.hangs, self.pickler
        )


_latest_calls: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class Call:
    """Shared by all the tasks of one `map` or `Parallel` call: they see the same values, and the guard looks once."""

    def __init__(self, name: str, *, local: bool = True) -> None:
        self.name = name
        self.submission = Submission(WireRoute(name, start_method="spawn" if local else "cluster"))
        self.announced = False
        self._function: tuple[object, bool] = (None, False)  # the latest, and whether it holds anything portable
        self._sealed: tuple[object, object] = (None, None)  # what is sent again and again, and its carrier

    def announce(self, hooks: Hooks, route: Route, objects: dict[str, object]) -> None:
        if not self.announced:
            self.announced = True
            if route.pool is not None:
                _latest_calls[route.pool] = self.name
            hooks.departing(route.departure(self.name, objects))

    def carrier(self, sent: Any, function: object, arguments: Iterable[object]) -> Any:
        """What to give the library for `sent`, so that the `function` and `arguments` in it have this call's values."""
        if not any_portable():
            return sent
        latest, is_portable = self._function
        if function is not latest:
            is_portable = self.submission.capture(function)
            self._function = function, is_portable
        if others := [argument for argument in arguments if type(argument) not in ATOMS]:
            is_portable |= self.submission.capture(*others)
        elif function is latest and type(function) is FunctionType and self.submission.route == POOL:
            if self._sealed[0] is not sent and registry.is_portable(function):
                self._sealed = sent, self.submission.wrap_once(sent)
            if self._sealed[0] is sent:
                return self._sealed[1]
        return self.submission.wrap(sent) if is_portable else sent


class TightLoop:
    """Lets most of a run of like submissions skip their handler, when there are no values to take.

    The guard hears of the first few and of a sample of the rest. One that fails is explained in any case.
    """

    _GAP = 0.00025  # seconds; less than passes between two cells
    _FIRST = 8
    _SAMPLE = 256

    def __init__(self) -> None:
        self._likeness: object = None
        self._latest = 0.0
        self._count = 0

    def goes_on(self, pool: object, function: object, arguments: Iterable[object]) -> bool:
        if any_portable():
            return False
        likeness, now = (id(pool), id(function), *map(id, map(type, arguments))), time.perf_counter()
        count = self._count + 1 if likeness == self._likeness and now - self._latest < self._GAP else 1
        self._likeness, self._latest, self._count = likeness, now, count
        return count > self._FIRST and count % self._SAMPLE != 0


class Batch(NamedTuple):
    """The user's tasks inside what a library such as joblib is handing to a pool."""

    call: Call
    tasks: Sequence[tuple[Any, Any, Any]]
    # For pools that are called where nobody would see an exception.
    fail: Callable[[BaseException], object] | None = None


current_batch: ContextVar[Batch | None] = ContextVar("nbsafe_batch", default=None)


def take_batch() -> Batch | None:
    """The batch being handed over. It is taken, because callbacks that run inside the hand-over make other calls."""
    batch = current_batch.get()
    if batch is not None:
        current_batch.set(None)
    return batch


# Each looks inside one library's wrappers, and gives the name of the call and the user's tasks, or None.
Unpacker = Callable[[Task], "tuple[str, Iterable[Task]] | None"]
unpackers: list[Unpacker] = []


def unpack(name: str, sent: Task) -> tuple[str, Iterable[Task]]:
    sent = sent._replace(function=unwrap(sent.function))
    for unpacker in unpackers:
        if found := unpacker(sent):
            return found
    return name, [sent]


def unwrap(function: Any) -> Any:
    """The task behind a stand-in from `Submission.wrap`."""
    return function.task if type(function).__module__ == "nbsafe.sending.submission" else function


def find_culprit(tasks: Iterable[Task], pickler: Pickler) -> Task | None:
    """The first task that cannot be pickled, or else the first that names the notebook's `__main__`."""
    suspect = None
    for task in tasks:
        try:
            data = pickles.trial(tuple(task), pickler)
        except Exception:
            return task
        if suspect is None and pickles.main_references(data):
            suspect = task
    return suspect


def report_failure(hooks: Hooks, route: Route, name: str, sent: Task, error: BaseException) -> BaseException | None:
    """Tells the guard which of the user's tasks in `sent` could not be pickled, or loaded."""
    name, unpacked = unpack(name, sent)
    tasks = list(unpacked)
    culprit = find_culprit(tasks, route.pickler) if len(tasks) > 1 else None
    objects = (culprit or tasks[0]).objects()
    if culprit is None and len(tasks) > 1:
        objects["tasks"] = [task.args for task in tasks]
    return hooks.failed(route.departure(name, objects), error)


def refuse_if_unloadable(
    hooks: Hooks, route: Route, name: str, named: dict[str, object], tasks: Iterable[Task]
) -> None:
    """Asks the guard about the `named` notebook objects, which the library's pickle of `tasks` refers to by name."""
    error = pickle.UnpicklingError(f"workers must find {', '.join(named)} in `__main__`")
    culprit = find_culprit(tasks, route.pickler)
    # The task gives the better path, but the objects may lie deeper in it than the guard's walk goes.
    for objects in ([culprit.objects()] if culprit else []) + [named]:
        if refusal := hooks.failed(route.departure(name, objects), error):
            raise Stop(refusal)


def report_unloadable_result(hooks: Hooks, route: Route, data: pickles.Data, error: Exception) -> BaseException | None:
    """The kernel could not load `data`, a worker's answer."""
    culprit = pickles.class_that_fails(data)
    kind: Returned = "exception" if culprit is not None and issubclass(culprit, BaseException) else "result"
    return hooks.cannot_return(_latest_departure(route), error, kind, culprit)


def report_unsent_result(hooks: Hooks, route: Route, error: BaseException, kind: Returned) -> None:
    """A worker could not pickle its answer, and sent `error` instead."""
    hooks.cannot_return(replace(_latest_departure(route), hangs=False), error, kind)


def remote_traceback(error: BaseException) -> str:
    """The text that a pool attaches to an exception from a worker."""
    text = getattr(getattr(error, "__cause__", None), "tb", None)
    return text if isinstance(text, str) else ""


def _latest_departure(route: Route) -> Departure:
    # Without its objects: remembering them would keep the user's data alive as long as the pool.
    return route.departure(_latest_calls.get(route.pool, "the pool"), {})
