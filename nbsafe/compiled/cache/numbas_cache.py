"""Makes `cache=True` do nothing for a portable function, in any process. nbsafe's own cache looks after it.

numba's cache wants a source file, which a worker has not got, so replaying the definition would raise "no locator
available". It also overlooks changed globals and callees.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from numba.core import caching

from nbsafe.compiled import kinds
from nbsafe.compiled.patching import instead, protected
from nbsafe.definitions import registry
from nbsafe.hooks.patches import Patches


def install(patches: Patches) -> None:
    """Turns numba's `Cache` into a `NullCache` as it is made, before it can look for a source file."""

    # Every kind of function makes its cache through this, including the loop around a gufunc.
    @instead(patches, caching.Cache, "__init__")
    def make_cache(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        with protected("looking at a function that has `cache=True`"):
            function, *_ = *args, *kwargs.values()
            if kinds.has_portable_code(function) or (_is_decorated_by_portable_code() and not _has_a_file(function)):
                self.__class__ = caching.NullCache
                return
        original(self, *args, **kwargs)


def _is_decorated_by_portable_code() -> bool:
    """Whether the code that is calling numba's decorator is portable, whatever the function that it was given.

    That is so in a portable cell's `fast = njit(cache=True)(slow)`, where `slow` is from a cell that is not marked.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("numba.", "nbsafe.compiled.")):
        frame = frame.f_back
    return frame is not None and registry.is_portable_code(frame.f_code)


def _has_a_file(function: Any) -> bool:
    return "__file__" in getattr(function, "__globals__", ()) and function.__module__ != "__main__"
