"""Kept only until its last callers have gone."""

import sys
from types import FrameType


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_copying() -> bool:
    """Whether a reducer's caller is `copy`, which uses the same table of reducers as pickle."""
    return _module_of(sys._getframe(2)) == "copy"


def is_importing(within: str) -> bool:
    """Whether an import is under way, between the caller's caller and the nearest frame of the package `within`."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and not _module_of(frame).startswith(within):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False
