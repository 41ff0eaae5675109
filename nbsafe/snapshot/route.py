"""How a call travels. An adapter describes its library in a `Route`, and the guard and the `Call` act on that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

# "pickle" is multiprocessing's ForkingPickler. "dask" tries pickle, then cloudpickle if that fails or names `__main__`.
Pickler = Literal["pickle", "cloudpickle", "dill", "dask"]
# "spawn" is any new process on this machine. "cluster" means that workers may be on other machines.
StartMethod = Literal["spawn", "forkserver", "fork", "cluster"]
# Pickles with the library's own pickler, and has no other effect. The guard confirms its findings with it.
Trial = Callable[[object], bytes]


class Route(NamedTuple):
    """The defaults describe spawned workers and plain pickle. Without a `trial`, the guard cannot confirm a failure."""

    call: str  # as users know it: "joblib.Parallel", "Pool.map", "DataLoader"
    pickler: Pickler = "pickle"
    start_method: StartMethod = "spawn"
    pool: object | None = None  # lives as long as the workers do, and must serve as a weak key. None for one process
    starts_process: bool = False  # the objects go while a process starts, so locks, queues and pipes may travel
    hangs: bool = False  # the library waits for ever if a worker cannot load the objects; the guard then stops it
    inherited: bool = False  # by a forked process; `pickler` is then the one that Windows and macOS would use
    reports: bool = False  # the adapter tells the guard when a worker cannot load the objects
    trial: Trial | None = None  # None if there is none, or the user has replaced the pickler
    surrounds_tasks: bool = False  # a portable task gets the surroundings in nbsafe/tasks. This needs a `pool`
    by_name: bool = False  # the objects themselves are known to go as names in `__main__`
    workers: int | None = None  # the most that the pool may have at once, where its adapter knows
    is_on_network: bool = False  # the workers are a pool's, but may not be able to open the kernel's files
    maps_arrays_over: int | None = None  # the size in bytes above which joblib maps an argument into memory

    @property
    def copies_globals(self) -> bool:
        """Whether, without nbsafe, each task would get its own copy of the globals that it reads."""
        return self.pickler in ("cloudpickle", "dask")

    @property
    def is_local(self) -> bool:
        """Whether the workers are on this machine, and so can open temporary files."""
        return self.start_method != "cluster"
