"""The diagnostics that this process has shown. A saved output is untrusted, so a fix is confirmed here first."""

from __future__ import annotations

from collections import deque
from typing import Any

from nbsafe.diagnostics.forms import as_json
from nbsafe.diagnostics.model import Diagnostic

KEPT = 500
_issued: deque[Diagnostic] = deque(maxlen=KEPT)


def remember(diagnostic: Diagnostic) -> None:
    _issued.append(diagnostic)


def lookup(identifier: str) -> dict[str, Any] | None:
    return next((as_json(diagnostic) for diagnostic in list(_issued) if diagnostic.id == identifier), None)
