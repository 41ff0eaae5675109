"""The adapter for PyTorch's `DataLoader`. `torch.multiprocessing.spawn` needs none.

A loader starts plain processes, and the adapter for `Process.start` sends those what they need. In the kernel, this one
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
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.in_workers import QueueStandIn
from nbsafe.libraries.multiprocessing.processes import Launch, start_method_of
from nbsafe.snapshot.call import globals_read_by
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.search import search

NAME = "DataLoader"
_SENDING_BACK = "while a DataLoader worker sent a batch back"  # torch writes this into the error's message

# While a loader's `__iter__` runs: the user's objects in that loader, and a count of the workers that it starts.
_starting: ContextVar[tuple[Objects, Iterator[int]]] = ContextVar("nbsafe_starting_epoch")


def hook_loader(hooks: Hooks, module: Any) -> None:
    # By the loader's iterator, which owns the workers: the version of each value that they were started with.
    started_with: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    def launch(*args: Any, **kwargs: Any) -> Launch:
        """Take the user's objects from the loader, since the parameters of `_worker_loop` differ between releases."""
        # There is no loader if a subclass has started the workers itself.
        objects, numbers = _starting.get(({"args": args, "kwargs": kwargs}, itertools.count()))
        return Launch(NAME, objects, hangs=True, is_new=next(numbers) == 0, equip=_wrap_queues, is_sent_code=False)

    hooks.launchers[module._utils.worker._worker_loop] = launch

    @hooks.around(module.DataLoader, "__iter__")
    def start_epoch(proceed: Proceed, loader: Any) -> Any:
        """Note the loader's objects, and replace persistent workers after a change: they get values only as they start.

        loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
        list(loader)
        SCALE = 2       # the dataset reads this, and the next epoch must see it
        """
        objects = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
        is_persistent = loader.persistent_workers and loader.num_workers
        running = loader._iterator if is_persistent else None
        if running is not None and running in started_with:
            if started_with[running] != _versions_read_by(objects):
                running._shutdown_workers()
                loader._iterator = None
            elif start_method_of(running._workers[0]) == "fork":  # unmarked code may have changed since the fork
                hooks.departing(Route(NAME, "pickle", "fork", running, inherited=True), objects)

        with setting(_starting, (objects, itertools.count())):
            iterator = proceed(loader)

        if is_persistent and iterator is not running:
            # Not before they have started: sending a tensor moves it to shared memory, which is a change.
            started_with[iterator] = _versions_read_by(objects)
            hooks.workers_started(iterator, start_method_of(iterator._workers[0]))
        return iterator

    @hooks.around(module.ExceptionWrapper, "reraise")
    def reraise(proceed: Proceed, wrapper: Any) -> Any:
        """Explain the error that a `BatchQueue` sent, just before the loader raises it."""
        if wrapper.where == _SENDING_BACK:
            hooks.cannot_return(Route(NAME), Exception(wrapper.exc_msg), "result")
        return proceed(wrapper)


def _versions_read_by(objects: Objects) -> dict[str, str]:
    """Give the present version of every definition and global that these objects reach."""
    if not registry.any_portable():
        return {}
    found, versions = search(objects.values()), {}
    read = [key for function in found.functions for key in globals_read_by(function)]
    for origin in kernels():
        definitions = [each for each in found.definitions if each.owner is origin]
        versions.update(snapshots.versions_of(origin, [*definitions, *read]))
    # What `worker_init_fn` binds is the worker's own. Running it again would start a generator's numbers over.
    start = objects["worker_init_fn"]
    own = global_use(start.__code__).assigned_first if type(start) is FunctionType else ()
    return {key: version for key, version in versions.items() if key.removeprefix(GLOBAL) not in own}


def _wrap_queues(worker: Any) -> None:
    """Give a worker its `BatchQueue`. The queue of indices is wrapped too, but a worker puts nothing on that."""
    queue_class = multiprocessing.queues.Queue
    worker._args = tuple(BatchQueue(each) if isinstance(each, queue_class) else each for each in worker._args)


class BatchQueue(QueueStandIn):
    """Stands in, in a worker, for the queue that carries batches back to the loader.

    A queue pickles on a thread of its own, and drops what it cannot pickle. So without this, a `collate_fn` that
    returns a generator makes the loader wait for ever.
    """

    def put(self, message: Any) -> None:
        self._queue._on_queue_feeder_error = self._send_error_instead  # read when the first `put` starts the thread
        self._queue.put(message)

    def _send_error_instead(self, error: Exception, message: Any) -> None:
        """A batch goes as its number and its data. The only other messages are torch's own, which always pickle."""
        self._queue.put((message[0], sys.modules["torch._utils"].ExceptionWrapper(where=_SENDING_BACK)))
