"""`ProcessPoolExecutor`, in concurrent.futures and in loky, which began as a copy of it."""

from __future__ import annotations

import select
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries import failures, pool_sizes
from nbsafe.libraries.calls import ALONE, Call, Place, Repeats, TightLoop, take_batch
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.libraries.multiprocessing.executor_worker import CouldNotLoad, Inbox
from nbsafe.libraries.multiprocessing.processes import (
    pool_launcher,
    route_of_start,
    runs_this_python,
    start_method_named,
)
from nbsafe.libraries.tasks import Launch, Task
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.sending import forks
from nbsafe.tasks import chunks
from nbsafe.tasks.kernel import host

_CHUNK = Place(chunks.EXECUTOR, is_counted=True)


def hook_executor(hooks: Hooks, module: Any) -> None:
    loky = hasattr(module, "get_loky_pickler_name")
    library = "loky" if loky else "ProcessPoolExecutor"
    lone = f"{library}.submit"
    # `map` submits one `partial` object again and again, on Python 3.14 even after it has returned.
    maps: weakref.WeakKeyDictionary[Any, tuple[Call, Any]] = weakref.WeakKeyDictionary()
    queues, read_arguments = sys.modules["multiprocessing.queues"], pool_launcher(hooks, library, reported=True)
    start_methods: weakref.WeakKeyDictionary[Any, StartMethod] = weakref.WeakKeyDictionary()

    def route_through(call_queue: Any, call: str = lone) -> Route:
        method = start_methods.get(call_queue, "spawn")
        pickler, trial = (
            picklers.of_loky(module.__package__, call_queue._reducers) if loky else picklers.of_messages(queues)
        )
        reports = loky or runs_this_python(queues, method)
        return Route(call, pickler, method, call_queue, reports=reports, trial=trial, takes_settings=True)

    def meet(executor: Any) -> None:
        """Before its first task, and so before it has workers: the guard needs the initializer to judge the task."""
        context, call_queue = executor._context if loky else executor._mp_context, executor._call_queue
        method = start_method_named(context.get_start_method())
        if executor._initializer is not None:
            objects = {"initializer": executor._initializer, "initargs": executor._initargs}
            hooks.departing(route_of_start(library, context.Process, method, call_queue), objects)
        start_methods[call_queue] = method
        if not loky:  # loky's may grow
            pool_sizes.note(call_queue, executor._max_workers)
        _watch_results(hooks, module, executor, route_through(call_queue))
        hooks.attempt(_reuse_poller, executor)

    def launch(calls: Any, results: Any, *rest: Any) -> Launch:
        def equip(worker: Any) -> None:
            worker._args = (Inbox(calls, results), *worker._args[1:])

        # loky's own workers say when they cannot load a task.
        return read_arguments(calls, results, *rest)._replace(equip=None if loky else equip)

    def is_chunk(function: Any) -> bool:
        return type(function) is partial and function.func is module._process_chunk

    def unpack_chunk(sent: Task) -> tuple[str, Iterable[Task]] | None:
        if not is_chunk(sent.function):
            return None
        return f"{library}.map", [Task(sent.function.args[0], args, {}) for args in sent.args[0]]

    hooks.unpackers.append(unpack_chunk)
    hooks.launchers[module._process_worker] = launch

    loop, repeats = TightLoop(), Repeats()

    def is_routine(given: tuple[Any, ...]) -> bool:
        return not any_portable() and len(given) > 1 and loop.goes_on(given[0], given[1], given[2:])

    def sent_again(executor: Any, function: Any, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]] | None:
        if not any_portable() or not loop.goes_on(executor, function, args):
            return None
        queue = executor._call_queue
        return repeats.carry(Route(lone, start_method=start_methods[queue], pool=queue), function, args)

    @hooks.around(module.ProcessPoolExecutor, "submit", unless=is_routine, risk=STALE_VALUES)
    def submit(proceed: Proceed, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        batch, queue = take_batch(), executor._call_queue
        if queue is None:  # it has been shut down
            return proceed(executor, function, *args, **kwargs)
        if queue not in start_methods:
            meet(executor)
            if start_methods[queue] == "fork" and not executor._processes:  # it forks them in this very call
                forks.expect(queue, function, args, executor._initializer, executor._initargs)
        arguments: Iterable[object]
        if batch is not None:
            call, first, arguments = batch.call.through(route_through(queue)), batch.tasks[0], batch.objects()
            place = batch.place
            if loky and not call.announced and any_portable() and call.take_values(*batch.objects()):
                _renew_if_outdated(hooks, executor)
        elif is_chunk(function):
            if function not in maps:  # the call keeps what it sends, so it gets a copy, and the key can go
                maps[function] = Call(route_through(queue, f"{library}.map")), partial(function)
            (call, function), place = maps[function], _CHUNK
            first, arguments = (function.args[0], args[0][0], {}), chain.from_iterable(args[0])
        elif not kwargs and (again := sent_again(executor, function, args)):
            return proceed(executor, again[0], *again[1])
        else:
            call, first, arguments = Call(route_through(queue)), (function, args, kwargs), (*args, *kwargs.values())
            place = ALONE
        if not call.announced:
            call.announce(hooks, Task(*first).objects())
        # The executor holds the carrier until the task is done, and the carrier keeps the submission's files.
        function, args, kwargs = call.carry((function, args, kwargs), first[0], arguments, place)
        return proceed(executor, function, *args, **kwargs)

    @hooks.around(module._SafeQueue, "_on_queue_feeder_error")
    def could_not_pickle(proceed: Proceed, queue: Any, error: BaseException, item: Any) -> Any:
        if isinstance(item, module._CallItem):
            sent = Task(item.fn, item.args, item.kwargs)
            failures.report_unpicklable(hooks, route_through(queue), sent, error)
        return proceed(queue, error, item)


def _renew_if_outdated(hooks: Hooks, executor: Any) -> None:
    """joblib's workers outlive its calls, and would keep a module as it was before a reload."""
    is_free = hasattr(executor, "_resize") and not executor._pending_work_items  # another call may still be running
    if is_free and hooks.retires_workers(executor._call_queue):
        size = executor._max_workers
        try:
            executor._resize(0)
        finally:
            executor._max_workers = size  # the submission starts them


def hook_loky_methods(hooks: Hooks, reduction: Any) -> None:
    """loky sends a bound method as its name, which may by now mean another function, or none."""
    by_name = reduction._dispatch_table[MethodType]

    def reduce(method: MethodType) -> Any:
        if hooks.attempt(by_value.method_goes_by_function, method):
            return by_value.bind, (method.__func__, method.__self__)
        return by_name(method)

    hooks.patches.set_item(reduction._dispatch_table, MethodType, reduce)


def _watch_results(hooks: Hooks, module: Any, executor: Any, route: Route) -> None:
    # The reader will hold `receive`, so that must not hold the reader: its pipe would stay open until a collection.
    reader: Any = weakref.proxy(executor._result_queue._reader)
    connection, pending = sys.modules[type(executor._result_queue._reader).__module__], executor._pending_work_items
    remote_traceback = getattr(module, "_RemoteTraceback", None)  # what a worker of loky's sends as it dies

    def explain_unloadable(traceback: str) -> None:
        """Nothing says which task it was."""
        running = [Task(item.fn, item.args, item.kwargs) for item in list(pending.values()) if item.future.running()]
        failures.report_unloadable(hooks, route, running, traceback)

    def receive() -> Any:
        data = reader.recv_bytes()
        host.catch_up()
        try:
            item = connection._ForkingPickler.loads(data)
        except CouldNotLoad as error:
            hooks.attempt(explain_unloadable, *error.args)
            raise
        except Exception as error:
            hooks.attempt(failures.report_unloadable_result, hooks, route, data, error)
            raise
        if type(item) is remote_traceback:
            hooks.attempt(explain_unloadable, item.tb)
        if isinstance(raised := getattr(item, "exception", None), Exception):  # and not the stop button
            hooks.attempt(_explain_if_unsent, hooks, route, raised)
        return item

    reader.recv = receive


def _reuse_poller(executor: Any) -> None:
    """Pays for the watching: twice for each task, the executor's thread builds a selector just to look at one pipe."""
    if sys.platform != "win32" and hasattr(select, "poll"):
        reader, poller = executor._executor_manager_thread_wakeup._reader, select.poll()
        poller.register(reader.fileno(), select.POLLIN)
        reader._poll = lambda timeout: bool(poller.poll(None if timeout is None else timeout * 1000))


def _explain_if_unsent(hooks: Hooks, route: Route, error: BaseException) -> None:
    traceback = failures.remote_traceback(error)
    if ", in _sendback_result\n" in traceback:
        raised = "During handling of the above exception" in traceback  # the task's own, that is
        failures.report_unsent_result(hooks, route, error, "exception" if raised else "result")
