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
from multiprocessing import connection, queues
from types import MethodType
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries import calls, explaining
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.libraries.multiprocessing import picklers, processes
from nbsafe.libraries.multiprocessing.in_workers import CallQueue, CouldNotLoad
from nbsafe.libraries.multiprocessing.loky_memory import RoomForValues
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import forks
from nbsafe.tasks import failures, mailbox
from nbsafe.tasks.progress import Sweep, stop_if_interrupted

_mapping: ContextVar[Call | None] = ContextVar("nbsafe_executor_map", default=None)


def hook_executor(hooks: Hooks, module: Any) -> None:
    """Hook one of the three modules that have a `ProcessPoolExecutor`: Python's, loky's, or joblib's copy of that."""
    loky = hasattr(module, "get_loky_pickler_name")
    library = "loky" if loky else "ProcessPoolExecutor"
    # `map` submits one `partial` object again and again, on Python 3.14 even after it has returned.
    maps: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
    # By an executor's queue of calls, which stands for it: the part of its route that does not change.
    routes: weakref.WeakKeyDictionary[Any, Route] = weakref.WeakKeyDictionary()
    if loky:
        _hook_loky_methods(hooks, sys.modules[f"{module.__package__}.backend.reduction"])

    def route_through(queue: Any) -> Route:
        pickler, trial = picklers.of_loky(module.__package__, queue._reducers) if loky else picklers.of_messages(queues)
        return routes[queue]._replace(pool=queue, pickler=pickler, trial=trial)

    def meet(executor: Any, queue: Any, *first_task: object) -> None:
        """Do what comes before an executor's first task. Its workers start only after that has been taken."""
        context = executor._context if loky else executor._mp_context
        method = processes.start_method_named(context.get_start_method())
        reports = loky or processes.runs_this_python(queues, method)
        size = None if loky else executor._max_workers  # loky's may grow
        route = Route(f"{library}.submit", start_method=method, reports=reports, surrounds_tasks=True, workers=size)
        processes.announce_pool(hooks, route._replace(pool=queue), context, executor._initializer, executor._initargs)
        routes[queue] = route
        _watch_results(hooks, executor, route_through(queue))
        if method == "fork" and not executor._processes:
            forks.expect(queue, *first_task, executor._initializer, executor._initargs)

    def launch(tasks: Any, results: Any, initializer: Any, initargs: Any, *rest: Any) -> processes.Launch:
        def equip(worker: Any) -> None:
            worker._args = (CallQueue(tasks, results), *worker._args[1:])

        # loky's own workers say when they cannot load a task.
        objects = processes.initializer_objects(initializer, initargs)
        return processes.Launch(library, objects, tasks, is_new=False, equip=None if loky else equip)

    hooks.launchers[module._process_worker] = launch

    @hooks.around(module.ProcessPoolExecutor, "map")
    def map_(proceed: Proceed, executor: Any, /, *args: Any, **named: Any) -> Any:
        """Make one call, and one sweep, for all the chunks that `map` is about to submit."""
        sweep, pending = Sweep(is_lazy=True), executor._pending_work_items
        call, sweep.pool = Call(Route(f"{library}.map"), sweep), pending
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

    @hooks.around(module.ProcessPoolExecutor, "submit")
    def submit(proceed: Proceed, executor: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap the work in a `Task`. It belongs to joblib's call, to that of a `map`, or else to a new one."""
        call, queue, work = calls.take_outer_call(), executor._call_queue, (fn, args, kwargs)
        if queue is None:  # it has been shut down
            return proceed(executor, fn, *args, **kwargs)
        if queue not in routes:
            meet(executor, queue, fn, args)
        if type(fn) is partial and fn.func is module._process_chunk:
            if fn not in maps and (mapping := _mapping.get()) is not None:
                maps[fn] = mapping
            call, work = maps.get(fn), (partial(fn), args, kwargs)  # a copy, so that the key can go
        if call is None or not call.has_begun:
            objects = calls.objects_of(work)
            if call is not None and call.route.call == "joblib.Parallel" and any_portable():
                _renew_if_outdated(hooks, executor, objects)
            call = calls.begin(hooks, route_through(queue), objects, call)
            if loky:
                call.library_surroundings = [RoomForValues(module)]
        # The executor holds the task until it is done, and the task keeps its call's files.
        fn, args, kwargs = calls.send(call, work)
        return proceed(executor, fn, *args, **kwargs)

    @hooks.around(module.ProcessPoolExecutor, "shutdown", risk="")
    def shutdown(proceed: Proceed, executor: Any, /, *args: Any, **named: Any) -> Any:
        stop_if_interrupted(sys.exc_info()[1], executor._pending_work_items)
        return proceed(executor, *args, **named)

    @hooks.around(module._SafeQueue, "_on_queue_feeder_error")
    def could_not_pickle(proceed: Proceed, queue: Any, e: BaseException, obj: Any) -> Any:
        """Have the guard explain a task that the queue's thread could not pickle, before its future fails."""
        if isinstance(obj, module._CallItem) and queue in routes:
            explaining.unpicklable_task(hooks, route_through(queue), (obj.fn, obj.args, obj.kwargs), e)
            calls.answered(hooks, obj.fn, False, e)
        return proceed(queue, e, obj)

    @hooks.around(module._ExecutorManagerThread, "terminate_broken")
    def worker_died(proceed: Proceed, thread: Any, why: Any) -> Any:
        """Fail the pending tasks' sweeps, and add to the executor's error the item that each dead worker was running.

        `why` is loky's exception; or in concurrent.futures, lines for the cause of its own, or None.
        """
        dead = [worker for worker in list(thread.processes.values()) if connection.wait([worker.sentinel], 0)]
        for worker in dead:
            worker.join(1)  # its pipes close a moment before its exit code is known
        sentences = [said for each in dead if (said := failures.explain_death(each.pid, each.exitcode or 0))]
        for item in list(thread.pending_work_items.values()):
            calls.answered(hooks, item.fn, False, None)
        if sentences and loky:
            why.args = ("\n\n".join([*sentences, str(why)]),)
        elif sentences:
            why = [*(why or ()), failures.as_frame(" ".join(sentences))]
        return proceed(thread, why)


def _renew_if_outdated(hooks: Hooks, executor: Any, first_item: dict[str, object]) -> None:
    """Replace joblib's workers for a portable call, if they hold a module as it was before a reload."""
    is_free = hasattr(executor, "_resize") and not executor._pending_work_items  # another call may still be running
    if is_free and calls.holds_portable_code(first_item, width=100) and hooks.retires_workers(executor._call_queue):
        size = executor._max_workers
        try:
            executor._resize(0)
        finally:
            executor._max_workers = size  # the submission starts them


def _hook_loky_methods(hooks: Hooks, reduction: Any) -> None:
    """Send a portable method as its function. loky would send its name, which may by now mean another, or none."""
    by_name = reduction._dispatch_table[MethodType]

    def reduce(method: MethodType) -> Any:
        if hooks.attempt(by_value.method_goes_by_function, method):
            return by_value.bind, (method.__func__, method.__self__)
        return by_name(method)

    hooks.patches.set_item(reduction._dispatch_table, MethodType, reduce)


def _watch_results(hooks: Hooks, executor: Any, route: Route) -> None:
    """Stand between the executor's thread and its pipe of results, by replacing `recv` on that one connection.

    Before the thread gets a result, the task's output is delivered, its surroundings hear of the answer, and the guard
    hears of anything that could not be pickled or loaded.
    """
    # The reader will hold `receive`, so that must not hold the reader: its pipe would stay open until a collection.
    reader: Any = weakref.proxy(executor._result_queue._reader)
    module, pending = sys.modules[reader.__class__.__module__], executor._pending_work_items

    def explain_unloadable(traceback: str) -> None:
        """Tell the guard that a worker could not load a task. Nothing says which, so each running one is a suspect."""
        running = [(item.fn, item.args, item.kwargs) for item in list(pending.values()) if item.future.running()]
        explaining.unloadable_task(hooks, route, running, traceback)

    def explain_if_unsent(error: Exception) -> None:
        """Tell the guard if a worker's error came from pickling its answer."""
        if ", in _sendback_result\n" in (traceback := explaining.remote_traceback(error)):
            raised = "During handling of the above exception" in traceback  # the task's own, that is
            explaining.unpicklable_result(hooks, route, error, "exception" if raised else "result")

    def receive() -> Any:
        data = reader.recv_bytes()
        mailbox.catch_up()
        try:
            item = module._ForkingPickler.loads(data)
        except CouldNotLoad as error:
            hooks.attempt(explain_unloadable, *error.args)
            raise
        except Exception as error:
            hooks.attempt(explaining.unloadable_result, hooks, route, data, error)
            raise
        if type(item).__name__ == "_RemoteTraceback":  # what a worker of loky's sends as it dies
            hooks.attempt(explain_unloadable, item.tb)
        elif work := pending.get(getattr(item, "work_id", None)):  # a worker that is leaving sends its id
            calls.answered(hooks, work.fn, item.exception is None, item.result, len(data))
            if isinstance(item.exception, Exception):  # and not the stop button
                hooks.attempt(explain_if_unsent, item.exception)
        return item

    reader.recv = receive
