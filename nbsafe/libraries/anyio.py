"""AnyIO's `to_process.run_sync`. It sends each task with a bare `pickle.dumps`. This runs in the kernel."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import pickle
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.route import Route

_ROUTE = Route("anyio.to_process.run_sync", trial=pickle.dumps)
# A notebook has no main file, so the worker is left with no `__main__` at all, and could not open a saved file.
_GIVE_WORKER_A_MAIN = OnLoad(
    dict.setdefault,
    OnLoad(getattr, OnLoad(importlib.import_module, "sys"), "modules"),
    "__main__",
    OnLoad(importlib.util.module_from_spec, ModuleSpec("__main__", None)),
)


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
        request = _Request(
            proceed((command, OnLoad(operator.getitem, (_GIVE_WORKER_A_MAIN, task), 1), ()), *rest, **named)
        )
        request.task = task
        return request
