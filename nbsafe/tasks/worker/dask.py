"""Runs a Dask task under the orders in its annotations.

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
import warnings
from collections.abc import Callable
from typing import Any

from nbsafe.runtime.faults import surviving
from nbsafe.runtime.patches import Patches
from nbsafe.runtime.state import ProcessState
from nbsafe.tasks import chunks, protocol
from nbsafe.tasks.protocol import UNSET, Orders
from nbsafe.tasks.settings import GROUPS, LogLevels, WarningFilters, is_being_imported, is_same
from nbsafe.tasks.worker import output
from nbsafe.tasks.worker.applying import Applied, Refusal, changes_in
from nbsafe.tasks.worker.filters import Filters
from nbsafe.tasks.worker.running import Outbox, Running, Stage, under_frame_named

ANNOTATION = "nbsafe"
_LINGER = 0.1  # seconds
_LARGEST_RETURNED = 1_000_000  # bytes of a failed task's arguments


class Ticket:
    """One task's annotation. Its `repr` shows nothing, since Dask writes annotations into logs and dumps."""

    def __init__(self, orders: bytes, call: str, number: int, first: int | None, shape: int | None) -> None:
        self.orders, self.call, self.number, self.first = orders, call, number, first
        self.shape = shape  # None inside a graph, where the kernel does not have the task's arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.orders, self.call, self.number, self.first, self.shape)


class Tickets:
    """A graph's annotation. The scheduler calls it with each key."""

    def __init__(self, common: Ticket, known: dict[Any, tuple[int, int | None, int]]) -> None:
        self._common, self._known = common, known

    def __call__(self, key: object) -> Any:
        common = self._common
        ticket = Ticket(common.orders, common.call, *self._known[key]) if key in self._known else common
        return sys.modules["distributed.protocol.serialize"].ToPickle(ticket)


def _arrive(*fields: Any) -> Ticket:
    module = sys.modules.get("distributed.worker")
    if module is not None and not Stage.here().is_kernel:
        with surviving("hooking Dask's worker"):
            _Threads.here().hook(module)
    return Ticket(*fields)


def task_runner_name(module: Any) -> str | None:
    """Private: the function that calls its first argument on a worker's thread, and catches what that raises."""
    return next((name for name in ("_run_task_simple", "apply_function_simple") if hasattr(module, name)), None)


_unpacked = functools.lru_cache(maxsize=1)(Orders.unpacked)


class _Task(Running):
    __slots__ = ("_worker", "threads_before")

    def __init__(self, ticket: Ticket, worker: Any) -> None:
        self.orders, self.call = _unpacked(ticket.orders), ticket.call
        self.number, self.first, self.voices, self._worker = ticket.number, ticket.first, {}, worker
        self.shape = ticket.shape or chunks.SINGLE
        self.threads_before = set(threading.enumerate())

    def open_outbox(self) -> Outbox:
        return _Events(self._worker, self.orders.address)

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


class _Threads(ProcessState):
    """The portable tasks that this process is running."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._module: Any = None
        self._running: dict[int, _Task] = {}  # by thread, the latest last
        self._in_force: dict[str, bytes] | None = None
        self._settings, self._hooks = Patches(), Patches()
        self._filters: Filters | None = None
        self._modules = 0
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

    def _task_of_this_thread(self) -> _Task | None:
        running = self._running.copy()
        if (task := running.get(threading.get_ident())) or hasattr(self._module.thread_state, "key"):
            return task
        thread = threading.current_thread()  # one that a task has started is newer than that task
        return next((task for task in reversed(running.values()) if thread not in task.threads_before), None)

    def _run(self, ticket: Ticket, worker: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        task, own_thread = _Task(ticket, worker), None
        with surviving("applying the kernel's settings"):
            _import_libraries(task.orders)
            self._enter(task)
            own_thread = Applied(task.orders, task.groups(per_thread=True), task.refuse)
        try:
            if ticket.shape != chunks.JOBLIB:
                return function(*args, **kwargs)
            return _run_joblib_batch(task, function, args, kwargs)
        except Exception as error:
            if type(error).__name__ == "Reschedule":
                raise
            data = self._pickle_once(task, (function, args, kwargs)) if ticket.shape is None else None
            _add_note(error, sentence := task.report_failure(data))
            if not task.orders.shows_notes:
                raise under_frame_named(sentence, error)  # noqa: B904  (it is the same exception)
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)  # this frame
            raise
        finally:
            with surviving("putting back a worker's settings"):
                if own_thread is not None:
                    own_thread.undo()
                self._leave(worker)
            if task.voices:
                task.voice.close()

    def _enter(self, task: _Task) -> None:
        with self._lock:
            if task.orders.forwards_output and not self._catches_output:
                self._catches_output = True
                output.install(self._hooks)
            if task.orders.forwards_output and not self._running:
                output.begin_cell(task.orders)
            if differing := sorted({name for other in self._running.values() for name in _differences(task, other)}):
                task.voice.say(protocol.CONFLICT, differing)
            self._running[threading.get_ident()] = task
            self._follow(task)

    def _leave(self, worker: Any) -> None:
        with self._lock:
            self._running.pop(threading.get_ident(), None)
            if self._running:
                self._follow(next(reversed(self._running.values())))
                return
            if self._filters is not None:  # an "error" filter must not break the imports that load the next task
                warnings.filters = self._filters.own
            if not self._will_release:
                self._will_release = True
                worker.loop.add_callback(worker.loop.call_later, _LINGER, self._release)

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
        if wanted != self._in_force or (has_imported and list(self._running) == [threading.get_ident()]):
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
