"""The adapter for PyTorch's `DataLoader`. `torch.multiprocessing.spawn` needs none.

A loader starts plain processes, and the adapter for `Process.start` sends those what they need. In the kernel, this one
says which objects are the user's, and sends persistent workers the values that have changed. `LoaderQueue` runs in a
loader's workers, where it receives those, and turns a batch that cannot be pickled into an error.
"""

from __future__ import annotations

import itertools
import multiprocessing.queues
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from nbsafe.definitions import registry
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.in_workers import QueueStandIn
from nbsafe.libraries.multiprocessing.processes import Launch, start_method_of
from nbsafe.snapshot.call import Call, globals_read_by
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import residents, snapshots
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.task import Task

NAME = "DataLoader"
_SENDING_BACK = "while a DataLoader worker sent a batch back"  # torch writes this into the error's message

# While a loader's `__iter__` runs: the user's objects in it, a count of the workers it starts, and whether they stay.
_starting: ContextVar[tuple[Objects, Iterator[int], bool]] = ContextVar("nbsafe_starting_epoch")


def hook_loader(hooks: Hooks, module: Any) -> None:
    # By the loader's iterator, which owns the workers: the version of each value that they have.
    versions: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    def launch(*args: Any, **kwargs: Any) -> Launch:
        """Take the user's objects from the loader, since the parameters of `_worker_loop` differ between releases."""
        # There is no loader if a subclass has started the workers itself.
        objects, numbers, is_persistent = _starting.get(({"args": args, "kwargs": kwargs}, itertools.count(), False))
        is_new = next(numbers) == 0
        return Launch(NAME, objects, hangs=True, is_new=is_new, equip=_wrap_queues, is_sent_code=is_persistent)

    hooks.launchers[module._utils.worker._worker_loop] = launch

    @hooks.around(module.DataLoader, "__iter__")
    def start_epoch(proceed: Proceed, loader: Any) -> Any:
        """Note the loader's objects, and bring persistent workers up to date.

            loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
            list(loader)
            SCALE = 2       # the dataset reads this, and the next epoch must see it

        New workers would not do: they would be seeded again, and repeat the first epoch's random numbers.
        """
        objects = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
        is_persistent = bool(loader.persistent_workers and loader.num_workers)
        running = loader._iterator if is_persistent else None
        if running is not None and running in versions:
            route = Route(NAME, "pickle", start_method_of(running._workers[0]), running)
            if route.start_method == "fork":  # unmarked code may have changed since the fork
                hooks.departing(route._replace(inherited=True), objects)
            code = _code_in(objects)
            if versions[running] != (present := _versions_read_by(code)):
                task = Call(route).task((len, (code,), {}), len, code)  # its files last until the workers have resumed
                for queue in running._index_queues if task else ():
                    queue.put(task)
                versions[running] = present

        with setting(_starting, (objects, itertools.count(), is_persistent)):
            iterator = proceed(loader)

        if is_persistent and iterator is not running:
            # Not before they have started: sending a tensor moves it to shared memory, which is a change.
            versions[iterator] = _versions_read_by(_code_in(objects))
            hooks.workers_started(iterator, start_method_of(iterator._workers[0]))
        return iterator

    @hooks.around(module.ExceptionWrapper, "reraise")
    def reraise(proceed: Proceed, wrapper: Any) -> Any:
        """Explain the error that a `LoaderQueue` sent, just before the loader raises it."""
        if wrapper.where == _SENDING_BACK:
            hooks.cannot_return(Route(NAME), Exception(wrapper.exc_msg), "result")
        return proceed(wrapper)


def _code_in(objects: Objects) -> tuple[object, ...]:
    return residents.code_in(search(objects.values())) if registry.any_portable() else ()


def _versions_read_by(code: tuple[object, ...]) -> dict[str, str]:
    """Give the present version of every definition and global that this portable code reaches."""
    found, versions = search(code), {}
    read = [key for function in found.functions for key in globals_read_by(function)]
    for origin in kernels() if code else ():
        definitions = [each for each in found.definitions if each.owner is origin]
        versions.update(snapshots.versions_of(origin, [*definitions, *read]))
    return versions


def _wrap_queues(worker: Any) -> None:
    """Give a worker a `LoaderQueue` for its indices, and one for its batches."""
    queue_class = multiprocessing.queues.Queue
    worker._args = tuple(LoaderQueue(each) if isinstance(each, queue_class) else each for each in worker._args)


class LoaderQueue(QueueStandIn):
    """Stands in, in a worker, for either of a loader's queues."""

    def get(self, *args: Any, **named: Any) -> Any:
        """Give the next message of torch's own. A `Task` has done its work by being loaded, which brings its values."""
        while type(message := self._queue.get(*args, **named)) is Task:
            pass
        return message

    def put(self, message: Any) -> None:
        """Send a batch back.

        A queue pickles on a thread of its own, and drops what it cannot pickle. So without this, a `collate_fn` that
        returns a generator makes the loader wait for ever.
        """
        self._queue._on_queue_feeder_error = self._send_error_instead  # read when the first `put` starts the thread
        self._queue.put(message)

    def _send_error_instead(self, error: Exception, message: Any) -> None:
        """A batch goes as its number and its data. The only other messages are torch's own, which always pickle."""
        self._queue.put((message[0], sys.modules["torch._utils"].ExceptionWrapper(where=_SENDING_BACK)))
