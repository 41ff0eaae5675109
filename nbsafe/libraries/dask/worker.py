"""Makes a task that a Dask worker cannot load fail like any other. This runs in the worker.

Otherwise the worker leaves the cluster, and the task waits for it for ever. The kernel starts a local worker through
`run`, and has each worker of another cluster call `fail_unloadable_tasks`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafe.hooks.faults import surviving

COULD_NOT_LOAD = "a worker could not load this task: "
_TASK_MODULE = "dask._task_spec"
_OPENING = 64  # bytes, in which a pickle names the class of its outermost object


class _Pickle:
    """Stands in for Dask's `pickle` module where a worker reads its messages."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def loads(self, data: bytes, **options: Any) -> Any:
        """Load as Dask does. If a task fails to load, give one that raises the error when it is run."""
        try:
            return self._module.loads(data, **options)
        except Exception as error:
            if _TASK_MODULE.encode() not in bytes(data[:_OPENING]):
                raise
            failure = error
            return sys.modules[_TASK_MODULE].Task(None, lambda: _could_not_load(failure))


def _could_not_load(error: Exception) -> NoReturn:
    raise RuntimeError(COULD_NOT_LOAD + type(error).__name__) from error


def fail_unloadable_tasks() -> None:
    """From now on, a task that this worker cannot load fails as if it had raised."""
    with surviving("hooking a Dask worker's messages"):
        protocol: Any = sys.modules["distributed.protocol.core"]
        if not isinstance(protocol.pickle, _Pickle):
            protocol.pickle = _Pickle(protocol.pickle)


def run(target: Callable[..., object], /, *args: object) -> None:
    """Start a local worker's process: put the hook in, and then run Dask's own target."""
    fail_unloadable_tasks()
    target(*args)
