"""Remembers the latest diagnostics that this process has shown.

A saved output is untrusted, since anyone can edit a notebook's file. So JupyterLab's button sends the kernel a
diagnostic's id, and does only what the diagnostic that is found here says.
"""

from __future__ import annotations

from collections import deque

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.hooks.state import ProcessState

KEPT = 500


class _IssuedDiagnostics(ProcessState):
    def __init__(self) -> None:
        self.diagnostics: deque[Diagnostic] = deque(maxlen=KEPT)


def remember(diagnostic: Diagnostic) -> None:
    _IssuedDiagnostics.here().diagnostics.append(diagnostic)


def find(identifier: str) -> Diagnostic | None:
    """The diagnostic with this id. None if this process did not show it, or has shown `KEPT` others since."""
    return next((each for each in list(_IssuedDiagnostics.here().diagnostics) if each.id == identifier), None)


def latest_fix() -> Diagnostic | None:
    """The latest that names something to make portable. A bare `%portable add` takes its `fix.add`."""
    return next((each for each in list(_IssuedDiagnostics.here().diagnostics)[::-1] if each.fix and each.fix.add), None)
