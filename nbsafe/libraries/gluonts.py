"""GluonTS, which writes a predictor as JSON that holds only the names of its classes and functions.

`serialize` is a file, and gets no values. `ParallelizedPredictor` is a call to workers, and does. This runs in the
kernel. Its `Evaluator` uses a plain `Pool`, and needs nothing here.
"""

from __future__ import annotations

import contextlib
import queue
import re
import sys
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.tag import ModuleTag
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.multiprocessing.processes import Launch
from nbsafe.saved import saving

_NOTEBOOK_NAME = re.compile(r'"(?:__main__|nbsafe\.cells\.\w+)\.(\w+)')


def hook_names(hooks: Hooks, module: Any) -> None:
    """Make `serialize` name a saved module. It gives the opener's own class, or else the saved one."""

    @hooks.around(module, "fqname_for", risk="the saved predictor may open only where its cell has run")
    def write_name(proceed: Proceed, cls: Any) -> Any:
        path, tag = proceed(cls), getattr(cls, "__module__", None)
        if not isinstance(tag, ModuleTag) or not saving.is_saved_by_name(tag.definition, tag.path):
            return path
        return saving.saved_module(tag.definition) + path.removeprefix(tag)


def hook_predictors(hooks: Hooks, module: Any) -> None:
    """`ParallelizedPredictor` serializes its predictor to a folder, and each worker opens that."""
    hook_names(hooks, module)

    def launch(folder: Path, tasks: object, results: Any, worker_id: int, **kwargs: object) -> Launch:
        # Find the notebook's classes and functions that the files name.
        text = "".join(file.read_text(encoding="utf-8", errors="replace") for file in sorted(folder.rglob("*.json")))
        main = vars(sys.modules["__main__"])
        named = {name: main[name] for name in _NOTEBOOK_NAME.findall(text) if name in main}
        if worker_id == 0:
            results.workers, results.get = [], partial(_get_forecasts, weakref.proxy(results), module.WorkerError)

        def equip(process: Any) -> None:
            results.workers.append(process)
            # A process is pickled whole, so these arrive with their present values, and the files then open as them.
            process.nbsafe_definitions = [each for each in named.values() if registry.is_portable(each)]

        objects = {"kwargs": kwargs, **named}
        return Launch("ParallelizedPredictor.predict", objects, hangs=True, is_new=worker_id == 0, equip=equip)

    hooks.launchers[module._worker_loop] = launch


def _get_forecasts(results: Any, worker_error: Any) -> Any:
    """Stand in for `get` on the queue of forecasts, which would wait for ever for those of a dead worker."""
    while True:
        with contextlib.suppress(queue.Empty):
            return results.__class__.get(results, timeout=1)
        if code := next(filter(None, (worker.exitcode for worker in results.workers)), None):
            return worker_error(f"a worker of this predictor died, with exit code {code}"), None, None
