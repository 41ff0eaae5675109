"""Runs in a spawned process while it loads its target, and tells the kernel how that went.

process_loading.py is the kernel's side.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from types import TracebackType
from typing import Any

_PATIENCE = 30  # seconds of silence from the kernel


class Loading:
    """Made just before the target is loaded. It sends the kernel None, or the name of the exception's class.

    multiprocessing catches all that the target raises, so only a failure to load it reaches `sys.excepthook`.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._excepthook = kernel, sys.excepthook
        sys.excepthook = self._fail

    def finish(self, process: object) -> object:
        if sys.excepthook == self._fail:
            sys.excepthook = self._excepthook
        with contextlib.suppress(OSError), self._kernel:
            self._kernel.send(None)
        return process

    def _fail(self, cls: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        with contextlib.suppress(OSError), self._kernel:
            if isinstance(error, Exception):
                self._kernel.send(cls.__name__)
                self._wait_for_kernel(_input_of(frames))
        self._excepthook(cls, error, frames)

    def _wait_for_kernel(self, unread: list[int]) -> None:
        """It hangs up once it has explained. Until the rest of the pickle is read, it is stuck in `start`."""
        from multiprocessing.connection import wait

        while (ready := wait([self._kernel, *unread], _PATIENCE)) and self._kernel not in ready:
            if not os.read(unread[0], 1 << 16):
                return


def _input_of(frames: TracebackType | None) -> list[int]:
    """The pipe that brings the pickle. It has been closed by now, but `spawn_main` keeps a copy, except on Windows."""
    for frame, _ in traceback.walk_tb(frames):
        if frame.f_code.co_name == "spawn_main" and sys.platform != "win32":
            return [each for each in [frame.f_locals.get("parent_sentinel")] if type(each) is int]
    return []
