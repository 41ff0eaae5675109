"""The net for nbsafe's own faults, which must not break the user's call."""

from __future__ import annotations

import os
from types import TracebackType

# Names a file that gets every fault of every process. The tests set it.
FAULT_LOG = "NBSAFE_FAULT_LOG"


def log_fault(doing: str, error: BaseException | None = None) -> None:
    """Records `error`, or else the exception being handled."""
    import logging

    logging.getLogger("nbsafe").debug("nbsafe failed while %s", doing, exc_info=error or True)
    if path := os.environ.get(FAULT_LOG):
        import contextlib
        import traceback

        details = "".join(traceback.format_exception(error)) if error else traceback.format_exc()
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(f"nbsafe failed while {doing}\n{details}\n")


class surviving:
    """Logs an exception from the block, and goes on after it.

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
