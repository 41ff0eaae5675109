"""What adapters report to the guard: these objects are about to go by this route, or have failed to.

The guard is a layer above the adapters, so they know it only by this interface.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.snapshot.task import Surrounding

# The user's objects in a call, by the first step of their path: "task", "args", "kwargs", "initializer", "dataset".
Objects = dict[str, object]
Returned = Literal["result", "exception"]
# Is called with the function and arguments of each task or chunk as it goes, and gives what is to surround that task.
TaskWatcher = Callable[[object, Sequence[object]], list[Surrounding]]


class GuardInterface(Protocol):
    """Each method gives its verdict as a result. An exception from one is a fault of nbsafe's."""

    def departing(self, route: Route, objects: Objects) -> BaseException | TaskWatcher | None:
        """Called before the first task of a call goes. An exception that it returns stops the call."""

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        """Called, on any thread, when the library could not pickle a task. It comes ahead of the library's error."""

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> BaseException | None:
        """Called, on any thread, when a worker could not load a task. `raised` is the name of the exception's class.

        If the library would hang, the task fails with the exception that this returns, or else with the worker's.
        """

    def sending_names(self, route: Route, named: Objects) -> BaseException | None:
        """Called when the library's own pickle refers to these objects as names in `__main__`. It may stop the call."""

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None
    ) -> BaseException | None:
        """Called, on any thread, when a worker could not pickle what a task gave or the kernel could not load it.

        If the library would hang, the task fails with the exception that this returns, or else with `error`.
        """

    def workers_started(self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None) -> None:
        """Called when `pool` starts a worker, which holds modules (and, if forked, the notebook) as they are now."""

    def retires_workers(self, pool: object) -> bool:
        """Asked by an adapter that can replace `pool`'s workers, and does so if a module of theirs has been edited."""
