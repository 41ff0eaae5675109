"""Keeps `cache=True` out of portable code, which nbsafe's own cache looks after.

numba's cache wants a source file, which a worker has not got, and it overlooks changed globals and callees.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from numba.core import caching

from nbsafe.compiled import kinds
from nbsafe.definitions import registry
from nbsafe.hooks.patches import Patches


def _is_portable(function: Any) -> bool:
    if kinds.has_portable_code(function):
        return True
    # As in `fast = njit(cache=True)(slow)`, where `slow` is from a cell that is not marked.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("numba.", "nbsafe.compiled.")):
        frame = frame.f_back
    return frame is not None and registry.is_portable_code(frame.f_code) and not _is_from_a_module(function)


def _is_from_a_module(function: Any) -> bool:
    return "__file__" in getattr(function, "__globals__", ()) and function.__module__ != "__main__"


def install(patches: Patches) -> None:
    initialise = caching.Cache.__init__

    def __init__(self: Any, py_func: Any) -> None:
        if _is_portable(py_func):
            self.__class__ = caching.NullCache
        else:
            initialise(self, py_func)

    patches.set_attribute(caching.Cache, "__init__", __init__)
