"""Follows the cluster behind one Dask client, from the first portable call on. This runs in the kernel.

A worker without nbsafe drops a portable task, and Dask waits for ever. One with another Python or numba may fail to
load it. So each machine of a cluster that is not a `LocalCluster` is asked for its versions, and so is each worker that
joins later. The loop that looks for new workers also frees large values.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import weakref
from contextvars import Context
from typing import Any

from nbsafe.diagnostics import notices
from nbsafe.diagnostics.model import Diagnostic, ParallelCallError
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.dask import large_values, worker
from nbsafe.libraries.hooks import Hooks, Stop, unwatched
from nbsafe.tasks import mailbox

_PATIENCE = 5  # seconds; a worker that is busy in compiled code does not answer
_INTERVAL = 1  # seconds between looks at the cluster
_SCHEDULER = "scheduler"  # in place of an address; it loads every task too


def is_local(client: Any) -> bool:
    """Whether the client has a `LocalCluster`, whose workers run the kernel's own Python."""
    return isinstance(client.cluster, getattr(sys.modules["distributed"], "LocalCluster", ()))


class Cluster:
    """What the kernel knows of one client's cluster.

    Tasks send their messages as Dask's events, under `topic`. Dask passes on a worker's events and its results in
    order, so output comes before its task's result.
    """

    def __init__(self, hooks: Hooks, client: Any, *, may_wait: bool) -> None:
        """Begin to follow the cluster. With `may_wait`, its machines have usually answered when this returns."""
        self.topic = f"nbsafe-{os.urandom(16).hex()}"
        self._answers: dict[str, Any] = {}  # by address: what `worker.introduce` returned or raised there
        client.subscribe_topic(self.topic, _deliver)
        if may_wait and not client.asynchronous:
            with contextlib.suppress(TimeoutError, asyncio.TimeoutError):
                client.sync(self._ask_new_machines, client, callback_timeout=_PATIENCE)
        # The loop would keep this thread's context for good, and that may hold a call with its values.
        Context().run(client.loop.add_callback, self._follow, hooks, weakref.ref(client))

    def check(self, *, may_go_to_any_worker: bool) -> None:
        """Warn of any machine that differs, as portable code is about to go. Stop the call if it would hang."""
        answers = self._answers
        reports = {address: _report(address, answer) for address, answer in answers.items()}
        workers = answers.keys() - {_SCHEDULER}
        refusals = [report for each in workers if _lacks_nbsafe(answers[each]) and (report := reports[each])]
        if refusals and (may_go_to_any_worker or len(refusals) == len(workers)):
            raise Stop(ParallelCallError(refusals[0]))

    async def _follow(self, hooks: Hooks, reference: weakref.ref[Any]) -> None:
        """Look at the cluster until the client closes or nbsafe is unloaded. It runs on the client's event loop."""
        while hooks.active and (client := reference()) is not None and client.status == "running":
            with surviving("following a cluster"), contextlib.suppress(OSError, RuntimeError):  # it is closing
                large_values.free_unused()
                for address in await self._ask_new_machines(client):
                    _report(address, self._answers[address])
            del client
            await asyncio.sleep(_INTERVAL)

    async def _ask_new_machines(self, client: Any) -> list[str]:
        """Ask the machines that have not answered yet, and give their addresses. Forget those that have left."""
        if is_local(client):
            return []
        workers, new = await client.scheduler.ncores(), {}
        with unwatched():
            if unknown := [address for address in workers if address not in self._answers]:
                new = await client.run(worker.introduce, workers=unknown, on_error="return")
            if _SCHEDULER not in self._answers:
                [new[_SCHEDULER]] = await asyncio.gather(
                    client.run_on_scheduler(worker.introduce), return_exceptions=True
                )
        staying = {address: self._answers[address] for address in self._answers.keys() & {_SCHEDULER, *workers}}
        self._answers = staying | new  # a new dict, as `check` reads it on another thread
        return list(new)


async def _deliver(event: tuple[float, bytes]) -> None:
    _, message = event
    mailbox.deliver(message)


def _report(address: str, answer: Any) -> Diagnostic | None:
    """Show a warning if a machine differs from the kernel, and give it. A failure to answer says nothing."""
    machine = "the scheduler" if address == _SCHEDULER else "a worker"
    if isinstance(answer, BaseException):
        return notices.cluster_differs(True, {}, machine) if _lacks_nbsafe(answer) else None
    versions = {"Python": (_minor(sys.version), _minor(answer["python"]))}
    if (numba := sys.modules.get("numba")) is not None:
        versions["numba"] = (numba.__version__, answer["numba"] or "none")
    differing = {name: (ours, theirs) for name, (ours, theirs) in versions.items() if _minor(ours) != _minor(theirs)}
    return notices.cluster_differs(False, differing, machine) if differing else None


def _lacks_nbsafe(answer: object) -> bool:
    """Whether the machine could not import `introduce`. A worker's error comes as a bare `Exception`, with its repr."""
    return isinstance(answer, BaseException) and "ModuleNotFoundError" in repr(answer)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
