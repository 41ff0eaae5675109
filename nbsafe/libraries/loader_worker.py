"""Runs in a `DataLoader`'s workers. A batch that one cannot pickle would be dropped, and waited for for ever."""

from __future__ import annotations

import sys
from typing import Any

SENDING_BACK = "while a DataLoader worker sent a batch back"


class Outbox:
    """Stands in for the loader's queue of batches."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outbox, (self._queue,)

    def put(self, message: Any) -> None:
        self._queue._on_queue_feeder_error = self._send_error_instead  # read when the first `put` starts a thread
        self._queue.put(message)

    def _send_error_instead(self, error: Exception, message: Any) -> None:
        if type(message) is tuple:
            self._queue.put((message[0], sys.modules["torch._utils"].ExceptionWrapper(where=SENDING_BACK)))
        else:
            type(self._queue)._on_queue_feeder_error(error, message)
