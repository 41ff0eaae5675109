"""Ends a wait for a `Process` that could not load its target. This runs in the kernel.

    Process(target=unmarked, args=(queue,)).start()     # under spawn, it dies at once
    queue.get()                                         # and without nbsafe, this waits for ever

`start` returns before the target is loaded. So the process's pickle begins with one end of a pipe (see in_workers.py),
and a `LoadWatch` waits at the other.

A channel is a queue, a pipe or an event, and its holders are the processes that were given it. A wait with no time
limit raises an error once a holder has failed to load, there is nothing to receive, and no other holder is running.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import Hooks, Proceed, Stop
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.in_workers import Loading
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.route import Route

# Set by the adapter of a library that would wait for ever for the process that it is starting.
when_unloadable: ContextVar[Callable[[BaseException], None] | None] = ContextVar("nbsafe_unloadable", default=None)


class LoadWatch:
    """Waits, on a thread, to hear whether one process could load its target. Use it in a `with` around `start`."""

    def __init__(self, hooks: Hooks, route: Route, objects: Objects) -> None:
        self._hooks, self._route, self._objects = hooks, route, objects
        self._fail = when_unloadable.get()
        self._started = threading.Event()
        self._theirs: Any = None
        self.is_loading = False
        self.refusal: BaseException | None = None  # for whoever waits for the process, if it could not load

    def wrap(self, process: object, package: str) -> object:
        """Give what to pickle in place of the process. Arguments are loaded in order, so `Loading` is there first."""
        ours, self._theirs = importlib.import_module(f"{package}.connection").Pipe()
        threading.Thread(target=self._listen, args=(ours,), name="nbsafe-process-start", daemon=True).start()
        self.is_loading = True
        return OnLoad(Loading.finish, OnLoad(Loading, self._theirs), process)

    def _listen(self, ours: Any) -> None:
        with ours:
            raised = None
            with contextlib.suppress(EOFError, OSError):  # it never started, or was ended
                raised = ours.recv()
            if raised is not None:
                self._explain(raised)
            self._objects, self._fail = {}, None
            self._started.wait()
            self.is_loading = False

    def _explain(self, raised: str) -> None:
        """`raised` is the name of the exception's class."""
        route = self._route._replace(hangs=self._route.hangs or self._fail is not None)
        self.refusal = self._hooks.cannot_load(route, self._objects, raised) or RuntimeError(
            f"a new process could not load its task: that raised {raised}"
        )
        if self._fail is not None:
            self._hooks.attempt(self._fail, self.refusal)

    def __enter__(self) -> LoadWatch:
        return self

    def __exit__(self, *error: object) -> None:
        if self._theirs is None:
            self._objects = {}
        else:
            self._theirs.close()
        self._started.set()


# Channels


_SIGNALS = ("Event", "Barrier", "AutoProxy[Queue]")
_PAUSE = 0.002  # seconds


class _Holder(NamedTuple):
    is_running: Callable[[], bool]
    watch: LoadWatch | None  # None if it was forked


class _Channels(ProcessState):
    def __init__(self) -> None:
        self.holders: weakref.WeakKeyDictionary[Any, list[_Holder]] = weakref.WeakKeyDictionary()
        self.other_ends: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self.in_doubt: dict[int, weakref.ref[Any]] = {}  # by id: a holder is loading, or has failed to


def is_channel(argument: object) -> bool:
    package, _, module = str(type(argument).__module__).partition(".")
    is_waited_on = module in ("queues", "connection") or type(argument).__name__ in _SIGNALS
    return package in ("multiprocessing", "multiprocess") and is_waited_on


def note_holder(process: Any, channels: Iterable[object], watch: LoadWatch | None) -> None:
    """Note that a process has just been started with these channels. The notebook waits on a pipe's other end."""
    state = _Channels.here()
    for given in channels:
        holder = _Holder(functools.partial(_is_running, weakref.ref(process._popen)), watch)
        channel = state.other_ends[given]() if given in state.other_ends else given
        if channel is None:
            continue
        earlier = [each for each in state.holders.get(channel, ()) if _has_failed(each) or each.is_running()]
        state.holders[channel] = [*earlier, holder]
        if watch is not None:
            state.in_doubt[id(channel)] = weakref.ref(channel, functools.partial(state.in_doubt.pop, id(channel)))


def _is_running(popen: Callable[[], Any]) -> bool:
    """Whether the process behind a weak reference to its `Popen` is still running.

    Not by `is_alive`: that reaps the child, and would race with a `join` on another thread.
    """
    from multiprocessing.connection import wait

    try:
        return getattr(found := popen(), "returncode", 0) is None and not wait([found.sentinel], 0)
    except (OSError, ValueError):  # it has been joined and closed meanwhile
        return False


def _has_failed(holder: _Holder) -> bool:
    return holder.watch is not None and holder.watch.refusal is not None


def _wait_while_in_doubt(channel: object, is_ready: Callable[[Any], bool]) -> None:
    """Return once the real wait cannot hang on a failed holder. Raise that holder's error if it would."""
    state = _Channels.here()
    while True:
        holders = state.holders.get(channel, [])
        running = [each for each in holders if each.is_running()]
        is_loading = any(each.watch and each.watch.is_loading for each in running)
        refusal = next((each.watch.refusal for each in holders if each.watch and _has_failed(each)), None)
        if refusal is None and not is_loading:
            state.in_doubt.pop(id(channel), None)
            return
        if is_ready(channel):  # asked last, since a process may answer just before it ends
            return
        if refusal is not None and not running:
            state.holders[channel] = []
            raise Stop(refusal)
        time.sleep(_PAUSE)


def hook_channels(hooks: Hooks, package: str) -> None:
    """Hook each wait on a queue, an event or a pipe. A wait is held up only while its channel is in doubt."""

    def hook_wait(cls: type, name: str, is_ready: Callable[[Any], bool], has_limit: Callable[..., bool] = bool) -> None:
        @hooks.around(cls, name)
        def wait(proceed: Proceed, channel: Any, /, *args: Any, **named: Any) -> Any:
            if id(channel) in _Channels.here().in_doubt and not has_limit(*args, **named):
                _wait_while_in_doubt(channel, is_ready)
            return proceed(channel, *args, **named)

    def hook_queues(hooks: Hooks, module: Any) -> None:
        def has_limit(block: bool = True, timeout: float | None = None) -> bool:
            return not block or timeout is not None

        hook_wait(module.Queue, "get", lambda queue: _can_read(queue._reader), has_limit)
        hook_wait(module.SimpleQueue, "get", lambda queue: _can_read(queue._reader))
        hook_wait(module.JoinableQueue, "join", lambda queue: queue._unfinished_tasks._semlock._is_zero())

    def hook_events(hooks: Hooks, module: Any) -> None:
        hook_wait(module.Event, "wait", module.Event.is_set, lambda timeout=None: timeout is not None)

    def hook_pipes(hooks: Hooks, module: Any) -> None:
        hook_wait(module._ConnectionBase, "recv", _can_read)

        @hooks.around(module, "Pipe")
        def pipe(proceed: Proceed, *args: Any, **named: Any) -> Any:
            first, second = ends = proceed(*args, **named)
            _Channels.here().other_ends.update({first: weakref.ref(second), second: weakref.ref(first)})
            return ends

    for name, hook in {"queues": hook_queues, "synchronize": hook_events, "connection": hook_pipes}.items():
        hooks.when_imported(f"{package}.{name}", hook)


def _can_read(connection: Any) -> bool:
    try:
        return bool(connection.poll())
    except OSError:  # it is closed, as reading it will say
        return True
