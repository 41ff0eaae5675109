"""PyTorch starts plain processes. This says which of their arguments are the user's."""

from __future__ import annotations

import inspect
from typing import Any

from nbsafe.senders.hooks import Hooks
from nbsafe.senders.processes import Launch, launchers


def hook_data_loader(hooks: Hooks, module: Any) -> None:
    def launch(*args: Any, **kwargs: Any) -> Launch:
        given = inspect.signature(module._worker_loop).bind(*args, **kwargs).arguments
        objects = {"dataset": given["dataset"], "collate_fn": given["collate_fn"], "worker_init_fn": given["init_fn"]}
        return Launch("DataLoader", objects, hangs=True, first=given["worker_id"] == 0)

    hooks.patches.set_item(launchers, module._worker_loop, launch)


def hook_spawn(hooks: Hooks, module: Any) -> None:
    def launch(function: object, rank: int, args: object, *_: object) -> Launch:
        return Launch("torch.multiprocessing.spawn", {"task": function, "args": args}, first=rank == 0)

    hooks.patches.set_item(launchers, module._wrap, launch)
