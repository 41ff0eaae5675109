"""The adapter for `Process.start`, in multiprocessing and in its fork, multiprocess. It runs in the kernel.

Every pool starts its workers this way, and so do PyTorch's `DataLoader` and many others. So this is where nbsafe learns
what a new process is given and what it inherits. A library's adapter says which arguments of its worker function are
the user's, by putting a function in `hooks.launchers`.

A forked process inherits its target. A spawned one loads it from a pickle, which `reduction.dump` writes inside
`start`.
"""

from __future__ import annotations

import io
import operator
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.libraries import pickles
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, Stop, setting
from nbsafe.libraries.launch import Launch, Launcher
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing import managers, picklers, unloadable
from nbsafe.libraries.multiprocessing.unloadable import LoadWatch
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.sending import forks
from nbsafe.snapshot.sending.residents import keep_current
from nbsafe.snapshot.sending.search import search
from nbsafe.tasks import surroundings

_PIPE_SIZE = 65536
_WINDOWS_PIPE_SIZE = 4096
# The attributes that every `Process` has. Any other is the user's.
_BOOKKEEPING = {"_identity", "_config", "_parent_pid", "_parent_name", "_popen", "_closed", "_name"}
_BOOKKEEPING |= {"_target", "_args", "_kwargs"}


class _Spawning(NamedTuple):
    """What `start` tells `dump` about the process that it is pickling."""

    process: object
    wrap: Callable[[object, str], object]  # gives what to pickle in its place
    route: Route | None  # None for a pool's later workers, which start on a thread that an exception would end


_spawning: ContextVar[_Spawning | None] = ContextVar("nbsafe_spawning", default=None)


def hook_process(hooks: Hooks, module: Any) -> None:
    unloadable.hook_channels(hooks, module.__package__)

    @hooks.around(module.BaseProcess, "start", risk=STALE_VALUES)
    def start(proceed: Proceed, process: Any) -> None:
        """Check what the process is given, note what it inherits, start it, and note who may come to wait for it."""
        managers.update_servers()
        method, launch = start_method_of(process), _launch_of(hooks, process)
        route = route_of_start(launch.call, type(process), method, launch.pool)._replace(hangs=launch.hangs)
        if launch.first and launch.objects and not launch.reported:
            hooks.departing(route, launch.objects)
        surroundings.note_start(process, route, has_initializer="initializer" in launch.objects)
        if launch.first and "initializer" in launch.objects and any_portable():
            keep_current(launch.pool, launch.objects["initargs"], initializer=launch.objects["initializer"])
        has_nbsafe = runs_this_python(module, method)
        if launch.equip is not None and has_nbsafe:
            launch.equip(process)
        watch, waited_on = None, _channels_of(process, launch)
        if method == "fork":
            _fork(proceed, process, launch)
        else:
            watch = _spawn(hooks, proceed, process, launch, route, has_nbsafe=has_nbsafe)
        unloadable.note_holder(process, waited_on, watch)
        if launch.pool is not None:
            hooks.started_pools.add(launch.pool)
            hooks.workers_started(launch.pool, method, _has_ended(process))


def _fork(start: Proceed, process: Any, launch: Launch) -> None:
    """Start a forked process, and record what it inherits, so that later snapshots can leave that out."""
    if launch.pool is not None and any_portable():  # or each worker would take 30 ms to import this for its first task
        import nbsafe.snapshot.receiving.resolving  # noqa: F401
    objects = launch.objects.values() if launch.is_sent_code else ()
    with forks.forking(launch.pool, *objects, replaces_workers=launch.replaces_workers):
        start(process)


def _spawn(hooks: Hooks, start: Proceed, process: Any, launch: Launch, route: Route, *, has_nbsafe: bool) -> LoadWatch:
    """Start a process that loads its target from a pickle. Give the watch that will hear whether it could.

    The pickle is written deep inside `start`, so the hook on `reduction.dump` is told what to do through `_spawning`.
    """
    call, watch = Call(route), LoadWatch(hooks, route, launch.objects)
    closures = search(launch.objects.values()).functions if call.take_values(*launch.objects.values()) else []
    if launch.call == "Process.start" and process._target is not None:
        _share_arguments(call, process)
    # A `Pool` tries again, and then its workers report for themselves.
    is_watched = has_nbsafe and launch.objects and not (launch.pool and launch.hangs)

    def wrap(obj: object, package: str) -> object:
        if closures:
            obj = OnLoad(operator.getitem, (_with_set_up(closures[0]), obj), 1)
        return watch.wrap(obj, package) if is_watched else obj

    try:
        with call, watch, setting(_spawning, _Spawning(process, wrap, route if launch.first else None)):
            start(process)
    except Exception as error:
        hooks.cannot_pickle(route, launch.objects, error)
        raise
    call.keep_files_until(_has_ended(process))
    return watch


def _with_set_up(closure: FunctionType) -> object:
    """Give what brings a new process the set-up cells and registrations of this closure's notebook.

    A library may pickle the closure itself, with cloudpickle, as vector environments do. That meets no tag:

        Process(target=CloudpickleWrapper(lambda: gym.make("Lane-v0")))     # registered in a portable cell
    """
    return by_value.within_closure(FunctionType((lambda: None).__code__, closure.__globals__))


def _share_arguments(call: Call, process: Any) -> None:
    """Make the target a `Task`, but only if an argument is part of its globals too. `start` deletes all three."""
    work = target, args, kwargs = process._target, process._args, process._kwargs
    task = call.task(work, target, [*args, *kwargs.values()])
    if task is not None and task.pickled_work is not work:
        process._target, process._args, process._kwargs = task, (), {}


def hook_reduction(hooks: Hooks, reduction: Any) -> None:
    by_value.extend(hooks.patches, reduction.ForkingPickler)

    @hooks.around(reduction, "dump")
    def dump(proceed: Proceed, /, obj: object, file: Any, *rest: Any, **named: Any) -> Any:
        """Look at the pickle before it goes. `start` blocks for good if the child dies before it has read it all."""
        spawning = _spawning.get()
        if spawning is not None and obj is spawning.process:
            obj = spawning.wrap(obj, reduction.__package__)
        if spawning is None or (route := spawning.route) is None:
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


def _launch_of(hooks: Hooks, process: Any) -> Launch:
    """Say what a process is being started for: a library's pool, or else the user's own target."""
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
    """Give the queues and pipes on which the notebook may wait for a process. Libraries watch their own processes."""
    given = [*process._args, *process._kwargs.values(), *launch.objects.values()]
    return list(filter(unloadable.is_channel, given)) if launch.call == "Process.start" else []


def _has_ended(process: Any) -> Callable[[], bool]:
    """Give a function that says whether the process has been seen to end, or has been dropped.

    Not by `exitcode`: that reaps the child, and would race with a `join` on another thread.
    """
    popen = weakref.ref(process._popen)
    return lambda: getattr(popen(), "returncode", 0) is not None


# For other adapters


def pool_launcher(hooks: Hooks, call: str, *, hangs: bool = False, reported: bool = False) -> Launcher:
    """Give the launcher for the worker function of a `Pool` or an executor, whose first four arguments are alike."""

    def launch(tasks: object, results: object, initializer: object, initargs: object, *_: object) -> Launch:
        objects = {} if initializer is None else {"initializer": initializer, "initargs": initargs}
        return Launch(call, objects, tasks, hangs, first=tasks not in hooks.started_pools, reported=reported)

    return launch


def route_of_start(call: str, process_class: type, method: StartMethod, pool: object | None) -> Route:
    """Describe how a new process gets its objects: by fork, or in the pickle that it starts from."""
    pickler, trial = picklers.of_start(process_class)
    return Route(call, pickler, method, pool, starts_process=True, inherited=method == "fork", trial=trial)


def start_method_named(name: str) -> StartMethod:
    """loky's own methods start a new interpreter, as spawn does."""
    return "fork" if name == "fork" else "forkserver" if name == "forkserver" else "spawn"


def start_method_of(process: Any) -> StartMethod:
    name = getattr(process, "_start_method", None)
    if name is None:
        is_dills = any(base.__module__ == "multiprocess.process" for base in type(process).__mro__)
        package = "multiprocess" if is_dills else "multiprocessing"
        name = sys.modules[package].get_start_method()  # fixes the default, as starting is about to
    return start_method_named(name)


def runs_this_python(module: Any, method: StartMethod) -> bool:
    """False for another interpreter, chosen with `set_executable`, which may not have nbsafe."""
    spawn = sys.modules.get(f"{module.__package__}.spawn")
    return method == "fork" or spawn is None or os.fsdecode(spawn.get_executable()) == sys.executable
