"""The adapter for `Process.start`, in multiprocessing and in its fork, multiprocess. It runs in the kernel.

Every pool starts its workers this way, and so do PyTorch's `DataLoader` and many others. So this is where nbsafe learns
what a new process is given, and what it inherits.

A library starts its workers with a function of its own, and the user's objects are somewhere among the arguments. Its
adapter says where, by putting in `hooks.launchers` a function that takes the same arguments and gives a `Launch`.

A forked process inherits its target. A spawned one loads it from a pickle, which `reduction.dump` writes inside
`start`.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions.registry import any_portable
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing import managers, picklers, unloadable
from nbsafe.libraries.multiprocessing.in_workers import load_process
from nbsafe.libraries.multiprocessing.unloadable import LoadWatch
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.sending import forks
from nbsafe.snapshot.sending.residents import keep_current
from nbsafe.snapshot.sending.search import search
from nbsafe.tasks import surroundings

# The attributes that every `Process` has. Any other is the user's.
_BOOKKEEPING = {"_identity", "_config", "_parent_pid", "_parent_name", "_popen", "_closed", "_name"}
_BOOKKEEPING |= {"_target", "_args", "_kwargs"}

# What `start` tells `dump`: the process, what to load ahead of it, and the pipe on which it reports how loading went.
_spawning: ContextVar[tuple[object, object, object]] = ContextVar("nbsafe_spawning", default=(None, None, None))


class Launch(NamedTuple):
    """What a process is started for, in terms of the user's own objects."""

    call: str
    objects: Objects
    pool: object | None = None
    hangs: bool = False  # the notebook would wait for ever if the process could not load them
    is_new: bool = True  # False if the guard has seen them already, with a sibling or as their pool was made
    replaces_workers: bool = False  # each worker retires after some tasks
    is_sent_code: bool = True  # False if it only ever runs what it was started with
    equip: Callable[[Any], object] | None = None  # is given the process before it starts


def hook_process(hooks: Hooks, context: Any) -> None:
    reduction = context.reduction
    by_value.extend(hooks.patches, reduction.ForkingPickler)

    @hooks.around(context.process.BaseProcess, "start")
    def start(proceed: Proceed, process: Any) -> None:
        """Check what the process is given, note what it inherits, start it, and note who may come to wait for it."""
        managers.update_servers()
        method, launch, watch = start_method_of(process), _launch_of(hooks, process), None
        route = route_of_start(launch.call, type(process), method, launch.pool)._replace(hangs=launch.hangs)
        if launch.is_new and launch.objects:
            hooks.departing(route, launch.objects)
        surroundings.note_start(process, route, has_initializer="initializer" in launch.objects)
        has_nbsafe = runs_this_python(context, method)
        if launch.equip is not None and has_nbsafe:
            launch.equip(process)
        if method == "fork":
            _fork(proceed, process, launch)
        elif launch.objects:
            watch = LoadWatch(hooks, route, launch.objects, context.__package__)
            _spawn(hooks, proceed, process, route, launch.objects, watch, has_nbsafe)
        else:
            proceed(process)
        if launch.pool is not None:
            hooks.workers_started(launch.pool, method, unloadable.has_ended(process))
        elif launch.call == "Process.start":  # libraries watch their own processes
            unloadable.note_holder(hooks, process, launch.objects, watch)

    @hooks.around(reduction, "dump")
    def dump(proceed: Proceed, /, obj: object, file: Any, *rest: Any, **named: Any) -> Any:
        """Put the process's pickle inside another, so that the child reads all of it before it loads any.

        `start` blocks for good if the child dies with part of a large pickle still in the pipe. And this way the child
        can catch the error, and report it.
        """
        process, set_up, report = _spawning.get()
        if process is not None and obj is process:
            proceed((set_up, process), inner := io.BytesIO(), *rest, **named)
            obj = OnLoad(load_process, report, reduction.pickle.loads, inner.getvalue())
        return proceed(obj, file, *rest, **named)


def _launch_of(hooks: Hooks, process: Any) -> Launch:
    """Say what a process is being started for: a library's workers, or else the user's own target."""
    for worker_function, launcher in hooks.launchers.items():
        if process._target is worker_function:
            launch: Launch = launcher(*process._args, **process._kwargs)
            return launch
    objects: Objects = {}
    if process._target is not None:
        objects.update(task=process._target, args=process._args, kwargs=process._kwargs)
    if not type(process).__module__.startswith(("multiprocessing.", "multiprocess.")):
        objects["process"] = type(process)
    objects.update({f"process.{name}": value for name, value in vars(process).items() if name not in _BOOKKEEPING})
    return Launch("Process.start", objects, hangs=bool(unloadable.channels_in(objects)))


def _fork(start: Proceed, process: Any, launch: Launch) -> None:
    """Start a forked process, and record what it inherits, so that later snapshots can leave that out."""
    if launch.pool is not None and any_portable():  # or each worker would take 30 ms to import this for its first task
        import nbsafe.snapshot.receiving.resolving  # noqa: F401
    objects = launch.objects.values() if launch.is_sent_code else ()
    with forks.forking(launch.pool, *objects, replaces_workers=launch.replaces_workers):
        start(process)


def _spawn(
    hooks: Hooks, start: Proceed, process: Any, route: Route, objects: Objects, watch: LoadWatch, has_nbsafe: bool
) -> None:
    """Start a process that loads the user's objects from a pickle, with their present values."""
    call, set_up = Call(route), None
    # A library may pickle a closure itself, with cloudpickle, as vector environments do. That meets no tag:
    #
    #     Process(target=CloudpickleWrapper(lambda: gym.make("Lane-v0")))     # registered in a portable cell
    #
    # So an empty function with the same globals goes ahead, to bring the set-up cells and registrations.
    if call.take_values(*objects.values()) and (closures := search(objects.values()).functions):
        set_up = by_value.within_closure(FunctionType((lambda: None).__code__, closures[0].__globals__))
    if route.call == "Process.start" and process._target is not None:
        # The target becomes a `Task` only if an argument is part of its globals too. `start` deletes all three.
        work = target, args, kwargs = process._target, process._args, process._kwargs
        task = call.task(work, target, [*args, *kwargs.values()])
        if task is not None and task.pickled_work is not work:
            process._target, process._args, process._kwargs = task, (), {}
    try:
        with call, watch.childs_end, setting(_spawning, (process if has_nbsafe else None, set_up, watch.childs_end)):
            start(process)
    except Exception as error:
        hooks.cannot_pickle(route, objects, error)
        raise
    watch.start()
    call.keep_files_until(unloadable.has_ended(process))


# For other adapters


def initializer_objects(initializer: object, initargs: object) -> Objects:
    """Give the user's objects that a pool's workers start with, as the guard names them."""
    return {} if initializer is None else {"initializer": initializer, "initargs": initargs}


def announce_pool(hooks: Hooks, route: Route, context: Any, initializer: object, initargs: object) -> None:
    """Show the guard a new pool's initializer, and have later tasks keep current what that leaves in the workers.

    Call this before the pool's first task is checked: the initializer may give workers what that task needs.
    """
    if initializer is not None:
        start = route_of_start(route.call.partition(".")[0], context.Process, route.start_method, route.pool)
        hooks.departing(start._replace(hangs=route.hangs), initializer_objects(initializer, initargs))
        if any_portable():
            keep_current(route.pool, initargs, initializer=initializer)


def route_of_start(call: str, process_class: type, method: StartMethod, pool: object | None) -> Route:
    """Describe how a new process gets its objects: by fork, or in the pickle that it starts from."""
    pickler, trial = picklers.of_start(process_class)
    return Route(call, pickler, method, pool, starts_process=True, inherited=method == "fork", trial=trial)


def start_method_named(name: str) -> StartMethod:
    """loky's own methods start a new interpreter, as spawn does."""
    return "fork" if name == "fork" else "forkserver" if name == "forkserver" else "spawn"


def start_method_of(process: Any) -> StartMethod:
    """Give a process's own start method, or else its package's default. Asking fixes that, as starting is about to."""
    name = getattr(process, "_start_method", None)
    return start_method_named(name or sys.modules[picklers.package_of(type(process))].get_start_method())


def runs_this_python(module: Any, method: StartMethod) -> bool:
    """False for another interpreter, chosen with `set_executable`, which may not have nbsafe."""
    spawn = sys.modules.get(f"{module.__package__}.spawn")
    return method == "fork" or spawn is None or os.fsdecode(spawn.get_executable()) == sys.executable
