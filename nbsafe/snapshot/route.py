"""How something travels. An adapter makes a `Route` for each call, and passes it to the guard and to the snapshot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

# "pickle" is multiprocessing's ForkingPickler. "dask" tries pickle, then cloudpickle if that fails or names `__main__`.
Pickler = Literal["pickle", "cloudpickle", "dill", "dask"]
StartMethod = Literal["spawn", "forkserver", "fork", "cluster"]
# A task is run once by a worker of the call. A message goes down the user's own queue or pipe, to any relative.
Purpose = Literal["task", "message", "result", "file"]
# Pickles with the library's own pickler, and has no other effect.
Trial = Callable[[object], bytes]


class Route(NamedTuple):
    call: str  # as users know it: "joblib.Parallel", "Pool.map", "DataLoader"
    pickler: Pickler = "pickle"
    start_method: StartMethod = "spawn"
    pool: object | None = None  # whatever owns the workers and lives as long as they do; None for a single process
    starts_process: bool = False  # the objects go while a process starts, so locks, queues and pipes may travel
    hangs: bool = False  # the library waits for ever if a worker cannot load the objects
    inherited: bool = False  # by a forked process; `pickler` is then the one that Windows and macOS would use
    purpose: Purpose = "task"
    reports: bool = False  # the adapter hears of it when a worker cannot load the objects
    trial: Trial | None = None  # None if the user has replaced the pickler, which `pickler` then only resembles
    takes_settings: bool = False  # a portable task runs under the kernel's settings; see nbsafe/tasks
    by_name: bool = False  # the objects themselves are known to go as names in `__main__`
    workers: int | None = None  # the most that the pool may have at once, where its adapter knows
    maps_arrays_over: int | None = None  # the size in bytes above which joblib maps an argument into memory

    @property
    def copies_globals(self) -> bool:
        """Whether, without nbsafe, each task would get its own copy of the globals that it reads."""
        return self.pickler in ("cloudpickle", "dask")

    @property
    def is_local(self) -> bool:
        """Whether its readers are on this machine, and so can open temporary files."""
        return self.start_method != "cluster" and self.purpose != "file"
