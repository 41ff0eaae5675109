"""Finds, in a Dask worker or scheduler, the large values that tasks only name.

The kernel registers each as a worker plugin (`nbsafe/libraries/dask/`), which Dask gives to every worker once.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

from nbsafe.errors import NotPortableError


def instances_of(kind: str) -> list[Any]:
    """Return this process's `Worker`s or `Scheduler`s. Dask has no public way to them while it unpickles a task."""
    return list(getattr(getattr(sys.modules.get("distributed"), kind, None), "_instances", ()))


def content_of(name: str) -> Any:
    for worker in instances_of("Worker"):
        if name in worker.plugins:
            return worker.plugins[name].content
    for scheduler in instances_of("Scheduler"):
        if name in scheduler.worker_plugins:
            return pickle.loads(scheduler.worker_plugins[name]).content
    raise NotPortableError("a large value from the notebook is no longer on the cluster; submit the task again")
