"""PyTorch starts plain processes. This says which of their arguments are the user's, and keeps them up to date."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from nbsafe.definitions import registry
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.libraries.loader_worker import SENDING_BACK, Outbox
from nbsafe.libraries.multiprocessing.processes import start_method_of
from nbsafe.libraries.tasks import Launch
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import kernels
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.sending.submission import globals_read_by

NAME = "DataLoader"


def hook_loader_workers(hooks: Hooks, module: Any) -> None:
    def launch(*args: Any, **kwargs: Any) -> Launch:
        given = inspect.signature(module._worker_loop).bind(*args, **kwargs).arguments
        objects = {"dataset": given["dataset"], "collate_fn": given["collate_fn"], "worker_init_fn": given["init_fn"]}

        def equip(worker: Any) -> None:
            worker._args = tuple(Outbox(each) if each is given["data_queue"] else each for each in worker._args)

        return Launch(NAME, objects, hangs=True, first=given["worker_id"] == 0, equip=equip)

    hooks.launchers[module._worker_loop] = launch


def hook_worker_errors(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.ExceptionWrapper, "reraise")
    def reraise(proceed: Proceed, wrapper: Any) -> Any:
        if wrapper.where == SENDING_BACK:
            hooks.cannot_return(Route(NAME), Exception(wrapper.exc_msg), "result")
        return proceed(wrapper)


def hook_persistent_workers(hooks: Hooks, module: Any) -> None:
    started_with: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()

    @hooks.around(module.DataLoader, "__iter__", risk=STALE_VALUES)
    def start_epoch(proceed: Proceed, loader: Any) -> Any:
        """Such workers get code and values only as they start, so they are replaced when those have changed."""
        if not (loader.persistent_workers and loader.num_workers):
            return proceed(loader)
        objects = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
        running = loader._iterator
        if running is not None and running in started_with:
            if started_with[running] != _versions_read_by(objects):
                running._shutdown_workers()
                loader._iterator = None
            elif start_method_of(running._workers[0]) == "fork":
                hooks.departing(Route(NAME, "pickle", "fork", running, inherited=True), objects)
        epoch = proceed(loader)
        if epoch is not running:
            started_with[epoch] = _versions_read_by(objects)  # not before: sending a tensor moves it to shared memory
            hooks.workers_started(epoch, start_method_of(epoch._workers[0]))
        return epoch


def _versions_read_by(objects: dict[str, object]) -> dict[str, str]:
    if not registry.any_portable():
        return {}
    found = search(objects.values())
    versions = {}
    for origin in kernels():
        roots: list[Root] = [definition for definition in found.definitions if definition.owner is origin]
        roots += [key for function in found.functions for key in globals_read_by(function)]
        versions.update(snapshots.versions_of(origin, roots))
    return versions


def hook_spawn(hooks: Hooks, module: Any) -> None:
    def launch(function: object, rank: int, args: object, *_: object) -> Launch:
        return Launch("torch.multiprocessing.spawn", {"task": function, "args": args}, first=rank == 0)

    hooks.launchers[module._wrap] = launch
