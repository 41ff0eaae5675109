"""GluonTS writes a predictor as JSON that holds only the names of its classes and functions.

Its `Evaluator` uses a plain `Pool`, and needs nothing here.
"""

from __future__ import annotations

import pydoc
import re
from pathlib import Path
from typing import Any

from nbsafe.senders.hooks import Hooks, Proceed
from nbsafe.senders.processes import Launch, launchers
from nbsafe.transport import saving

_NOTEBOOK_NAME = re.compile(r'"((?:__main__|nbsafe\.cells)\.[\w.]+)"')


def _notebook_objects(json: str) -> dict[str, object]:
    located = {name: pydoc.locate(name) for name in _NOTEBOOK_NAME.findall(json)}
    return {name.rpartition(".")[2]: obj for name, obj in located.items() if obj is not None}


def hook_predictors(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.Predictor, "serialize")  # every subclass calls this one
    def serialize(proceed: Proceed, predictor: Any, *args: Any, **named: Any) -> Any:
        saving.save_values(predictor, getattr(predictor, "__init_args__", None))
        return proceed(predictor, *args, **named)

    def launch(folder: Path, tasks: object, results: object, worker_id: int, **kwargs: object) -> Launch:
        objects: dict[str, object] = {"kwargs": kwargs}
        for file in sorted(folder.glob("*.json")):
            objects.update(_notebook_objects(file.read_text(encoding="utf-8", errors="replace")))
        return Launch("ParallelizedPredictor.predict", objects, hangs=True, first=worker_id == 0)

    hooks.patches.set_item(launchers, module._worker_loop, launch)
