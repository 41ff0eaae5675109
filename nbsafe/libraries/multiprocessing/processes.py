"""`Process.start`, in multiprocessing and in its fork, multiprocess. Every pool starts its workers through it."""

from __future__ import annotations

import io
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.libraries import mpire, pickles
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing import channels, managers, picklers
from nbsafe.libraries.multiprocessing.process_loading import LoadWatch
from nbsafe.libraries.tasks import Launch, Launcher
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.sending import forks
from nbsafe.snapshot.sending.residents import keep_current
from nbsafe.tasks import surroundings

_PIPE_SIZE = 65536
_WINDOWS_PIPE_SIZE = 4096
_BOOKKEEPING = {"_identity", "_config", "_parent_pid", "_parent_name", "_popen", "_closed", "_name"}
_BOOKKEEPING |= {"_target", "_args", "_kwargs"}
_starting: ContextVar[Route | None] = ContextVar("nbsafe_starting", default=None)
_watching: ContextVar[LoadWatch | None] = ContextVar("nbsafe_watching", default=None)


def pool_launcher(hooks: Hooks, call: str, *, hangs: bool = False, reported: bool = False) -> Launcher:
    """For the worker functions of `Pool` and of the executors, whose first four arguments are alike."""

    def launch(tasks: object, results: object, initializer: object, initargs: object, *_: object) -> Launch:
        objects = {} if initializer is None else {"initializer": initializer, "initargs": initargs}
        first = tasks not in hooks.started_pools
        return Launch(call, objects, tasks, hangs, first, reported)

    return launch


def start_method_named(name: str) -> StartMethod:
    """loky's own methods start a new interpreter, as spawn does."""
    return "fork" if name == "fork" else "forkserver" if name == "forkserver" else "spawn"


def hook_reduction(hooks: Hooks, reduction: Any) -> None:
    by_value.extend(hooks.patches, reduction.ForkingPickler)

    @hooks.around(reduction, "dump")
    def dump(proceed: Proceed, /, obj: object, file: Any, *rest: Any, **named: Any) -> Any:
        """`start` blocks for good if the child dies before it has read more than the pipe holds."""
        route, watch = _starting.get(), _watching.get()
        if watch is not None:
            obj = watch.wrap(obj, reduction.__package__)
        if route is None:
            return proceed(obj, file, *rest, **named)
        is_buffer = isinstance(file, io.BytesIO)  # on Windows it is the pipe itself, and the child has started
        buffer = file if is_buffer else io.BytesIO()
        offset = buffer.tell()
        proceed(obj, buffer, *rest, **named)
        names: Objects = {}
        with surviving("reading a new process's pickle"):
            is_large = buffer.tell() > (_PIPE_SIZE if is_buffer else _WINDOWS_PIPE_SIZE)
            would_hang = route.hangs or (route.start_method == "spawn" and is_large)
            names = pickles.notebook_objects(memoryview(buffer.getvalue())[offset:]) if would_hang else {}
        hooks.sending_names(route._replace(hangs=True), names)
        if not is_buffer:
            try:
                file.write(buffer.getvalue())
            except OSError as error:
                raise Stop(error) from None
        return None


def hook_process(hooks: Hooks, module: Any) -> None:
    channels.hook_channels(hooks, module.__package__)
    hooks.when_imported(f"{module.__package__}.managers", managers.hook_managers)
    if module.__package__ == "multiprocessing":
        hooks.when_imported("mpire.pool", mpire.hook_pool)

    @hooks.around(module.BaseProcess, "start", risk=STALE_VALUES)
    def start(proceed: Proceed, process: Any) -> None:
        managers.update_servers()
        method = start_method_of(process)
        launch = _launch_of(hooks, process)
        route = route_of_start(launch.call, type(process), method, launch.pool)._replace(hangs=launch.hangs)
        if launch.first and launch.objects and not launch.reported:
            hooks.departing(route, launch.objects)

        surroundings.note_start(process, route, has_initializer="initializer" in launch.objects)
        if launch.first and "initializer" in launch.objects and any_portable():
            keep_current(launch.pool, launch.objects["initargs"], initializer=launch.objects["initializer"])
        if launch.equip is not None and runs_this_python(module, method):
            launch.equip(process)
        watch, waited_on = None, _channels_of(process, launch)
        if method == "fork":
            with forks.forking(launch.pool, *launch.objects.values(), replaces_workers=launch.replaces_workers):
                proceed(process)
        else:
            call = Call(route)
            call.take_values(*launch.objects.values())
            if launch.call == "Process.start" and process._target is not None:
                _share_arguments(call, process)
            watch = LoadWatch(hooks, route, process, launch.objects)
            # A `Pool` tries again, and then its workers report for themselves.
            is_watched = launch.objects and not (launch.pool and launch.hangs) and runs_this_python(module, method)
            try:
                # Later workers of a pool may start on a thread that an exception would end.
                with (
                    call,
                    watch,
                    setting(_starting, route if launch.first else None),
                    setting(_watching, watch if is_watched else None),
                ):
                    proceed(process)
            except Exception as error:
                hooks.cannot_pickle(route, launch.objects, error)
                raise
            call.keep_files_until(_has_ended(process))

        channels.note_holder(process, waited_on, watch)
        if launch.pool is not None:
            hooks.started_pools.add(launch.pool)
            hooks.workers_started(launch.pool, method, _has_ended(process))


def _share_arguments(call: Call, process: Any) -> None:
    """Make the target a `Task`, but only if an argument is part of its globals too. `start` deletes all three."""
    work = target, args, kwargs = process._target, process._args, process._kwargs
    task = call.task(work, target, [*args, *kwargs.values()])
    if task is not None and task.pickled_work is not work:
        process._target, process._args, process._kwargs = task, (), {}


def route_of_start(call: str, process_class: type, method: StartMethod, pool: object | None) -> Route:
    pickler, trial = picklers.of_start(process_class)
    return Route(call, pickler, method, pool, starts_process=True, inherited=method == "fork", trial=trial)


def start_method_of(process: Any) -> StartMethod:
    name = getattr(process, "_start_method", None)
    if name is None:
        is_dills = any(base.__module__ == "multiprocess.process" for base in type(process).__mro__)
        package = "multiprocess" if is_dills else "multiprocessing"
        name = sys.modules[package].get_start_method()  # fixes the default, as starting is about to
    return start_method_named(name)


def runs_this_python(module: Any, method: StartMethod) -> bool:
    """Another interpreter, chosen with `set_executable`, may not have nbsafe."""
    spawn = sys.modules.get(f"{module.__package__}.spawn")
    return method == "fork" or spawn is None or os.fsdecode(spawn.get_executable()) == sys.executable


def _launch_of(hooks: Hooks, process: Any) -> Launch:
    target = process._target
    for worker_function, launcher in hooks.launchers.items():
        if target is worker_function:
            return launcher(*process._args, **process._kwargs)
    objects: dict[str, object] = {}
    if target is not None:
        objects.update(task=target, args=process._args, kwargs=process._kwargs)
    if not type(process).__module__.startswith(("multiprocessing.", "multiprocess.")):
        objects["process"] = type(process)
    objects.update({f"process.{name}": value for name, value in vars(process).items() if name not in _BOOKKEEPING})
    launch = Launch("Process.start", objects)
    return launch._replace(hangs=bool(_channels_of(process, launch)))


def _channels_of(process: Any, launch: Launch) -> list[object]:
    """The notebook waits on these for a process's answer. Libraries watch their own processes."""
    given = [*process._args, *process._kwargs.values(), *launch.objects.values()]
    return list(filter(channels.is_channel, given)) if launch.call == "Process.start" else []


def _has_ended(process: Any) -> Callable[[], bool]:
    popen = weakref.ref(process._popen)

    def has_ended() -> bool:
        # Not `exitcode`: that reaps the child, and would race with a `join` on another thread.
        return getattr(popen(), "returncode", 0) is not None

    return has_ended
