"""`Process.start`, in multiprocessing and in its fork, multiprocess. Every pool starts its workers through it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.senders.calls import Call, Route
from nbsafe.senders.departure import Pickler, StartMethod
from nbsafe.senders.hooks import Hooks, Proceed

try:
    from nbsafe.transport.submission import extend_pickler, prepare_fork
except ImportError:
    extend_pickler = prepare_fork = lambda *_: None


class Launch(NamedTuple):
    """What a process is started for."""

    call: str
    objects: dict[str, object]
    pool: object | None = None
    hangs: bool = False
    first: bool = True  # False when the guard has already seen these objects go to a sibling
    pickler: Pickler | None = None  # if not that of the process's own package


# By the function that a library's workers run: how to read the user's objects out of its arguments.
launchers: dict[object, Callable[..., Launch]] = {}

_started_pools: weakref.WeakSet[object] = weakref.WeakSet()


def pool_launcher(call: str, *, hangs: bool = False, pickler: Callable[[], Pickler] | None = None) -> Any:
    """For the worker functions of `Pool` and of the executors, whose first four arguments are alike."""

    def launch(tasks: object, results: object, initializer: object, initargs: object, *_: object) -> Launch:
        objects = {} if initializer is None else {"initializer": initializer, "initargs": initargs}
        first = tasks not in _started_pools
        return Launch(call, objects, tasks, hangs, first, pickler() if pickler else None)

    return launch


def start_method_named(name: str) -> StartMethod:
    """loky's own methods start a new interpreter, as spawn does."""
    return "fork" if name == "fork" else "forkserver" if name == "forkserver" else "spawn"


def pickler_of(module: Any) -> Pickler:
    return "dill" if module.__name__.startswith("multiprocess.") else "pickle"


def hook_reduction(hooks: Hooks, reduction: Any) -> None:
    extend_pickler(hooks.patches, reduction.ForkingPickler)


def hook_process(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.BaseProcess, "start")
    def start(proceed: Proceed, process: Any) -> Any:
        method = _start_method(module, process)
        launch = _launch_of(process)
        pickler = "none" if method == "fork" else launch.pickler or pickler_of(module)
        route = Route(pickler, method, launch.pool, starts_process=True, hangs=launch.hangs)
        call = Call(launch.call)
        if launch.first and launch.objects:
            call.announce(hooks, route, launch.objects)

        if method == "fork":
            if launch.pool is not None:
                prepare_fork(*launch.objects.values())
            proceed(process)
        else:
            call.submission.capture(*launch.objects.values())
            try:
                with call.submission:
                    proceed(process)
            except Exception as error:
                hooks.failed(route.departure(launch.call, launch.objects), error)
                raise
            call.submission.keep_until(_has_ended(process))

        if launch.pool is not None:
            _started_pools.add(launch.pool)
            hooks.workers_started(launch.pool, method)


def _start_method(module: Any, process: Any) -> StartMethod:
    name = getattr(process, "_start_method", None)
    if name is None:
        name = sys.modules[module.__package__].get_start_method()  # fixes the default, as starting is about to
    return start_method_named(name)


_BOOKKEEPING = frozenset(
    ["_identity", "_config", "_parent_pid", "_parent_name", "_popen", "_closed", "_target", "_args", "_kwargs", "_name", "env", "init_main_module"]
)


def _launch_of(process: Any) -> Launch:
    target = process._target
    for worker_function, launcher in launchers.items():
        if target is worker_function:
            return launcher(*process._args, **process._kwargs)
    objects: dict[str, object] = {}
    if target is not None:
        objects.update(task=target, args=process._args, kwargs=process._kwargs)
    if not type(process).__module__.startswith(("multiprocessing.", "multiprocess.")):
        objects["process"] = type(process)
    objects.update({f"process.{name}": value for name, value in vars(process).items() if name not in _BOOKKEEPING})
    return Launch("Process.start", objects)


def _has_ended(process: Any) -> Callable[[], bool]:
    popen = weakref.ref(process._popen)

    def has_ended() -> bool:
        # Not `exitcode`: that reaps the child, and would race with a `join` on another thread.
        return getattr(popen(), "returncode", 0) is not None

    return has_ended
