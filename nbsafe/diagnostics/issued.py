"""The diagnostics that this process has shown. A saved output is untrusted, so a fix is confirmed here first."""

from __future__ import annotations

from collections import deque
from typing import Any

from nbsafe.diagnostics.forms import as_json
from nbsafe.diagnostics.model import Diagnostic
from nbsafe.hooks.state import ProcessState

KEPT = 500


class _Issued(ProcessState):
    def __init__(self) -> None:
        self.diagnostics: deque[Diagnostic] = deque(maxlen=KEPT)


def remember(diagnostic: Diagnostic) -> None:
    _Issued.here().diagnostics.append(diagnostic)


def find(identifier: str) -> Diagnostic | None:
    return next((each for each in list(_Issued.here().diagnostics) if each.id == identifier), None)


def lookup(identifier: str) -> dict[str, Any] | None:
    return next((as_json(each) for each in list(_Issued.here().diagnostics) if each.id == identifier), None)


def latest_fix() -> Diagnostic | None:
    """The latest that names something to make portable. A bare `%portable add` takes its `fix.add`."""
    return next((each for each in list(_Issued.here().diagnostics)[::-1] if each.fix and each.fix.add), None)
