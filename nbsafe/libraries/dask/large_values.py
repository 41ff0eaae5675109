"""Gives each large value to a Dask cluster once, so that tasks need only name it. This runs in the kernel.

It goes as a worker plugin with no behaviour: the scheduler keeps those, and hands them to every worker that joins or
restarts before that worker gets a task. `scatter` would lose it with its worker. The plugin is removed once the kernel
has dropped the value, and the scheduler has forgotten every task that might need it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import xxhash

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.hooks.weak import WeakKeys
from nbsafe.libraries.hooks import unwatched
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes

_WORTH_SHARING = 256 * 1024
_PATIENCE = 10.0  # seconds; a worker that is busy in compiled code does not answer, and then the task takes the value
_INTERVAL = 1.0  # seconds between looks for values to free


class _Cluster:
    """One scheduler. A cell that connects to it may be run again, so it can have several clients."""

    def __init__(self) -> None:
        self._clients: list[weakref.ref[Any]] = []
        self.deliveries: dict[str, concurrent.futures.Future[Any]] = {}
        self.users: dict[str, list[weakref.ref[LargeBytes]]] = {}  # in the kernel, by name
        self.keys: dict[str, set[object]] = {}  # by name: of the results that may need it
        self._freer: weakref.ref[Any] | None = None  # the client that looks for values to free
        self._lock = threading.Lock()  # freeing happens on that client's event loop

    def client(self) -> Any:
        """Give a client of this cluster that is running. None if all are closed."""
        return next(filter(_is_running, (each() for each in self._clients)), None)

    def add_client(self, client: Any) -> None:
        self._clients = [weakref.ref(client), *(each for each in self._clients if _is_running(each()))]

    def has(self, name: str) -> bool:
        """Whether the value of this name has arrived, and is not being removed."""
        delivery = self.deliveries.get(name)
        return delivery is not None and delivery.done() and not delivery.cancelled() and delivery.exception() is None

    def deliver(self, name: str, large: LargeBytes, caller: Any) -> None:
        """Send a value unless the cluster has it, and wait a while for it to arrive."""
        client = caller if any(each() is caller for each in self._clients) else self.client()
        with self._lock:
            users = self.users.setdefault(name, [])
            users += [] if any(user() is large for user in users) else [weakref.ref(large)]
            if name in self.deliveries:
                return
        sending = self._register(client, name, large.content)
        self.deliveries[name] = asyncio.run_coroutine_threadsafe(sending, client.loop.asyncio_loop)
        self.keep_freeing()
        if not (caller.asynchronous or client.asynchronous):  # else waiting would block the loop that sends it
            concurrent.futures.wait([self.deliveries[name]], _PATIENCE)

    async def _register(self, client: Any, name: str, content: Any) -> None:
        plugin = sys.modules["distributed"].WorkerPlugin()
        plugin.content = content
        with unwatched():
            await client.register_plugin(plugin, name=name)

    def keep_freeing(self) -> None:
        """See that some client looks for values to free. A new one takes over what a closed one has left."""
        with self._lock:
            if self.deliveries and not (self._freer and _is_running(self._freer())) and (client := self.client()):
                self._freer = weakref.ref(client)
                client.loop.add_callback(self._free_unused, self._freer)

    async def _free_unused(self, freer: weakref.ref[Any]) -> None:
        while _is_running(client := freer()):
            with self._lock:
                if not self.deliveries:
                    self._freer = None
                    return
            with surviving("freeing a value on a cluster"), unwatched(), contextlib.suppress(OSError, RuntimeError):
                await self._free(client)
            del client
            await asyncio.sleep(_INTERVAL)

    def _is_unused(self, name: str) -> bool:
        return self.deliveries[name].done() and not any(user() for user in self.users[name])

    async def _free(self, client: Any) -> None:
        """Remove the values that neither the kernel nor any task can need again."""
        spool.sweep()
        unused = list(filter(self._is_unused, list(self.deliveries)))
        asked = {name: list(self.keys.get(name, ())) for name in unused}
        for name, known in (await client.run_on_scheduler(_still_known, asked) if asked else {}).items():
            self.keys.get(name, set()).difference_update(set(asked[name]).difference(known))
        for name in unused:
            with self._lock:  # a call may have come to use it since, even while the one before was being removed
                if self.keys.get(name) or not self._is_unused(name):
                    continue
                self.keys.pop(name, None)
                # It stays listed, as not had, so that the same content is not registered while it is being removed.
                self.deliveries[name] = concurrent.futures.Future()
            with contextlib.suppress(ValueError, KeyError):  # it never arrived
                await client.unregister_worker_plugin(name)
            with self._lock:
                del self.deliveries[name]
                self.users[name] = [user for user in self.users[name] if user()]
                if not self.users[name]:
                    del self.users[name]


class _ClustersWithValues(ProcessState):
    def __init__(self) -> None:
        self.by_client: WeakKeys[_Cluster] = WeakKeys()
        self.by_scheduler: dict[object, _Cluster] = {}
        self.named: weakref.WeakSet[LargeBytes] = weakref.WeakSet()

    def running(self) -> list[_Cluster]:
        return [cluster for cluster in list(self.by_scheduler.values()) if cluster.client() is not None]


def _is_running(client: Any) -> bool:
    return getattr(client, "status", "") == "running"


def meet(client: Any) -> None:
    """Note a client's cluster. A value goes by name only if all have it: a local scheduler does not say which it is."""
    clusters = _ClustersWithValues.here()
    if (cluster := clusters.by_client.get(client)) is None:
        for large in list(clusters.named):
            large.name = ""
        scheduler = client.scheduler_info().get("id") or client.id
        cluster = clusters.by_client[client] = clusters.by_scheduler.setdefault(scheduler, _Cluster())
        cluster.add_client(client)
    cluster.keep_freeing()


def share(client: Any, values: Iterable[LargeBytes]) -> None:
    """Give the values to every cluster. Each that arrives gets a name, and is pickled as that from then on."""
    for large in [each for each in values if not each.name and len(each.content) >= _WORTH_SHARING]:
        name = f"nbsafe-value-{xxhash.xxh3_128_hexdigest(large.content)}"
        clusters = _ClustersWithValues.here().running()
        for cluster in clusters:
            cluster.deliver(name, large, client)
        if clusters and all(cluster.has(name) for cluster in clusters):
            large.name = name
            _ClustersWithValues.here().named.add(large)


def keep_for(client: Any, call: Call, futures: Any) -> None:
    """Keep a call's values for its futures. A task may run again, if a worker dies, while the scheduler knows it."""
    cluster, values = _ClustersWithValues.here().by_client.get(client), call.large_values()
    if cluster is None or not values:
        return
    found = list(futures.values()) if isinstance(futures, dict) else futures if isinstance(futures, list) else [futures]
    for name in filter(None, (large.name for large in values)):
        cluster.keys.setdefault(name, set()).update(future.key for future in found)
    first = weakref.ref(found[0]) if found else lambda: None
    call.keep_files_until(lambda: getattr(first(), "status", None) != "pending")  # by then the graph has arrived


def _still_known(keys: dict[str, list[object]], dask_scheduler: Any) -> dict[str, list[object]]:
    """On the scheduler: for each value, give those of its keys whose tasks the scheduler has not forgotten."""
    return {name: [key for key in its_keys if key in dask_scheduler.tasks] for name, its_keys in keys.items()}
