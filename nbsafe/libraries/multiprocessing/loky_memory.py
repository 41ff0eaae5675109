"""Keeps loky from taking the notebook's values for a memory leak. This runs in loky's workers.

loky replaces a worker that has grown by 300 MB since its first task, and warns of that. A worker that holds a large
global has grown, on purpose, and a new one would only load it again.
"""

from __future__ import annotations

import sys
from types import ModuleType

from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.records import size_of
from nbsafe.snapshot.task import Surrounding, Task

_LIMIT = "_MAX_MEMORY_LEAK_SIZE"  # private
_GROWTH = 10  # objects may take so many times the room of their pickle


class RoomForValues(Surrounding):
    """Adds the size of the worker's values to loky's limit. It is made in the kernel, from loky's module."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._limit = module.__name__, vars(module).get(_LIMIT, 0)

    def around(self, task: Task) -> None:
        held = sum(size_of(node) for replica in state.main_replicas() for node in replica.nodes.values())
        vars(sys.modules[self._module])[_LIMIT] = self._limit + _GROWTH * held
