"""After `%unload_ext`, has warm workers put back the settings of their last portable task.

No adapter is left to wrap a task, and nothing can reach an idle worker. So each message to such a pool gets a prefix.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

_RELEASE = b"cnbsafe.tasks.worker.pools\nrelease\n)R0"  # pickle's opcodes: call it, drop the result


class _Prefixing:
    def __init__(self, pipe: Any) -> None:
        self._pipe = weakref.ref(pipe)  # a cycle would keep it open

    def __call__(self, data: Any) -> None:
        pipe: Any = self._pipe()
        type(pipe)._send_bytes(pipe, _RELEASE + data)


def release_workers(pools: Iterable[object]) -> None:
    for pipe in _pipes(pools):
        vars(pipe).setdefault("_send_bytes", _Prefixing(pipe))


def take_over(pools: Iterable[object]) -> None:
    """When nbsafe is loaded again."""
    for pipe in _pipes(pools):
        if type(vars(pipe).get("_send_bytes")) is _Prefixing:
            del pipe._send_bytes


def _pipes(pools: Iterable[object]) -> list[Any]:
    """Private: a pool is known by its queue of tasks. Dask has none, and its workers put settings back themselves."""
    return [pipe for pool in list(pools) if hasattr(pipe := getattr(pool, "_writer", None), "_send_bytes")]
