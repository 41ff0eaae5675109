"""Runs a Dask task, or an actor's method, inside its call's surroundings. This runs in Dask's workers.

Loading the first `Ticket` hooks the functions through which the worker runs a task. They are private to Dask:

    _run_task_simple    calls a task on one of the worker's threads (`apply_function_simple` in older versions)
    _run_task_async     awaits one on the event loop
    _run_actor          calls an actor's method on a thread; the worker's "actor_execute" handler comes before it

The hooks stay for as long as the worker lives. A task with no ticket is unmarked, and gets the worker's own settings.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task, Work, load_surroundings
from nbsafe.tasks.chunks import Chunk, chunk_in
from nbsafe.tasks.failures import Failures, under_frame_named
from nbsafe.tasks.messages import Messages
from nbsafe.tasks.output import running
from nbsafe.tasks.settings.applying import WorkerSettings

ANNOTATION = "nbsafe"
KEYWORD = "_nbsafe_ticket"  # in the call of an actor's method
ACTOR = 0  # the task number of such a call
_MOST_LOOKED_AT = 256  # tasks of one graph
_LINGER = 0.1  # seconds for which an idle worker keeps the last task's settings
_LARGEST_RETURNED = 1_000_000  # bytes of a failed task's arguments


class Ticket:
    """What a worker needs to make one `Task`. Its `repr` shows nothing, since Dask writes annotations into logs."""

    def __init__(
        self,
        surroundings: bytes,
        number: int,
        first: int | None = None,
        is_in_graph: bool = True,
        look: Sequence[Surrounding] = (),
    ) -> None:
        self.surroundings, self.number, self.first = surroundings, number, first
        self.is_in_graph = is_in_graph  # the kernel does not have its arguments
        self.look = look  # what the guard wants done around it

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_ticket, (self.surroundings, self.number, self.first, self.is_in_graph, self.look)


def _load_ticket(*fields: Any) -> Ticket:
    """Rebuild a ticket. In a process that has Dask's worker module, other than the kernel, also put the hooks in."""
    ticket, module = Ticket(*fields), sys.modules.get("distributed.worker")
    if module is not None and not WorkerSettings.here().is_kernel:
        with surviving("hooking Dask's worker"):
            _Hooks.here().install(module, for_actors=ticket.number == ACTOR)
    return ticket


class Tickets:
    """A graph's annotation. The scheduler calls it with each key, for that task's ticket."""

    def __init__(self, common: Ticket, known: dict[Any, tuple[Any, ...]], look: list[Surrounding]) -> None:
        self._common, self._known, self._look, self._count = common, known, look, 0

    def __call__(self, key: object) -> Any:
        self._count += 1
        in_graph = self._common.number, None, self._look if self._count <= _MOST_LOOKED_AT else ()
        number, first, look = self._known.get(key, in_graph)
        ticket = Ticket(self._common.surroundings, number, first, key not in self._known, look)
        return sys.modules["distributed.protocol.serialize"].ToPickle(ticket)


class DaskTask(Task):
    """A task on a Dask worker. Its work is Dask's own task object, with the data that it depends on."""

    def __init__(self, ticket: Ticket, worker: Any, work: Work) -> None:
        super().__init__(work, [*load_surroundings(ticket.surroundings), *ticket.look], ticket.number, ticket.first)
        self.worker, self.is_in_graph = worker, ticket.is_in_graph

    @property
    def may_wait(self) -> bool:  # type: ignore[override]
        """False on the worker's event loop, which every other task needs."""
        return threading.get_ident() != getattr(self.worker, "thread_id", None)

    def run(self, /, *args: object, **kwargs: object) -> Any:
        """Run the task with the arguments that Dask gives. Dask's runner is handed this in place of its own task."""
        self.work = self.work[0], args, kwargs
        try:
            return self()
        except BaseException as error:
            self.error = error
            self.take_error()  # Dask sends the traceback's frames, and from Python 3.11 a bare `raise` adds none
            raise
        finally:
            _Hooks.here().release_later(self.worker)

    async def run_async(self, /, *args: object) -> Any:
        """Do what `run` does, for a task that is awaited on the worker's event loop."""
        self.work = self.work[0], args, {}
        with self:
            function, args, _ = self.work
            try:
                self.result = None if self.error is not None else await function(*args)
            except BaseException as error:
                self.error = error
        _Hooks.here().release_later(self.worker)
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
    """Name the function that calls an actor's method on a thread. None unless all that actors need is there."""
    worker = getattr(module, "Worker", None)
    if hasattr(worker, "actor_execute") and hasattr(worker, "_instances") and hasattr(module, "iscoroutinefunction"):
        return next((name for name in ("_run_actor", "apply_function_actor") if hasattr(module, name)), None)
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


class _Hooks(ProcessState):
    def __init__(self) -> None:
        self._module: Any = None
        self._idle_since, self._will_release = 0.0, False

    def install(self, module: Any, *, for_actors: bool) -> None:
        """Hook the worker's module, once. `for_actors` also wraps each worker's handler of calls to actors."""
        if self._module is None and (name := task_runner_name(module)):
            self._module = module
            # Keeps the import watcher in `sys.meta_path`: taking it out would make another thread skip a finder.
            Patches().when_imported("no such module", id)
            self._hook_tasks(module, name)
            self._hook_actors(module)
        for worker in list(module.Worker._instances) if for_actors else ():
            if type(handler := worker.handlers["actor_execute"]) is MethodType:
                call = functools.partial(self._call_actor, worker, handler)
                worker.handlers["actor_execute"] = functools.update_wrapper(call, handler)

    def _hook_tasks(self, module: Any, name: str) -> None:
        run_on_thread, run_function = getattr(module, name), module.run
        run_on_loop = getattr(module, "_run_task_async", None)

        def task_for(function: Any, key: object) -> DaskTask | None:
            """Make the `Task` for the Dask task with this key. None if it has no ticket."""
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                worker = module.get_worker()
                if isinstance(ticket := worker.state.tasks[key].annotations[ANNOTATION], Ticket):
                    return DaskTask(ticket, worker, (function, (), {}))
            return None

        def run_task(function: Any, *rest: Any, **named: Any) -> Any:
            if task := task_for(function, getattr(module.thread_state, "key", None)):
                return run_on_thread(task.run, *rest, **named)
            with _unmarked():
                return run_on_thread(function, *rest, **named)

        async def run_async_task(function: Any, *rest: Any, **named: Any) -> Any:
            assert run_on_loop is not None
            if task := task_for(function, getattr(function, "key", None)):
                return await run_on_loop(task.run_async, *rest, **named)
            with _unmarked():
                return await run_on_loop(function, *rest, **named)

        @functools.wraps(run_function)
        async def run(*args: Any, **named: Any) -> Any:
            """For `client.run`."""
            WorkerSettings.here().release()
            return await run_function(*args, **named)

        setattr(module, name, run_task)
        module.run = run
        if run_on_loop is not None:
            module._run_task_async = run_async_task

    def _hook_actors(self, module: Any) -> None:
        if (name := method_runner_name(module)) is None:
            return
        original = getattr(module, name)

        def run_method(method: Any, args: Any, kwargs: dict[str, Any], *rest: Any, **named: Any) -> Any:
            task = kwargs.pop(KEYWORD, None)
            with _unmarked() if task is None else task:
                return original(method, args, kwargs, *rest, **named)

        setattr(module, name, run_method)

    async def _call_actor(self, worker: Any, handler: Any, /, **message: Any) -> Any:
        """Take the ticket out of the method's keywords, and surround the method wherever Dask will run it."""
        kwargs = message.get("kwargs") or {}
        if not isinstance(ticket := kwargs.pop(KEYWORD, None), Ticket):
            return await handler(**message)
        method = getattr(worker.state.actors.get(message["actor"]), message["function"], None)
        task = DaskTask(ticket, worker, (method, (), {}))
        try:
            if kwargs.get("separate_thread", True) and not self._module.iscoroutinefunction(method):
                kwargs[KEYWORD] = task
                return await handler(**message)
            with task:
                return await handler(**message)
        finally:
            self.release_later(worker)

    def release_later(self, worker: Any) -> None:
        """Put the worker's own settings back once it is idle, since its plugins and its own logging use them too."""
        self._idle_since = time.monotonic()
        if not self._will_release:
            self._will_release = True
            worker.loop.add_callback(self._release_when_idle, worker.loop)

    def _release_when_idle(self, loop: Any) -> None:
        if (left := self._idle_since + _LINGER - time.monotonic()) > 0:
            loop.call_later(left, self._release_when_idle, loop)
        else:
            self._will_release = False
            WorkerSettings.here().release()
