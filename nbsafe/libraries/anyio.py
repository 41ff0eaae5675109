"""AnyIO's `to_process.run_sync`. It sends each task with a bare `pickle.dumps`. This runs mostly in the kernel."""

from __future__ import annotations

import pickle
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.route import Route

_ROUTE = Route("anyio.to_process.run_sync", trial=pickle.dumps)


class _Request(bytes):
    """A pickled request that keeps its task alive, and so the task's temporary files.

    `run_sync` holds its request until the worker has answered.
    """

    task: object


def hook_run_sync(hooks: Hooks, module: Any) -> None:
    """Make the function in each "run" request a `Task`, at the moment that AnyIO pickles the request."""
    # Only AnyIO's own name for pickle is replaced, so `from anyio.to_process import run_sync` is covered too.
    stand_in = SimpleNamespace(**vars(pickle))
    hooks.patches.set_attribute(module, "pickle", stand_in)

    @hooks.around(stand_in, "dumps")
    def dumps(proceed: Proceed, obj: Any, *rest: Any, **named: Any) -> Any:
        command, function, args = obj
        if command != "run":
            return proceed(obj, *rest, **named)
        work: Any = (function, args, {})
        task, _, _ = calls.send(calls.begin(hooks, _ROUTE, calls.objects_of(work)), work)
        if task is function:
            return proceed(obj, *rest, **named)
        request = _Request(proceed((command, _run_with_main, (task,)), *rest, **named))
        request.task = task
        return request


def _run_with_main(task: Any) -> Any:
    """In the worker. A notebook has no main file, so AnyIO leaves it no `__main__`, which opening a file needs."""
    sys.modules.setdefault("__main__", ModuleType("__main__"))
    return task()
