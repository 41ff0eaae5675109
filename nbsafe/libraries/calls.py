"""What every adapter of a pool does with a call, in the kernel. For most libraries these two lines are the whole job:

    call = calls.begin(hooks, route, calls.objects_of(work))     # the guard looks, and the settings are read
    function, args, kwargs = calls.send(call, work)              # the values are taken, and the work becomes a Task

One call may go through several libraries: scikit-learn calls joblib, which hands batches to loky. The outer adapter
knows where the call begins and ends, and the inner one knows how it travels. They share the `Call` through
`outer_call`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from nbsafe.definitions.registry import any_portable, is_portable
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.hooks import STALE_VALUES, Hooks
from nbsafe.libraries.listener import Objects, TaskWatcher
from nbsafe.libraries.multiprocessing import managers
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.task import Surrounding, Task, Work
from nbsafe.tasks import surroundings
from nbsafe.tasks.chunks import chunk_in

outer_call: ContextVar[Call | None] = ContextVar("nbsafe_outer_call", default=None)


def objects_of(work: Work) -> Objects:
    """Give the user's objects in a task's first item, as the guard names them."""
    function, args, kwargs = chunk_in(work).item(0)
    return {"task": function, "args": args, "kwargs": kwargs}


def take_outer_call() -> Call | None:
    """Give the call that is being handed to a pool, and forget it: callbacks in the hand-over may make other calls."""
    call = outer_call.get()
    outer_call.set(None)
    return call


def begin(hooks: Hooks, route: Route, objects: Objects, call: Call | None = None) -> Call:
    """Do what comes before a call's first task, once: ask the guard, update managers' servers and read the settings.

    Give the `call` if one has been made already; it keeps its name. This raises `Stop` if the guard refuses the call.
    """
    call = call or Call(route)
    if not call.has_begun:
        call.has_begun = True
        call.route = route._replace(call=call.route.call, maps_arrays_over=call.route.maps_arrays_over)
        if (watch := hooks.departing(call.route, objects)) is not None:
            call.guard_surroundings = _with_messages(watch)
        managers.update_servers()
        if route.surrounds_tasks and route.is_local and any_portable():
            with surviving("reading the kernel's settings", surroundings.STALE_SETTINGS):
                surroundings.surround(call)
        later_work, call.later_work = call.later_work, None
        if later_work is not None:
            call.take_values(later_work)
    return call


def send(call: Call, work: Work) -> Work:
    """Give what to hand the pool in place of `work`. It never raises: on a pool's own thread, that would end it."""
    if any_portable() or call.guard_surroundings is not None:
        with surviving("taking a task's values", STALE_VALUES):
            chunk = chunk_in(work)
            if task := call.task(work, chunk.function, chunk.arguments(), len(chunk)):
                return task, (), {}
    return work


def answered(hooks: Hooks, function: object, succeeded: bool, outcome: object, size: int = 0) -> None:
    """Tell a `Task` that the pool has its result or exception. `size` is that of the answer's pickle."""
    if type(function) is Task:
        hooks.attempt(function.answered, succeeded, outcome, size)


def holds_portable_code(obj: object, width: int | None = None) -> bool:
    """Search an object for portable code. With `width`, look at only that many objects at each depth."""
    return any_portable() and (is_portable(type(obj)) or search([obj], width=width).is_portable)


def unwrap(work: Work) -> Work:
    """Give the work that `send` was given."""
    return work[0].work if type(work[0]) is Task else work


def _with_messages(watch: TaskWatcher) -> Callable[[Call, Work], list[Surrounding]]:
    """Ask the guard what it wants done around each task. To report back, an unmarked task needs `Messages` too."""
    cell = surroundings.calling_cell_now()

    def surroundings_for(call: Call, work: Work) -> list[Surrounding]:
        with surviving("checking a call's first tasks"):
            chunk = chunk_in(work)
            if look := watch(chunk.function, chunk.arguments()):
                return [*look] if call.is_portable else [surroundings.messages_for(cell), *look]
        return []

    return surroundings_for
