"""Tells from the stack that a pickle is about to go down a pipe between related processes.

Such a pickle must stay small: a child that has put more on a queue than its pipe holds cannot be joined.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Literal

_POOL_PACKAGES = frozenset({"multiprocessing", "multiprocess", "concurrent", "joblib", "loky"})
_PICKLING_PACKAGES = _POOL_PACKAGES | {"nbsafe", "pickle", "cloudpickle", "dill"}


def channel() -> Literal["result", "message"] | None:
    """A pool's result, or something on the user's own queue, pipe or manager. None for a task or a file."""
    found: Literal["message"] | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PICKLING_PACKAGES:
        function = frame.f_code.co_name if package in _POOL_PACKAGES else ""
        if function in ("worker", "_sendback_result"):
            return "result"
        if function == "_handle_tasks" or (
            function == "_feed" and type(frame.f_locals.get("obj")).__name__ == "_CallItem"
        ):
            return None
        if function in ("_feed", "put", "send"):
            found = "message"
        frame = frame.f_back
    return found
