"""Ends a wait for a `Process` that could not load its target. This runs in the kernel.

    Process(target=unmarked, args=(queue,)).start()     # under spawn, it dies at once
    queue.get()                                         # and without nbsafe, this waits for ever

`start` returns before the target is loaded. So the process is given one end of a pipe on which to say how that went
(see `load_process` in in_workers.py), and a `LoadWatch` waits at the other.

A channel is a queue, a pipe or an event, and its holders are the processes that were given it. A wait with no time
limit raises an error once a holder has failed to load, there is nothing to receive, and no other holder is running.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import Hooks, Proceed, Stop
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route

_SIGNALS = ("Event", "Barrier", "AutoProxy[Queue]")  # the channels that are neither queues nor connections
_PAUSE = 0.002  # seconds

# Set by the adapter of a library that would wait for ever for the process that it is starting. It is given the error.
when_unloadable: ContextVar[Callable[[BaseException], None] | None] = ContextVar("nbsafe_unloadable", default=None)


class LoadWatch(threading.Thread):
    """Waits to hear whether one process could load its objects, and has the guard explain if it could not.

    Start it once the process has started. It is alive for as long as that is loading.
    """

    def __init__(self, hooks: Hooks, route: Route, objects: Objects, package: str) -> None:
        ours, self.childs_end = importlib.import_module(f"{package}.connection").Pipe()
        self.error: BaseException | None = None  # for whoever waits for the process
        arguments = hooks, route, objects, ours, when_unloadable.get()  # a thread drops these as it ends
        super().__init__(target=self._listen, args=arguments, name="nbsafe-process-start", daemon=True)

    def _listen(self, hooks: Hooks, route: Route, objects: Objects, ours: Any, fail: Any) -> None:
        with ours, contextlib.suppress(EOFError, OSError):  # the process was ended first
            if raised := ours.recv():
                explained = hooks.cannot_load(route._replace(hangs=route.hangs or bool(fail)), objects, raised)
                self.error = explained or RuntimeError(f"a new process could not load its task: that raised {raised}")
                if fail:
                    hooks.attempt(fail, self.error)


class _Channels(ProcessState):
    def __init__(self) -> None:
        # By what the notebook waits on. For each holder: whether it has ended, and its watch unless it was forked.
        self.holders: weakref.WeakKeyDictionary[Any, list[tuple[Callable[[], bool], LoadWatch | None]]]
        self.holders = weakref.WeakKeyDictionary()
        self.other_ends: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def has_ended(process: Any) -> Callable[[], bool]:
    """Give a function that says whether the process has ended, and that does not keep it or its descriptors.

    Not by `exitcode` or `is_alive`: those reap the child, and would race with a `join` on another thread.
    """
    from multiprocessing.connection import wait

    reference = weakref.ref(process._popen)

    def check() -> bool:
        with contextlib.suppress(OSError, ValueError):  # it has been joined and closed meanwhile
            return (popen := reference()) is None or popen.returncode is not None or bool(wait([popen.sentinel], 0))
        return True

    return check


def channels_in(objects: Any) -> list[Any]:
    """Give the queues, pipes and events among a process's arguments and attributes."""
    channels = []
    for each in (*objects.get("args", ()), *objects.get("kwargs", {}).values(), *objects.values()):
        package, _, module = str(type(each).__module__).partition(".")
        is_waited_on = module in ("queues", "connection") or type(each).__name__ in _SIGNALS
        if is_waited_on and package in ("multiprocessing", "multiprocess"):
            channels.append(each)
    return channels


def hook_pipe(hooks: Hooks, module: Any) -> None:
    """Link a pipe's two ends. A process is given one, and the notebook waits on the other."""

    @hooks.around(module, "Pipe")
    def pipe(proceed: Proceed, *args: Any, **named: Any) -> Any:
        first, second = ends = proceed(*args, **named)
        _Channels.here().other_ends.update({first: weakref.ref(second), second: weakref.ref(first)})
        return ends


def note_holder(hooks: Hooks, process: Any, objects: Objects, watch: LoadWatch | None) -> None:
    """Note that a process has just been started with these objects, and hook the waits on the channels among them.

    Every `get` and `recv` with no time limit comes down to a connection's `_recv_bytes`.
    """
    holders, other_ends = _Channels.here().holders, _Channels.here().other_ends

    def hold(waited_on: Any, method: str, is_ready: Callable[[Any], bool]) -> None:
        earlier = [(ended, each) for ended, each in holders.get(waited_on, ()) if (each and each.error) or not ended()]
        holders[waited_on] = [*earlier, (has_ended(process), watch)]
        if watch is not None:
            hooks.need(type(waited_on), method, partial(_wait, is_ready))

    for channel in channels_in(objects):
        reader = other_ends[channel]() if channel in other_ends else vars(channel).get("_reader")
        if reader is not None:
            hold(reader, "_recv_bytes", _can_read)
        if type(channel).__name__ == "JoinableQueue":
            hold(channel, "join", lambda queue: queue._unfinished_tasks._semlock._is_zero())
        elif type(channel).__name__ == "Event":
            hold(channel, "wait", type(channel).is_set)


def _wait(is_ready: Callable[[Any], bool], proceed: Proceed, waited_on: Any, /, *args: Any, **named: Any) -> Any:
    """Go on to the real wait once it cannot hang on a failed holder. Raise that holder's error if it would."""
    holders = _Channels.here().holders
    while watches := [watch for _, watch in holders.get(waited_on, ()) if watch and (watch.is_alive() or watch.error)]:
        is_hopeless = all(ended() for ended, _ in holders[waited_on]) and not any(each.is_alive() for each in watches)
        has_limit = any(each is not None for each in (*args, *named.values()))
        if has_limit or is_ready(waited_on):  # asked last, since a process may answer just before it ends
            break
        if is_hopeless and (error := watches[0].error):
            holders[waited_on] = []
            raise Stop(error)
        time.sleep(_PAUSE)
    return proceed(waited_on, *args, **named)


def _can_read(connection: Any) -> bool:
    with contextlib.suppress(OSError):  # it is closed, as reading it will say
        return bool(connection.poll())
    return True
