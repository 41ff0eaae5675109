"""Keeps the names in machine code unique among all processes.

numba numbers functions from 1, so two processes would give different closures the same symbol. This must cover all
code: numba's own functions are compiled once in a process, and linked into every caller.
"""

from __future__ import annotations

import itertools
import os
import re

from numba.core import bytecode

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

_LOW_SERIAL = re.compile(r"B\dv\d{1,8}B")


class _Serials(InheritedState):
    """Takes the place of numba's counter."""

    def __init__(self) -> None:
        self.numbas_next = 1  # unless it has compiled something without us
        self.numba_has_counted = False
        self.after_fork()

    def after_fork(self) -> None:
        self._counter = itertools.count(2**62 + int.from_bytes(os.urandom(7), "big"))

    def __next__(self) -> int:
        return next(self._counter)


def may_clash(symbol: str) -> bool:
    """Whether it was named by numba's own counter, while nbsafe was not loaded."""
    return _Serials.here().numba_has_counted and _LOW_SERIAL.search(symbol) is not None


def install(patches: Patches) -> None:
    serials, present = _Serials.here(), next(bytecode.FunctionIdentity._unique_ids)
    serials.numba_has_counted |= present != serials.numbas_next
    serials.numbas_next = present + 1
    patches.set_attribute(bytecode.FunctionIdentity, "_unique_ids", serials)
