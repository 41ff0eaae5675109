"""Makes a task that a Dask worker cannot load fail like any other. This runs in the worker.

Otherwise the worker leaves the cluster, and the task waits for it for ever. The kernel starts a local worker through
`run`, and has each machine of another cluster call `introduce`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafe.hooks.faults import surviving

COULD_NOT_LOAD = "a worker could not load this task: "
_TASK_MODULE = "dask._task_spec"
_OPENING = 64  # bytes, in which a pickle names the class of its outermost object


def run(target: Callable[..., object], /, *args: object) -> None:
    """Start a local worker's process: put the hook in, and then run Dask's own target."""
    _fail_unloadable_tasks()
    target(*args)


def introduce(dask_worker: object = None) -> dict[str, str | None]:
    """Give this machine's versions of Python and numba. The server that Dask passes in also gets the hook."""
    if dask_worker is not None:
        _fail_unloadable_tasks()
    return dict(sys.modules["distributed.versions"].get_package_info(["numba"]))


def _fail_unloadable_tasks() -> None:
    """Replace Dask's `pickle` module with one that has our `_loads`, but only where a worker reads its messages."""
    with surviving("hooking a Dask worker's messages"):
        vars(sys.modules["distributed.protocol.core"])["pickle"] = _PickleModule()


class _PickleModule:
    """Dask's `pickle` module, but for `loads`. It looks the rest up at each use, since `dumps` is hooked later."""

    def __getattr__(self, name: str) -> Any:
        return _loads if name == "loads" else getattr(sys.modules["distributed.protocol.pickle"], name)


def _loads(data: bytes, **options: Any) -> Any:
    """Load as Dask does. If a task fails to load, give one that raises the error when it is run."""
    try:
        return sys.modules["distributed.protocol.pickle"].loads(data, **options)
    except Exception as error:
        if _TASK_MODULE.encode() not in bytes(data[:_OPENING]):
            raise
        failure = error

    def fail() -> NoReturn:
        raise RuntimeError(COULD_NOT_LOAD + type(failure).__name__) from failure

    return sys.modules[_TASK_MODULE].Task(None, fail)
