"""Names that other modules import from here until they have moved to `snapshot/call.py`."""

from types import FunctionType
from typing import Any

from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.snapshot.records import GLOBAL

Carrier = Submission = Work = Any


def globals_read_by(function: FunctionType) -> tuple[str, ...]:
    return tuple(GLOBAL + name for name in usage_of(function.__code__).reads)
