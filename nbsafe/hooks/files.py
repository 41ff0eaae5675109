"""File operations that Windows refuses for a moment, while another process reads, replaces or deletes the file."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_PAUSES = (0.001, 0.01, *[0.05] * 20) if sys.platform == "win32" else ()  # seconds


def patiently(action: Callable[[], T]) -> T:
    """Calls `action`, and on Windows tries again for about a second while it raises PermissionError."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()
