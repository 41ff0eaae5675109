"""The adapter for `ProcessPoolExecutor`, in concurrent.futures and in loky, which began as a copy of it.

This part runs in the kernel. Every task goes through `submit`, also those of `map` and of joblib, so that is where it
becomes a `Task`. The executor's own thread reads the results, and `_watch_results` sees them first.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import wait
from types import MethodType
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries import calls, explaining
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.launch import Launch
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.libraries.multiprocessing.in_workers import CallQueue, CouldNotLoad
from nbsafe.libraries.multiprocessing.processes import (
    pool_launcher,
    route_of_start,
    runs_this_python,
    start_method_named,
)
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.sending import forks
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.task import Task, Work
from nbsafe.tasks import failures, mailbox
from nbsafe.tasks.chunks import chunk_in
from nbsafe.tasks.progress import Sweep

_mapping: ContextVar[Call | None] = ContextVar("nbsafe_executor_map", default=None)


def hook_executor(hooks: Hooks, module: Any) -> None:
    """Hook one of the three modules that have a `ProcessPoolExecutor`: Python's, loky's, or joblib's copy of that."""
    loky = hasattr(module, "get_loky_pickler_name")
    library = "loky" if loky else "ProcessPoolExecutor"
    # `map` submits one `partial` object again and again, on Python 3.14 even after it has returned.
    maps: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
    queues, read_arguments = sys.modules["multiprocessing.queues"], pool_launcher(hooks, library, reported=True)
    # By an executor's queue of calls: its start method, and its size unless that may grow, as loky's does.
    known: weakref.WeakKeyDictionary[Any, tuple[StartMethod, int | None]] = weakref.WeakKeyDictionary()

    def route_through(call_queue: Any) -> Route:
        """Describe the executor that has this queue of calls. The queue stands for it, as the route's `pool`."""
        method, size = known.get(call_queue, ("spawn", None))
        pickler, trial = (
            picklers.of_loky(module.__package__, call_queue._reducers) if loky else picklers.of_messages(queues)
        )
        reports = loky or runs_this_python(queues, method)
        return Route(
            f"{library}.submit",
            pickler,
            method,
            call_queue,
            reports=reports,
            trial=trial,
            surrounds_tasks=True,
            workers=size,
        )

    def meet(executor: Any) -> None:
        """Do what comes before an executor's first task. The guard needs the initializer to judge that task."""
        context, call_queue = executor._context if loky else executor._mp_context, executor._call_queue
        method = start_method_named(context.get_start_method())
        if executor._initializer is not None:
            objects = {"initializer": executor._initializer, "initargs": executor._initargs}
            hooks.departing(route_of_start(library, context.Process, method, call_queue), objects)
        known[call_queue] = method, None if loky else executor._max_workers
        _watch_results(hooks, module, executor, route_through(call_queue))

    def launch(tasks: Any, results: Any, *rest: Any) -> Launch:
        def equip(worker: Any) -> None:
            worker._args = (CallQueue(tasks, results), *worker._args[1:])

        # loky's own workers say when they cannot load a task.
        return read_arguments(tasks, results, *rest)._replace(equip=None if loky else equip)

    hooks.launchers[module._process_worker] = launch

    @hooks.around(module.ProcessPoolExecutor, "map", risk=STALE_VALUES)
    def map_(proceed: Proceed, executor: Any, /, *args: Any, **named: Any) -> Any:
        """Make one call, and one sweep, for all the chunks that `map` is about to submit."""
        sweep, pending = Sweep(is_lazy=True), executor._pending_work_items
        call = Call(Route(f"{library}.map"), sweep)
        with setting(_mapping, call), contextlib.ExitStack() as if_it_raises:  # as the user's iterable may
            if_it_raises.enter_context(sweep)
            results = proceed(executor, *args, **named)
            if_it_raises.pop_all()
        if not call.is_portable:
            return results
        if named.get("buffersize") is None:
            sweep.all_sent(call.items_sent)
            sweep.is_abandoned = lambda: not pending  # they have been cancelled
        return sweep.follow(results)

    @hooks.around(module.ProcessPoolExecutor, "submit", risk=STALE_VALUES)
    def submit(proceed: Proceed, executor: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap the work in a `Task`. It belongs to joblib's call, to that of a `map`, or else to a new one."""
        call, queue, work = calls.take_outer_call(), executor._call_queue, (fn, args, kwargs)
        if queue is None:  # it has been shut down
            return proceed(executor, fn, *args, **kwargs)
        if queue not in known:
            meet(executor)
            forks_now = route_through(queue).start_method == "fork" and not executor._processes
            if forks_now:
                forks.expect(queue, fn, args, executor._initializer, executor._initargs)
        if type(fn) is partial and fn.func is module._process_chunk:
            if fn not in maps and (mapping := _mapping.get()) is not None:
                maps[fn] = mapping
            call, work = maps.get(fn), (partial(fn), args, kwargs)  # a copy, so that the key can go
        if call is None or not call.has_begun:
            if call is not None and call.route.call == "joblib.Parallel":
                _renew_if_outdated(hooks, executor, work)
            call = calls.begin(hooks, route_through(queue), calls.objects_of(work), call)
        # The executor holds the task until it is done, and the task keeps its call's files.
        fn, args, kwargs = calls.send(call, work)
        return proceed(executor, fn, *args, **kwargs)

    @hooks.around(module._SafeQueue, "_on_queue_feeder_error")
    def could_not_pickle(proceed: Proceed, queue: Any, e: BaseException, obj: Any) -> Any:
        """Have the guard explain a task that the queue's thread could not pickle, before its future fails."""
        if isinstance(obj, module._CallItem):
            explaining.unpicklable_task(hooks, route_through(queue), (obj.fn, obj.args, obj.kwargs), e)
            if type(obj.fn) is Task:
                hooks.attempt(obj.fn.answered, False, e, 0)
        return proceed(queue, e, obj)

    @hooks.around(module._ExecutorManagerThread, "terminate_broken")
    def worker_died(proceed: Proceed, thread: Any, why: Any) -> Any:
        """Fail the pending tasks' sweeps, and add to the executor's error the item that each dead worker was running.

        `why` is loky's exception; or in concurrent.futures, lines for the cause of its own, or None.
        """
        sentences = _explain_deaths(list(thread.processes.values()))
        for item in list(thread.pending_work_items.values()):
            if type(item.fn) is Task:
                item.fn.answered(False, None, 0)
        if sentences:
            if loky:
                why.args = ("\n\n".join([*sentences, str(why)]),)
            else:
                why = [*(why or ()), failures.as_frame(" ".join(sentences))]
        return proceed(thread, why)


def _explain_deaths(workers: list[Any]) -> list[str]:
    """Say which portable item each dead worker was running."""
    ended = wait([worker.sentinel for worker in workers], 0)
    sentences = []
    for worker in workers:
        if worker.sentinel in ended:
            worker.join(1)  # its pipes close a moment before its exit code is known
            sentences.append(failures.explain_death(worker.pid, worker.exitcode or 0))
    return [sentence for sentence in sentences if sentence]


def _renew_if_outdated(hooks: Hooks, executor: Any, batch: Work) -> None:
    """Replace joblib's workers for a portable call, if they hold a module as it was before a reload."""
    chunk = chunk_in(batch)
    is_free = hasattr(executor, "_resize") and not executor._pending_work_items  # another call may still be running
    found = search([chunk.function, *chunk.arguments()], width=100) if is_free and any_portable() else None
    if found and found.is_portable and hooks.retires_workers(executor._call_queue):
        size = executor._max_workers
        try:
            executor._resize(0)
        finally:
            executor._max_workers = size  # the submission starts them


def hook_loky_methods(hooks: Hooks, reduction: Any) -> None:
    """Send a portable method as its function. loky would send its name, which may by now mean another, or none."""
    by_name = reduction._dispatch_table[MethodType]

    def reduce(method: MethodType) -> Any:
        if hooks.attempt(by_value.method_goes_by_function, method):
            return by_value.bind, (method.__func__, method.__self__)
        return by_name(method)

    hooks.patches.set_item(reduction._dispatch_table, MethodType, reduce)


def _watch_results(hooks: Hooks, module: Any, executor: Any, route: Route) -> None:
    """Stand between the executor's thread and its pipe of results, by replacing `recv` on that one connection.

    Before the thread gets a result, the task's output is delivered, its surroundings hear of the answer, and the guard
    hears of anything that could not be pickled or loaded.
    """
    # The reader will hold `receive`, so that must not hold the reader: its pipe would stay open until a collection.
    reader: Any = weakref.proxy(executor._result_queue._reader)
    connection, pending = sys.modules[type(executor._result_queue._reader).__module__], executor._pending_work_items
    remote_traceback = getattr(module, "_RemoteTraceback", None)  # what a worker of loky's sends as it dies

    def explain_unloadable(traceback: str) -> None:
        """Tell the guard that a worker could not load a task. Nothing says which, so each running one is a suspect."""
        running = [(item.fn, item.args, item.kwargs) for item in list(pending.values()) if item.future.running()]
        explaining.unloadable_task(hooks, route, running, traceback)

    def receive() -> Any:
        data = reader.recv_bytes()
        mailbox.catch_up()
        try:
            item = connection._ForkingPickler.loads(data)
        except CouldNotLoad as error:
            hooks.attempt(explain_unloadable, *error.args)
            raise
        except Exception as error:
            hooks.attempt(explaining.unloadable_result, hooks, route, data, error)
            raise
        if type(item) is remote_traceback:
            hooks.attempt(explain_unloadable, item.tb)
        raised = getattr(item, "exception", None)
        task = getattr(pending.get(getattr(item, "work_id", None)), "fn", None)
        if type(task) is Task:
            hooks.attempt(task.answered, raised is None, item.result, len(data))
        if isinstance(raised, Exception):  # and not the stop button
            hooks.attempt(_explain_if_unsent, hooks, route, raised)
        return item

    reader.recv = receive


def _explain_if_unsent(hooks: Hooks, route: Route, error: BaseException) -> None:
    """Tell the guard if a worker's error came from pickling its answer."""
    traceback = explaining.remote_traceback(error)
    if ", in _sendback_result\n" in traceback:
        raised = "During handling of the above exception" in traceback  # the task's own, that is
        explaining.unpicklable_result(hooks, route, error, "exception" if raised else "result")
