"""Finds out whether the machines of a Dask cluster can load portable code. This runs in the kernel.

A worker without nbsafe drops such a task, and Dask waits for ever. One with another Python or numba may fail to load
it. So a cluster that is not a `LocalCluster` is asked for its versions at the first portable call, and again as workers
join.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import weakref
from importlib.util import find_spec
from typing import Any, NamedTuple

from nbsafe.diagnostics import notices
from nbsafe.diagnostics.model import Diagnostic, ParallelCallError
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.dask.worker import fail_unloadable_tasks
from nbsafe.libraries.hooks import Hooks, Stop, unwatched

_PATIENCE = 5  # seconds; a worker that is busy in compiled code does not answer
_INTERVAL = 2  # seconds between looks for new workers
_SCHEDULER = "scheduler"  # it loads every task too
_PACKAGES = ["nbsafe", "numba"]


class _Machine(NamedTuple):
    has_nbsafe: bool
    python: str
    numba: str | None
    is_worker: bool


class ClusterWatch:
    """What is known of one cluster's machines."""

    def __init__(self, hooks: Hooks, client: Any) -> None:
        self._hooks = hooks
        self._client = weakref.ref(client)
        self._machines: dict[str, _Machine] = {}
        self._following = self._is_needed = False

    def start(self, *, wait: bool) -> None:
        """Begin to follow the cluster. Only the first call talks to it; after that, news arrives by itself."""
        client: Any = self._client()
        if not self._following:
            self._following = True
            if wait and not client.asynchronous:
                with contextlib.suppress(TimeoutError, asyncio.TimeoutError):
                    client.sync(self._survey, client, callback_timeout=_PATIENCE)
            client.loop.add_callback(self._follow)

    def check(self, *, may_go_to_any_worker: bool) -> None:
        """Warn of any machine that differs, as portable code is about to go. Stop the call if it would hang."""
        self.start(wait=False)  # this thread may hold a lock that the event loop wants
        self._is_needed = True
        reports = [(machine, _report(machine)) for machine in list(self._machines.values())]
        workers = [(machine, report) for machine, report in reports if machine.is_worker]
        refusals = [report for machine, report in workers if report is not None and not machine.has_nbsafe]
        if refusals and (may_go_to_any_worker or len(refusals) == len(workers)):
            raise Stop(ParallelCallError(refusals[0]))

    async def _follow(self) -> None:
        """Ask new machines for their versions until the client closes or nbsafe is unloaded. It runs on Dask's loop."""
        while self._hooks.active and (client := self._client()) is not None and client.status == "running":
            with surviving("asking a cluster for its versions"):
                for machine in await self._survey(client):
                    if self._is_needed:
                        _report(machine)
            del client
            await asyncio.sleep(_INTERVAL)

    async def _survey(self, client: Any) -> list[_Machine]:
        """Ask the machines that have not answered yet, and forget those that have left."""
        present = {_SCHEDULER, *await client.scheduler.ncores()}
        self._machines = {address: machine for address, machine in self._machines.items() if address in present}
        new = present - self._machines.keys()
        answers = {}
        if workers := sorted(new - {_SCHEDULER}):
            question = {"op": "versions", "packages": _PACKAGES}
            answers = await client.scheduler.broadcast(msg=question, workers=workers, on_error="ignore")
        if _SCHEDULER in new:
            answers[_SCHEDULER] = await client.scheduler.versions(packages=_PACKAGES)
        for address, answer in answers.items():
            packages = answer["packages"]
            has_nbsafe = bool(packages.get("nbsafe")) or await _finds_nbsafe(client, address)
            python = _minor(packages["python"])
            self._machines[address] = _Machine(has_nbsafe, python, packages.get("numba"), address != _SCHEDULER)
        if ready := [each for each in answers if each != _SCHEDULER and self._machines[each].has_nbsafe]:
            with unwatched():
                await client.run(fail_unloadable_tasks, workers=ready, on_error="ignore")
        return [self._machines[address] for address in answers]


async def _finds_nbsafe(client: Any, address: str) -> bool:
    """Dask reads versions from installation records, which a package on `PYTHONPATH` does not have."""
    with unwatched():
        if address == _SCHEDULER:
            return await client.run_on_scheduler(find_spec, "nbsafe") is not None
        found = await client.run(find_spec, "nbsafe", workers=[address])
    return found[address] is not None


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _report(machine: _Machine) -> Diagnostic | None:
    """Show a warning if the machine differs from the kernel, and give it."""
    versions = {}
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if machine.python != python:
        versions["Python"] = (python, machine.python)
    numba = getattr(sys.modules.get("numba"), "__version__", None)
    if numba is not None and _minor(machine.numba or "") != _minor(numba):
        versions["numba"] = (numba, machine.numba or "none")
    if machine.has_nbsafe and not versions:
        return None
    return notices.cluster_differs(
        not machine.has_nbsafe, versions, "a worker" if machine.is_worker else "the scheduler"
    )
