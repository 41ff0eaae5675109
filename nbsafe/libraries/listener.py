"""What every adapter reports: these objects are about to go by this route, or have failed to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, Protocol

from nbsafe.snapshot.route import Route, StartMethod
from nbsafe.tasks.watched import Order

# The user's objects in a call, by the first step of their path: "task", "args", "kwargs", "initializer", "dataset".
Objects = dict[str, object]
Returned = Literal["result", "exception"]


class Follower(Protocol):
    """Wants to see the first `size` tasks of a call, or chunks of them, as they go."""

    size: int
    order: Order | None  # for their workers to look at random generators

    def see(self, objects: list[object]) -> None:
        """The user's function and arguments."""


class Listener(Protocol):
    """The guard, as adapters see it. It gives its verdict as a result; an exception from it is a fault."""

    def departing(self, route: Route, objects: Objects) -> BaseException | Follower | None:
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
