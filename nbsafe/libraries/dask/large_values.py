"""Gives each large value to a Dask cluster once, so that tasks need only name it. This runs in the kernel.

It goes as a worker plugin with no behaviour: the scheduler keeps those, and hands them to every worker that joins or
restarts before that worker gets a task. `scatter` would lose it with its worker. The plugin is removed once the kernel
has dropped the value, and the scheduler has forgotten every task that might need it.

A notebook may have several clusters. A value then goes to them all, since a local scheduler pickles things again in the
kernel's own process, and does not say which cluster it serves.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries.hooks import unwatched
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes

_WORTH_SHARING = 256 * 1024
_PATIENCE = 10.0  # seconds; a worker that is busy in compiled code does not answer, and then the task takes the value


class _SharedValue:
    """Some bytes that clusters have been sent. Its name is never used again, so a late removal can do no harm."""

    def __init__(self) -> None:
        self.name = f"nbsafe-value-{os.urandom(16).hex()}"
        self.users: weakref.WeakSet[LargeBytes] = weakref.WeakSet()  # the kernel's pickles that have these bytes
        self.keys: set[object] = set()  # of the results that may need it
        self.deliveries: dict[str, concurrent.futures.Future[None]] = {}  # by the scheduler's id

    def has_reached(self, scheduler: str) -> bool:
        delivery = self.deliveries.get(scheduler)
        return delivery is not None and delivery.done() and not delivery.cancelled() and delivery.exception() is None


class _Sharing(ProcessState):
    def __init__(self) -> None:
        self.lock = threading.Lock()  # values are freed on a client's event loop
        self.values: dict[int, _SharedValue] = {}  # by a digest of the bytes
        self.schedulers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # their ids, by client
        self.unused: dict[str, dict[str, set[object]]] = {}  # by scheduler: the names and keys that it is yet to free

    def clients(self) -> dict[str, Any]:
        """Give one running client for each scheduler. A cell that connects to one may have been run several times."""
        return {scheduler: client for client, scheduler in list(self.schedulers.items()) if client.status == "running"}


def share(caller: Any, pickles: Iterable[LargeBytes]) -> None:
    """Send these to every cluster that lacks them, and wait a while. What all have is then pickled as a name."""
    sharing, started = _Sharing.here(), []
    if caller not in sharing.schedulers:
        sharing.schedulers[caller] = caller.scheduler_info().get("id") or caller.id
    clients = sharing.clients()
    with sharing.lock:
        for large in [each for each in pickles if len(each.content) >= _WORTH_SHARING]:
            value = next((each for each in sharing.values.values() if large in each.users), None)
            value = value or sharing.values.setdefault(xxhash.xxh3_128_intdigest(large.content), _SharedValue())
            value.users.add(large)
            for scheduler in clients.keys() - value.deliveries.keys():
                client, plugin = clients[scheduler], sys.modules["distributed"].WorkerPlugin()
                plugin.content = large.content
                value.deliveries[scheduler] = _in_background(client, client.register_plugin, plugin, name=value.name)
                if not (caller.asynchronous or client.asynchronous):  # else waiting would block the loop that sends it
                    started.append(value.deliveries[scheduler])
    concurrent.futures.wait(started, _PATIENCE)
    # A value that had a name loses it when a new cluster lacks it.
    for value in list(sharing.values.values()):
        for large in list(value.users):
            large.name = value.name if clients and all(map(value.has_reached, clients)) else ""


def keep_for(keys: Iterable[object], pickles: Iterable[LargeBytes]) -> None:
    """Keep these values while the scheduler knows any of the keys. Their tasks run again if a worker dies."""
    names = {large.name for large in pickles}
    for value in list(_Sharing.here().values.values()):
        if value.name in names:
            value.keys.update(keys)


def free_unused() -> None:
    """Tell the schedulers of the values that the kernel no longer has. One with no client is told by its next."""
    sharing = _Sharing.here()
    spool.sweep()  # it holds the snapshots of calls that may have ended
    with sharing.lock:
        for digest, value in list(sharing.values.items()):
            if not value.users and all(delivery.done() for delivery in value.deliveries.values()):
                del sharing.values[digest]
                for scheduler in value.deliveries:
                    sharing.unused.setdefault(scheduler, {})[value.name] = value.keys
        for scheduler, client in sharing.clients().items():
            for name, keys in sharing.unused.pop(scheduler, {}).items():
                _in_background(client, client.run_on_scheduler, _remove_after, keys, name, wait=False)


def _in_background(client: Any, method: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Call a client's method on its event loop, past nbsafe's hooks. Give a future for the outcome."""

    async def call() -> None:
        with unwatched():
            await method(*args, **named)

    return asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop)


async def _remove_after(keys: set[object], name: str, dask_scheduler: Any) -> None:
    """On the scheduler: remove a value's plugin, if it has that, once it has forgotten the tasks with these keys."""
    while any(key in dask_scheduler.tasks for key in keys):
        await asyncio.sleep(1)
    if name in dask_scheduler.worker_plugins:
        await dask_scheduler.unregister_worker_plugin(None, name)
