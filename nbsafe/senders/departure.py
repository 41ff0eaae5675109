"""What every adapter reports: these objects are about to go, by this pickler, to these workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

# "pickle" is multiprocessing's ForkingPickler. "dask" tries pickle, then cloudpickle if that fails or names
# `__main__`. "none" is a forked process, which inherits its arguments.
Pickler = Literal["pickle", "cloudpickle", "dill", "dask", "none"]
StartMethod = Literal["spawn", "forkserver", "fork", "cluster"]
Returned = Literal["result", "exception"]


@dataclass(frozen=True)
class Departure:
    call: str  # as users know it: "joblib.Parallel", "Pool.map", "DataLoader"
    pickler: Pickler
    start_method: StartMethod
    objects: dict[str, object]  # by the first step of their path: "task", "args", "kwargs", "initializer", "dataset"
    pool: object | None = None  # whatever owns the workers and lives as long as they do; None for a single process
    starts_process: bool = False  # the objects go while a process starts, so locks, queues and pipes may travel
    hangs: bool = False  # the library waits for ever if a worker cannot load the objects
    pickler_if_spawned: Pickler = "pickle"  # where `pickler` is "none": the one that Windows and macOS would use


class Listener(Protocol):
    """The guard, as adapters see it."""

    def departing(self, departure: Departure) -> None:
        """Called before the first task of a call goes. May raise to stop the call."""

    def failed(self, departure: Departure, error: BaseException) -> BaseException | None:
        """Called, on any thread, for a later task that the library could not pickle or that names `__main__`.

        It comes ahead of the library's own traceback. An exception that it returns takes the place of sending the task.
        """

    def cannot_return(
        self, departure: Departure, error: BaseException, kind: Returned, culprit: type | None = None
    ) -> BaseException | None:
        """Called, on any thread, when a worker could not pickle what a task gave or the kernel could not load it.

        If the library would hang, the task fails with the exception that this returns, or else with `error`.
        """

    def workers_started(
        self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None = None
    ) -> None:
        """Called when `pool` starts a worker, which holds modules (and, if forked, the notebook) as they are now."""
