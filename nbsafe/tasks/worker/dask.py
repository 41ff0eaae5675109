"""Runs a Dask task, or an actor's method, under its orders.

A worker's threads run several tasks at once, beside its own event loop. Settings that belong to the whole process are
the latest task's. They linger for a moment after it, as the next usually needs the same, but not into unmarked code.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.receiving.overlapping_tasks import values_of_call
from nbsafe.tasks import chunks, protocol
from nbsafe.tasks.protocol import UNSET, Orders
from nbsafe.tasks.settings import GROUPS, LogLevels, WarningFilters, is_being_imported, is_same
from nbsafe.tasks.watched import Look, Order
from nbsafe.tasks.worker import leftovers, output
from nbsafe.tasks.worker.applying import Applied, Refusal, changes_in
from nbsafe.tasks.worker.filters import Filters
from nbsafe.tasks.worker.running import Outbox, Running, Stage, under_frame_named

ANNOTATION = "nbsafe"
KEYWORD = "_nbsafe_ticket"  # in the call of an actor's method
ACTOR = "Actor"  # the name of such a call
_MOST_WATCHED = 256  # tasks of one graph
_LINGER = 0.1  # seconds
_LARGEST_RETURNED = 1_000_000  # bytes of a failed task's arguments


class Ticket:
    """One task's annotation. Its `repr` shows nothing, since Dask writes annotations into logs and dumps."""

    def __init__(
        self, orders: bytes, call: str, number: int, first: int | None, shape: int | None, snapshots: bytes = b""
    ) -> None:
        self.orders, self.call, self.number, self.first = orders, call, number, first
        self.shape = shape  # None inside a graph, where the kernel does not have the task's arguments
        self.snapshots = snapshots  # those of its call that hold a class

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.orders, self.call, self.number, self.first, self.shape, self.snapshots)


class WatchedTicket(Ticket):
    """Its task's worker also looks at some random generators."""

    order: Order

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive_watched, (self.order, *super().__reduce__()[1])


class Tickets:
    """A graph's annotation. The scheduler calls it with each key."""

    def __init__(self, common: Ticket, known: dict[Any, tuple[int, int | None, int]], order: Order | None) -> None:
        self._common, self._known, self._order, self._watched = common, known, order, 0

    def __call__(self, key: object) -> Any:
        ticket = self._common
        if key in self._known:
            ticket = Ticket(ticket.orders, ticket.call, *self._known[key], ticket.snapshots)
        if self._order is not None and self._watched < _MOST_WATCHED:
            self._watched += 1
            ticket = _watched(ticket, self._order)
        return sys.modules["distributed.protocol.serialize"].ToPickle(ticket)


def _arrive(*fields: Any) -> Ticket:
    module = sys.modules.get("distributed.worker")
    if module is not None and not Stage.here().is_kernel:
        with surviving("hooking Dask's worker"):
            _Threads.here().hook(module)
            if fields[1] == ACTOR:
                _Threads.here().hook_handlers(module)
    return Ticket(*fields)


def _arrive_watched(order: Order, *fields: Any) -> Ticket:
    return _watched(_arrive(*fields), order)


def _watched(ticket: Ticket, order: Order) -> Ticket:
    made = WatchedTicket(ticket.orders, ticket.call, ticket.number, ticket.first, ticket.shape, ticket.snapshots)
    made.order = order
    return made


def task_runner_name(module: Any) -> str | None:
    """Private: the function that calls its first argument on a worker's thread, and catches what that raises."""
    return next((name for name in ("_run_task_simple", "apply_function_simple") if hasattr(module, name)), None)


def method_runner_name(module: Any) -> str | None:
    """Private: the function that calls an actor's method on a thread. None unless all that actors need is there."""
    worker = getattr(module, "Worker", None)
    if not (
        hasattr(worker, "actor_execute") and hasattr(worker, "_instances") and hasattr(module, "iscoroutinefunction")
    ):
        return None
    return next((name for name in ("_run_actor", "apply_function_actor") if hasattr(module, name)), None)


_unpacked = functools.lru_cache(maxsize=1)(Orders.unpacked)


class _Task(Running):
    __slots__ = ("order", "snapshots", "threads_before", "worker")

    def __init__(self, ticket: Ticket, worker: Any) -> None:
        self.orders, self.call = _unpacked(ticket.orders), ticket.call
        self.number, self.first, self.voices, self.worker = ticket.number, ticket.first, {}, worker
        self.shape, self.snapshots = ticket.shape or chunks.SINGLE, ticket.snapshots
        self.order = ticket.order if isinstance(ticket, WatchedTicket) else None
        self.threads_before = set(threading.enumerate())

    def open_outbox(self) -> Outbox:
        return _Events(self.worker, self.orders.address)

    def refuse(self, refusal: Refusal) -> None:
        self.voice.say(protocol.REFUSAL, refusal)

    def groups(self, *, per_thread: bool) -> dict[str, bytes]:
        return {name: data for name, data in self.orders.changes.items() if GROUPS[name].per_thread == per_thread}


class _Events:
    def __init__(self, worker: Any, topic: str) -> None:
        self._worker, self._topic, self._author = worker, topic, os.urandom(8)

    def send(self, message: bytes) -> bool:
        self._worker.log_event(self._topic, (self._author, message))
        return True

    def close(self) -> None:
        pass


_current: ContextVar[_Task | None] = ContextVar("nbsafe_dask_task", default=None)  # coroutines share a thread


class _Turn:
    """While a task runs. Enter it on the task's own thread, or in its own coroutine."""

    def __init__(self, threads: _Threads, task: _Task) -> None:
        self._threads, self._task = threads, task
        self._own_thread: Applied | None = None
        self._values = contextlib.ExitStack()

    def __enter__(self) -> None:
        task = self._task
        if task.snapshots:
            is_on_event_loop = threading.get_ident() == getattr(task.worker, "thread_id", None)
            if conflicts := self._values.enter_context(values_of_call(task.snapshots, may_wait=not is_on_event_loop)):
                task.voice.say(protocol.VALUES_CONFLICT, conflicts)
        self._token = _current.set(task)
        with surviving("applying the kernel's settings"):
            _import_libraries(task.orders)
            self._threads.enter(task)
            self._own_thread = Applied(task.orders, task.groups(per_thread=True), task.refuse)
        self._look = task.order and Look(task.order)

    def __exit__(self, *error: object) -> None:
        if self._look and (moves := self._look.moves()):
            self._task.voice.say(protocol.MOVES, (self._look.number, moves))
        with surviving("putting back a worker's settings"):
            if self._own_thread is not None:
                self._own_thread.undo()
            self._threads.leave(self._task)
            _current.reset(self._token)
        if self._task.voices:
            self._task.voice.close()
        self._values.close()


class _Threads(ProcessState):
    """The portable tasks that this process is running."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._module: Any = None
        self._running: dict[_Task, None] = {}  # the latest last
        self._in_force: dict[str, bytes] | None = None
        self._settings, self._hooks = Patches(), Patches()
        self._filters: Filters | None = None
        self._modules, self._idle_since = 0, 0.0
        self._catches_output = self._will_release = False
        self._returned: set[tuple[str, int]] = set()

    def hook(self, module: Any) -> None:
        if self._module is not None or (name := task_runner_name(module)) is None:
            return
        self._module, original = module, getattr(module, name)
        Stage.here().find = self._task_of_this_thread
        # Keeps the import watcher in `sys.meta_path`: taking it out would make another thread's import skip a finder.
        self._hooks.when_imported("no such module", id)

        @functools.wraps(original)
        def run_task(function: Any, *rest: Any, **named: Any) -> Any:
            ticket = worker = None
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                worker = module.thread_state.execution_state["worker"]
                ticket = worker.state.tasks[module.thread_state.key].annotations[ANNOTATION]
            if not isinstance(ticket, Ticket):
                self._release()
                return original(function, *rest, **named)
            return original(functools.partial(self._run, ticket, worker, function), *rest, **named)

        run_function = module.run  # for `client.run`

        @functools.wraps(run_function)
        async def run(*args: Any, **named: Any) -> Any:
            self._release()
            return await run_function(*args, **named)

        setattr(module, name, run_task)  # for as long as the worker lives
        module.run = run
        self._hook_async_tasks(module)
        self._hook_actors(module)

    def _hook_async_tasks(self, module: Any) -> None:
        """Private: the function that awaits its first argument on the event loop."""
        if (original := getattr(module, "_run_task_async", None)) is None:
            return

        @functools.wraps(original)
        async def run_task(function: Any, *rest: Any, **named: Any) -> Any:
            ticket = worker = None
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                worker = module.get_worker()
                ticket = worker.state.tasks[function.key].annotations[ANNOTATION]
            if not isinstance(ticket, Ticket):
                self._release()
                return await original(function, *rest, **named)
            return await original(functools.partial(self._await, ticket, worker, function), *rest, **named)

        module._run_task_async = run_task

    def _hook_actors(self, module: Any) -> None:
        if (name := method_runner_name(module)) is None:
            return
        original = getattr(module, name)

        @functools.wraps(original)
        def run_method(method: Any, args: Any, kwargs: dict[str, Any], *rest: Any, **named: Any) -> Any:
            if (task := kwargs.pop(KEYWORD, None)) is None:
                self._release()
            with contextlib.nullcontext() if task is None else _Turn(self, task):
                return original(method, args, kwargs, *rest, **named)

        setattr(module, name, run_method)

    def hook_handlers(self, module: Any) -> None:
        """Private: each worker's handler for the call of an actor's method."""
        for worker in list(module.Worker._instances):
            if type(handler := worker.handlers["actor_execute"]) is MethodType:
                call = functools.partial(self._call_actor, worker, handler)
                worker.handlers["actor_execute"] = functools.update_wrapper(call, handler)

    async def _call_actor(self, worker: Any, handler: Any, /, **message: Any) -> Any:
        kwargs = message.get("kwargs") or {}
        if not isinstance(ticket := kwargs.pop(KEYWORD, None), Ticket):
            return await handler(**message)
        method = getattr(worker.state.actors.get(message["actor"]), message["function"], None)
        task = _Task(ticket, worker)
        if kwargs.get("separate_thread", True) and not self._module.iscoroutinefunction(method):
            kwargs[KEYWORD] = task
            return await handler(**message)
        with _Turn(self, task):
            return await handler(**message)

    def _task_of_this_thread(self) -> _Task | None:
        running = self._running.copy()
        if (task := _current.get()) in running or hasattr(self._module.thread_state, "key"):
            return task if task in running else None
        thread = threading.current_thread()  # one that a task has started is newer than that task
        return next((task for task in reversed(running) if thread not in task.threads_before), None)

    def _run(self, ticket: Ticket, worker: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _Turn(self, task := _Task(ticket, worker)):
            try:
                if ticket.shape != chunks.JOBLIB:
                    return function(*args, **kwargs)
                return _run_joblib_batch(task, function, args, kwargs)
            except Exception as error:
                if sentence := self._report(ticket, task, (function, args, kwargs), error):
                    raise under_frame_named(sentence, error)  # noqa: B904  (it is the same exception)
                raise

    async def _await(self, ticket: Ticket, worker: Any, function: Any, /, *args: Any) -> Any:
        __tracebackhide__ = True
        with _Turn(self, task := _Task(ticket, worker)):
            try:
                return await function(*args)
            except Exception as error:
                if sentence := self._report(ticket, task, (function, args, {}), error):
                    raise under_frame_named(sentence, error)  # noqa: B904  (it is the same exception)
                raise

    def _report(self, ticket: Ticket, task: _Task, item: chunks.Item, error: Exception) -> str | None:
        """Tells the kernel of a failure. Gives the sentence about it, if a note would not be shown."""
        if type(error).__name__ == "Reschedule":
            return None
        _add_note(
            error, sentence := task.report_failure(self._pickle_once(task, item) if ticket.shape is None else None)
        )
        if not task.orders.shows_notes:
            return sentence
        BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)  # the caller's frame
        return None

    def enter(self, task: _Task) -> None:
        with self._lock:
            if task.orders.forwards_output and not self._catches_output:
                self._catches_output = True
                output.install(self._hooks)
            if task.orders.forwards_output and not self._running:
                output.begin_cell(task.orders)
            if differing := sorted({name for other in self._running for name in _differences(task, other)}):
                task.voice.say(protocol.CONFLICT, differing)
            self._running[task] = None
            self._follow(task)
            for leftover in leftovers.find(task.orders) if len(self._running) == 1 else ():
                task.voice.say(protocol.LEFTOVER, leftover)

    def leave(self, task: _Task) -> None:
        with self._lock:
            self._running.pop(task, None)
            if self._running:
                self._follow(next(reversed(self._running)))
                return
            if self._filters is not None:  # an "error" filter must not break the imports that load the next task
                warnings.filters = self._filters.own
            self._idle_since = time.monotonic()
            if not self._will_release:
                self._will_release = True
                task.worker.loop.add_callback(self._release_when_idle, task.worker.loop)

    def _release_when_idle(self, loop: Any) -> None:
        """Not between the tasks of a steady run: applying the settings again takes as long as several tiny ones."""
        if (left := self._idle_since + _LINGER - time.monotonic()) > 0:
            loop.call_later(left, self._release_when_idle, loop)
        else:
            self._release()

    def _release(self) -> None:
        if self._in_force is not None:
            with self._lock, surviving("putting back a worker's settings"):
                self._will_release = False
                if not self._running:
                    self._follow(None)

    def _follow(self, task: _Task | None) -> None:
        """Makes the process's settings those of this task, or the worker's own."""
        wanted = task.groups(per_thread=False) if task else None
        has_imported = len(sys.modules) != self._modules  # which may have set what the kernel changed later
        if wanted != self._in_force or (has_imported and list(self._running) == [_current.get()]):
            self._settings.undo()
            if self._filters is not None:
                self._filters.retire()
                warnings.filters = self._filters.own
            self._in_force, self._filters = wanted, None
            if task is not None:
                self._settings.on_undo(Applied(task.orders, task.groups(per_thread=False), task.refuse).undo)
                self._filters = Filters(changes_in(task.orders, WarningFilters.name))
            self._modules = len(sys.modules)
        if self._filters is not None and warnings.filters is self._filters.own:
            warnings.filters = self._filters.merged

    def _pickle_once(self, task: _Task, item: chunks.Item) -> bytes | None:
        """A graph's first task to fail here goes back to the kernel, with its inputs, unless they are large."""
        if (task.orders.address, task.number) in self._returned:
            return None
        self._returned.add((task.orders.address, task.number))
        with contextlib.suppress(Exception):
            if sys.modules["dask.sizeof"].sizeof(item[1:]) <= _LARGEST_RETURNED:
                data: bytes = sys.modules["cloudpickle"].dumps(item)
                return data if len(data) <= 2 * _LARGEST_RETURNED else None
        return None


def _import_libraries(orders: Orders) -> None:
    """Waits for any that another thread is importing. A thread's own settings cannot wait for another to begin."""
    for name, group in GROUPS.items():
        if is_being_imported(sys.modules.get(group.module, sys)) or (group.per_thread and name in orders.changes):
            with contextlib.suppress(ImportError):
                importlib.import_module(group.module)


def _run_joblib_batch(task: _Task, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def run(batch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch, given, kwargs = task.count_items(batch, args, kwargs)
        return batch(*given, **kwargs)

    if hasattr(function, "dependencies"):  # a `dask.Task`; older versions have nested tuples, and name no item
        counted = functools.partial(run, function.func)
        function = type(function)(function.key, counted, *function.args, **function.kwargs)
    result = function(*args, **kwargs)
    task.report_returned_failure(result)
    return result


def _add_note(error: Exception, sentence: str) -> None:
    """Dask sends a traceback as frames, and drops a long one, so the sentence goes on the exception."""
    notes = [note for note in getattr(error, "__notes__", ()) if "%portable debug" not in note]
    with contextlib.suppress(AttributeError):  # it is frozen
        error.__notes__ = [*notes, sentence]  # type: ignore[attr-defined, unused-ignore]


def _differences(one: _Task, other: _Task) -> list[str]:
    """The groups that belong to the process, and that these tasks need at different values."""
    ours, theirs = one.groups(per_thread=False), other.groups(per_thread=False)
    names = (name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
    return [name for name in names if _disagree(name, one.orders, other.orders)]


def _disagree(name: str, one: Orders, other: Orders) -> bool:
    """Leaves out what merely importing a library, between the two calls, adds in the kernel."""
    ours, theirs = ({key: change.value for key, change in changes_in(each, name).items()} for each in (one, other))
    if name == WarningFilters.name:
        return _raising_filters(ours) != _raising_filters(theirs)
    if name == LogLevels.name:
        keys = {key for key in {*ours, *theirs} if key in LogLevels.ALWAYS or (key in ours and key in theirs)}
    else:
        keys = {*ours, *theirs} - {"display.max_columns"}
    return not all(is_same(ours.get(key, UNSET), theirs.get(key, UNSET)) for key in keys)


def _raising_filters(filters: dict[Any, Any]) -> list[Any]:
    """Those that decide whether one of Python's own categories is an error. The kernel applies the rest itself."""
    keys = [key for key, value in filters.items() if value is not UNSET and key[2][0][0] == "builtins"]
    while keys and keys[-1][0] != "error":
        keys.pop()
    return keys
