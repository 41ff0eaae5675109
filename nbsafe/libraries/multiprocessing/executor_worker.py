"""The part of `ProcessPoolExecutor`'s adapter that runs in its workers.

A worker that cannot load its task dies, and the executor says only that a process "terminated abruptly". So it is given
a `CallQueue`, which first sends the kernel the traceback.
"""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

from nbsafe.libraries import stop_button


class CouldNotLoad(Exception):
    """Holds a worker's traceback. Loading it raises it, which breaks the pool as the worker's death is about to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, self.args


def _raise(traceback: str) -> NoReturn:
    raise CouldNotLoad(traceback)


class CallQueue:
    """Stands in for the executor's queue of calls."""

    def __init__(self, calls: Any, results: Any) -> None:
        self._calls, self._results = calls, results
        self._has_waited = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._calls, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CallQueue, (self._calls, self._results)

    def get(self, *args: Any, **named: Any) -> Any:
        if not self._has_waited:
            self._has_waited = True
            stop_button.spare_while_in(CallQueue.get)
        try:
            return self._calls.get(*args, **named)
        except Exception:
            import traceback

            with contextlib.suppress(OSError):  # the kernel has gone
                self._results.put(CouldNotLoad(traceback.format_exc()))
            raise
