"""The adapter for PyTorch's `DataLoader` and `torch.multiprocessing.spawn`.

Both start plain processes, and the adapter for `Process.start` sends those what they need. In the kernel, this one
says which objects are the user's, and replaces persistent workers whose values are out of date. `BatchQueue` runs in a
loader's workers, and turns a batch that cannot be pickled into an error.
"""

from __future__ import annotations

import itertools
import multiprocessing.queues
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed, setting
from nbsafe.libraries.launch import Launch
from nbsafe.libraries.multiprocessing.processes import start_method_of
from nbsafe.snapshot.call import globals_read_by
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import search

NAME = "DataLoader"
_SENDING_BACK = "while a DataLoader worker sent a batch back"  # torch writes this into the error's message


class _Epoch(NamedTuple):
    """A loader whose `__iter__` is running, and may start workers."""

    objects: dict[str, object]  # the user's, by the name of the loader's attribute
    worker_numbers: Iterator[int]


_starting: ContextVar[_Epoch | None] = ContextVar("nbsafe_starting_epoch", default=None)


def hook_loader_workers(hooks: Hooks, module: Any) -> None:
    """Tell the adapter for `Process.start` which objects a loader's worker is given, and give it a `BatchQueue`."""

    def launch(*args: Any, **kwargs: Any) -> Launch:
        """Takes the user's objects from the loader, since the parameters of `_worker_loop` differ between releases."""
        # There is no epoch if a subclass has started the workers itself.
        epoch = _starting.get() or _Epoch({"args": args, "kwargs": kwargs}, itertools.count())
        is_first = next(epoch.worker_numbers) == 0
        return Launch(NAME, epoch.objects, hangs=True, first=is_first, equip=_wrap_queues, is_sent_code=False)

    hooks.launchers[module._worker_loop] = launch


def hook_persistent_workers(hooks: Hooks, module: Any) -> None:
    """Note each loader's objects as an epoch starts, and replace persistent workers whose values are out of date.

    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    list(loader)
    SCALE = 2       # the dataset reads this, and the next epoch must see it
    """
    # By the loader's iterator, which owns the workers: the version of each value that they were started with.
    started_with: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    @hooks.around(module.DataLoader, "__iter__", risk=STALE_VALUES)
    def start_epoch(proceed: Proceed, loader: Any) -> Any:
        objects = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
        is_persistent = loader.persistent_workers and loader.num_workers
        running = loader._iterator if is_persistent else None
        if running is not None and running in started_with:
            # Persistent workers get code and values only as they start, so after a change they must be replaced.
            if started_with[running] != _versions_read_by(objects):
                running._shutdown_workers()
                loader._iterator = None
            elif start_method_of(running._workers[0]) == "fork":  # unmarked code may have changed since the fork
                hooks.departing(Route(NAME, "pickle", "fork", running, inherited=True), objects)

        with setting(_starting, _Epoch(objects, itertools.count())):
            iterator = proceed(loader)

        if is_persistent and iterator is not running:
            # Not before they have started: sending a tensor moves it to shared memory, which is a change.
            started_with[iterator] = _versions_read_by(objects)
            hooks.workers_started(iterator, start_method_of(iterator._workers[0]))
        return iterator


def _versions_read_by(objects: dict[str, object]) -> dict[str, str]:
    """The present version of every definition and global that these objects reach."""
    if not registry.any_portable():
        return {}
    found = search(objects.values())
    versions = {}
    for origin in kernels():
        roots: list[Root] = [definition for definition in found.definitions if definition.owner is origin]
        roots += [key for function in found.functions for key in globals_read_by(function)]
        versions.update(snapshots.versions_of(origin, roots))
    return versions


def hook_worker_errors(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ExceptionWrapper, "reraise")
    def reraise(proceed: Proceed, wrapper: Any) -> Any:
        """Explains the error that a `BatchQueue` sent, just before the loader raises it."""
        if wrapper.where == _SENDING_BACK:
            hooks.cannot_return(Route(NAME), Exception(wrapper.exc_msg), "result")
        return proceed(wrapper)


def hook_spawn(hooks: Hooks, module: Any) -> None:
    def launch(function: object, rank: int, args: object, *_: object) -> Launch:
        return Launch("torch.multiprocessing.spawn", {"task": function, "args": args}, first=rank == 0)

    hooks.launchers[module._wrap] = launch


def _wrap_queues(worker: Any) -> None:
    """The queue of indices is wrapped too, to no effect: a worker puts nothing on it."""
    worker._args = tuple(
        BatchQueue(each) if isinstance(each, multiprocessing.queues.Queue) else each for each in worker._args
    )


class BatchQueue:
    """Stands in, in a worker, for the queue that carries batches back to the loader.

    A queue pickles on a thread of its own, and drops what it cannot pickle. So without this, a `collate_fn` that
    returns a generator makes the loader wait for ever.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchQueue, (self._queue,)

    def put(self, message: Any) -> None:
        self._queue._on_queue_feeder_error = self._send_error_instead  # read when the first `put` starts the thread
        self._queue.put(message)

    def _send_error_instead(self, error: Exception, message: Any) -> None:
        if type(message) is tuple:
            batch_number, *_ = message
            self._queue.put((batch_number, sys.modules["torch._utils"].ExceptionWrapper(where=_SENDING_BACK)))
        else:
            type(self._queue)._on_queue_feeder_error(error, message)
