"""Asks a cluster's workers whether they have an environment variable at the kernel's value. No value travels."""

from __future__ import annotations

import hashlib
import os
from typing import Any

_PATIENCE = 2  # seconds


def workers_have(client: Any, name: str) -> bool | None:
    """None if they cannot be asked now."""
    salt = os.urandom(16)

    def digest() -> bytes:  # it goes by value, as they may not have nbsafe
        return hashlib.sha256(salt + ascii(os.environ.get(name)).encode()).digest()

    try:
        answers = {} if client.asynchronous else client.sync(client._run, digest, callback_timeout=_PATIENCE)
    except Exception:
        return None
    return set(answers.values()) == {digest()} if answers else None
