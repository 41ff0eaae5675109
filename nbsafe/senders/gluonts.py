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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nbsafe.senders.hooks import Hooks, Proceed
from nbsafe.senders.processes import Launch, launchers, outfitters
from nbsafe.transport import saving

_NOTEBOOK_NAME = re.compile(r'"(__main__|nbsafe\.cells\.\w+)\.([\w.]+)"')


def _notebook_objects(json: str) -> dict[str, object]:
    found = {}
    for module, name in _NOTEBOOK_NAME.findall(json):
        with contextlib.suppress(KeyError, AttributeError):
            found[name] = operator.attrgetter(name)(sys.modules[module])
    return found


def hook_names(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "fqname_for")
    def write_name(proceed: Proceed, obj: object) -> Any:
        saving.save_values(obj)
        return proceed(obj)


def hook_predictors(hooks: Hooks, module: Any) -> None:
    hook_names(hooks, module)

    def launch(folder: Path, tasks: object, results: Any, worker_id: int, **kwargs: object) -> Launch:
        objects: dict[str, object] = {"kwargs": kwargs}
        if worker_id == 0:
            outfitters[results] = _notice_deaths(results, module.WorkerError)
            for file in sorted(folder.glob("*.json")):
                objects.update(_notebook_objects(file.read_text(encoding="utf-8", errors="replace")))
        return Launch("ParallelizedPredictor.predict", objects, results, hangs=True, first=worker_id == 0)

    hooks.patches.set_item(launchers, module._worker_loop, launch)


def _notice_deaths(results: Any, worker_error: Any) -> Callable[[Any], None]:
    """The predictor would wait for ever for a dead worker's forecasts. Gives the function that adds a worker."""
    workers: list[Any] = []
    get = partial(type(results).get, weakref.proxy(results))

    def get_unless_a_worker_died() -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return get(timeout=1)
            if code := next(filter(None, (worker.exitcode for worker in workers)), None):
                return worker_error(f"a worker of this ParallelizedPredictor died, with exit code {code}"), None, None

    results.get = get_unless_a_worker_died
    return workers.append
