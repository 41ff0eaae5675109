"""Runs in a pool's workers. Jupyter's stop button signals every one of them, whichever cell it was pressed for.

A busy worker should stop. An idle one would die for nothing, and might leave the lock on its pool's queue held.
"""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any


def spare_while_in(wait: Callable[..., Any]) -> None:
    """Ignores an interrupt that comes while the function `wait` runs. A handler that the user has set is left alone."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not any(each.f_code is wait.__code__ for each, _ in traceback.walk_stack(frame)):
            signal.default_int_handler(number, frame)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
