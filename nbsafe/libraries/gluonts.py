"""GluonTS writes a predictor as JSON that holds only the names of its classes and functions.

Its `Evaluator` uses a plain `Pool`, and needs nothing here.
"""

from __future__ import annotations

import contextlib
import operator
import queue
import re
import sys
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from nbsafe.libraries.by_name import UNSAVED_VALUES
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.tasks import Launch
from nbsafe.snapshot.sending import saving

_NOTEBOOK_NAME = re.compile(r'"(__main__|nbsafe\.cells\.\w+)\.([\w.]+)"')


def _notebook_objects(json: str) -> dict[str, object]:
    found = {}
    for module, name in _NOTEBOOK_NAME.findall(json):
        with contextlib.suppress(KeyError, AttributeError):
            found[name] = operator.attrgetter(name)(sys.modules[module])
    return found


def hook_names(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "fqname_for", risk=UNSAVED_VALUES)
    def write_name(proceed: Proceed, obj: object) -> Any:
        """The name that is written stands for the present values, so each saved predictor keeps its own."""
        path, module = proceed(obj), str(getattr(obj, "__module__", ""))
        name = path.removeprefix(f"{module}.")
        lasting = saving.lasting_module(module, name.partition(".")[0], mention=False)
        return f"{lasting}.{name}" if lasting else path


def hook_predictors(hooks: Hooks, module: Any) -> None:
    hook_names(hooks, module)

    def launch(folder: Path, tasks: object, results: Any, worker_id: int, **kwargs: object) -> Launch:
        objects: dict[str, object] = {"kwargs": kwargs}
        if worker_id == 0:
            results.get = _Receiver(results, module.WorkerError)
            for file in sorted(folder.glob("*.json")):
                objects.update(_notebook_objects(file.read_text(encoding="utf-8", errors="replace")))
        name, equip = "ParallelizedPredictor.predict", results.get.workers.append
        return Launch(name, objects, hangs=True, first=worker_id == 0, equip=equip)

    hooks.launchers[module._worker_loop] = launch


class _Receiver:
    """Stands in for `get` on the queue of forecasts, which would wait for ever for those of a dead worker."""

    def __init__(self, results: Any, worker_error: Any) -> None:
        self.workers: list[Any] = []
        self._get = partial(type(results).get, weakref.proxy(results))
        self._worker_error = worker_error

    def __call__(self) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._get(timeout=1)
            if code := next(filter(None, (worker.exitcode for worker in self.workers)), None):
                return self._worker_error(f"a worker of this predictor died, with exit code {code}"), None, None
