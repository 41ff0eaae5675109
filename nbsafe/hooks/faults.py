"""Keeps a fault in nbsafe from breaking the user's call, in any process.

Every fault is logged to the `nbsafe` logger, at the debug level. One that may change a result is also shown, as NB308.
The imports are inside the functions because each worker loads this module as it starts, and few ever have a fault.
"""

from __future__ import annotations

import os
from types import TracebackType

# The environment variable that names a file for the faults of every process. The tests set it, and fail on any.
FAULT_LOG = "NBSAFE_FAULT_LOG"


def log_fault(doing: str, error: BaseException | None = None) -> None:
    """Records `error`, or else the exception being handled. `doing` completes "nbsafe failed while"."""
    import logging

    logging.getLogger("nbsafe").debug("nbsafe failed while %s", doing, exc_info=error or True)
    if path := os.environ.get(FAULT_LOG):
        import contextlib
        import traceback

        details = "".join(traceback.format_exception(error)) if error else traceback.format_exc()
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(f"nbsafe failed while {doing}\n{details}\n")


class surviving:
    """A context manager that logs an exception from its block, and goes on after it. An interrupt passes through.

    If the fault may change a result, give `risk`: it says how, and the user is told.
    """

    __slots__ = ("_doing", "_risk")

    def __init__(self, doing: str, risk: str = "") -> None:
        self._doing, self._risk = doing, risk

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        log_fault(self._doing, error)
        if self._risk:
            from nbsafe.diagnostics import notices

            notices.fault(self._doing, self._risk, error)
        return True
