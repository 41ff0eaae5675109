"""Runs a Dask task, or an actor's method, inside its call's surroundings. This runs in Dask's workers.

Loading the first `Ticket` hooks the functions through which the worker runs a task. They are private to Dask:

    _run_task_simple    calls a task on one of the worker's threads (`apply_function_simple` in older versions)
    _run_task_async     awaits one on the event loop
    _run_actor          calls an actor's method on a thread; the worker's "actor_execute" handler comes before it
    run                 calls the function of `client.run`

The hooks stay for as long as the worker lives. A task with no ticket is unmarked, and gets the worker's own settings.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.snapshot.task import Surrounding, Task, Work, load_surroundings
from nbsafe.tasks.chunks import Chunk, chunk_in
from nbsafe.tasks.failures import Failures, under_frame_named
from nbsafe.tasks.messages import Messages
from nbsafe.tasks.output import running
from nbsafe.tasks.settings.applying import WorkerSettings

ANNOTATION = "nbsafe"
KEYWORD = "_nbsafe_ticket"  # in the call of an actor's method
_MOST_LOOKED_AT = 256  # tasks of one graph
_LINGER = 100  # milliseconds for which an idle worker may keep the last task's settings
_LARGEST_RETURNED = 1_000_000  # bytes of a failed task's arguments


@dataclass(repr=False, eq=False)
class Ticket:
    """What a worker needs to make one `Task`. It has no `repr` of its own, since Dask writes annotations into logs."""

    surroundings: bytes
    number: int = 0
    first: int | None = None
    look: Sequence[Surrounding] = ()  # what the guard wants done around it
    is_in_graph: bool = False  # the kernel does not have its arguments

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Load the ticket. In a process that has Dask's worker module, other than the kernel, also put the hooks in."""
        vars(self).update(fields)
        if (module := sys.modules.get("distributed.worker")) and not WorkerSettings.here().is_kernel:
            with surviving("hooking Dask's worker"):
                _install(module)


class Tickets:
    """A graph's annotation. The scheduler calls it with each key, for that task's ticket.

    The tasks of `submit` and `map` are `known` by their keys. All the others share the `common` ticket.
    """

    def __init__(self, known: dict[Any, Ticket], common: Ticket) -> None:
        self._known, self._common, self._count = known, common, 0

    def __call__(self, key: object) -> Any:
        self._count += 1
        if self._count == _MOST_LOOKED_AT:
            self._common = replace(self._common, look=())
        return sys.modules["distributed.protocol.serialize"].ToPickle(self._known.get(key, self._common))


class DaskTask(Task):
    """A task on a Dask worker. Its work is Dask's own task object, with the data that it depends on."""

    def __init__(self, ticket: Ticket, worker: Any, work: Work) -> None:
        super().__init__(work, [*load_surroundings(ticket.surroundings), *ticket.look], ticket.number, ticket.first)
        self.worker, self.is_in_graph = worker, ticket.is_in_graph
        self.may_wait = threading.get_ident() != worker.thread_id  # every other task needs the event loop's thread

    def run(self, /, *args: object, **kwargs: object) -> Any:
        """Run the task with the arguments that Dask gives. Dask's runner is handed this in place of its own task."""
        self.work = self.work[0], args, kwargs
        try:
            return self()
        except BaseException as error:
            self.error = error
            self.take_error()  # Dask sends the traceback's frames, and from Python 3.11 a bare `raise` adds none
            raise

    async def run_async(self, /, *args: object) -> Any:
        """Do what `run` does, for a task that is awaited on the worker's event loop."""
        self.work = self.work[0], args, {}
        with self:
            function, args, _ = self.work
            try:
                self.result = None if self.error is not None else await function(*args)
            except BaseException as error:
                self.error = error
        if self.error is not None:
            raise self.take_error()
        return self.result


class EventMessages(Messages):
    """Sends a task's messages as Dask's events, on a topic that the kernel's client listens to."""

    @contextlib.contextmanager
    def around(self, task: Any) -> Iterator[None]:
        log_event = task.worker.log_event

        def tell(*message: Any) -> bool:
            log_event(self.address, self.pack(*message))
            return True

        task.tell = tell
        yield


class DaskFailures(Failures):
    """Reports the failure of a Dask task.

    Dask sends a traceback as frames, and drops a long one, so the sentence goes on the exception as a note.
    """

    def __init__(self, call: str, cell: int, *, shows_notes: bool) -> None:
        super().__init__(call, cell, "")
        self._shows_notes = shows_notes  # whether the kernel's IPython does
        self._returned: set[int] = set()

    @contextlib.contextmanager
    def around(self, task: Any) -> Iterator[None]:
        function, args, kwargs = work = task.work
        batches: list[Chunk] = []

        def run_batch(*args: Any, **kwargs: Any) -> Any:
            batches.append(chunk_in((function.func, args, kwargs)))
            return batches[0]()

        # A batch of joblib's is inside Dask's own task object. Rebuild that so that the batch runs as a `Chunk`.
        if hasattr(function, "dependencies") and type(getattr(function, "func", None)).__module__.startswith("joblib."):
            task.work = type(function)(function.key, run_batch, *function.args, **function.kwargs), args, kwargs
        yield
        if isinstance(task.error, Exception) and type(task.error).__name__ != "Reschedule":
            pickled = self._pickle_once(task.number, work) if task.is_in_graph else b""
            sentence = self.report(task, batches[0] if batches else Chunk(work), pickled)
            notes = [note for note in getattr(task.error, "__notes__", ()) if "%portable debug" not in note]
            with contextlib.suppress(AttributeError):  # it is frozen
                task.error.__notes__ = [*notes, sentence]
            if not self._shows_notes:
                task.error = under_frame_named(sentence, task.take_error())
        elif batches:
            self.report_if_returned(task, batches[0])

    def _pickle_once(self, number: int, work: Work) -> bytes:
        """A graph's first task to fail here goes back to the kernel, with its inputs, unless they are large."""
        if number not in self._returned:
            self._returned.add(number)
            with contextlib.suppress(Exception):
                if sys.modules["dask.sizeof"].sizeof(work[1:]) <= _LARGEST_RETURNED:
                    data: bytes = sys.modules["cloudpickle"].dumps(work)
                    return data if len(data) <= 2 * _LARGEST_RETURNED else b""
        return b""


def task_runner_name(module: Any) -> str | None:
    """Name the function that calls its first argument on a worker's thread, and catches what that raises."""
    return next((name for name in ("_run_task_simple", "apply_function_simple") if hasattr(module, name)), None)


def method_runner_name(module: Any) -> str | None:
    """Name the function that calls an actor's method on a thread."""
    return next((name for name in ("_run_actor", "apply_function_actor") if hasattr(module, name)), None)


def _install(module: Any) -> None:
    """Hook Dask's worker module, and each worker in this process, unless that has been done."""
    if not isinstance(module.run, partial):
        # Keeps the import watcher in `sys.meta_path`: taking it out would make another thread skip a finder.
        Patches().when_imported("no such module", id)
        hooks: dict[Any, Any] = {task_runner_name(module): _run_task, method_runner_name(module): _run_method}
        for name, hook in {**hooks, "_run_task_async": _run_async_task, "run": _run_function}.items():
            if (original := vars(module).get(name)) is not None:
                setattr(module, name, update_wrapper(partial(hook, original), original))
    for worker in list(module.Worker._instances):
        if ANNOTATION not in worker.periodic_callbacks:
            # An idle worker gets its own settings back, since its plugins and its own logging use them too.
            releasing = sys.modules["tornado.ioloop"].PeriodicCallback(WorkerSettings.here().release, _LINGER)
            worker.periodic_callbacks[ANNOTATION] = releasing
            worker.loop.add_callback(releasing.start)
            handler = worker.handlers["actor_execute"]
            worker.handlers["actor_execute"] = update_wrapper(partial(_call_actor, worker, handler), handler)


def _task_for(function: Any, key: object = None) -> DaskTask | None:
    """Make the `Task` for the Dask task with this key, by default the one on this thread. None if it has no ticket."""
    module = sys.modules["distributed.worker"]
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        worker = module.get_worker()
        ticket = worker.state.tasks[module.thread_state.key if key is None else key].annotations[ANNOTATION]
        return DaskTask(ticket, worker, (function, (), {}))
    return None


@contextlib.contextmanager
def _unmarked() -> Iterator[None]:
    """Surround a task that has no ticket: its output is left alone.

    The worker's own settings are put back first, unless a portable task is running on another thread.
    """
    WorkerSettings.here().release()
    token = running.own_task.set(None)
    yield  # Dask's runners catch what the task raises
    running.own_task.reset(token)


# The hooks. Each takes Dask's own function first, and then that function's arguments.


def _run_task(original: Any, function: Any, /, *rest: Any, **named: Any) -> Any:
    if task := _task_for(function):
        return original(task.run, *rest, **named)
    with _unmarked():
        return original(function, *rest, **named)


async def _run_async_task(original: Any, function: Any, /, *rest: Any, **named: Any) -> Any:
    if task := _task_for(function, getattr(function, "key", None)):
        return await original(task.run_async, *rest, **named)
    with _unmarked():
        return await original(function, *rest, **named)


async def _run_function(original: Any, /, *args: Any, **named: Any) -> Any:
    WorkerSettings.here().release()
    return await original(*args, **named)


def _run_method(original: Any, method: Any, args: Any, kwargs: dict[str, Any], /, *rest: Any, **named: Any) -> Any:
    with kwargs.pop(KEYWORD, None) or _unmarked():
        return original(method, args, kwargs, *rest, **named)


async def _call_actor(worker: Any, original: Any, /, **message: Any) -> Any:
    """Take the ticket out of a method's keywords, and surround the method wherever Dask will run it."""
    kwargs = message.get("kwargs") or {}
    if (ticket := kwargs.pop(KEYWORD, None)) is None:
        return await original(**message)
    method = getattr(worker.state.actors.get(message["actor"]), message["function"], None)
    task = DaskTask(ticket, worker, (method, (), {}))
    if kwargs.get("separate_thread", True) and not sys.modules["distributed.utils"].iscoroutinefunction(method):
        kwargs[KEYWORD] = task  # for `_run_method`, on the actors' thread
        return await original(**message)
    with task:
        return await original(**message)
