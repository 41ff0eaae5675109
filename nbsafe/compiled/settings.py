"""The compile cache's size and off switch.

`%config` sets them in the kernel. They live in an environment variable, so that new workers inherit them.
"""

from __future__ import annotations

import os

DEFAULT_LIMIT_BYTES = 1024 * 2**20
_LIMIT = "NBSAFE_COMPILE_CACHE_BYTES"  # 0 turns the cache off


def configure(enabled: bool, limit_bytes: int) -> None:
    """Sets the cache's size, here and for workers that start later. The default leaves no variable set."""
    limit = max(limit_bytes, 0) if enabled else 0
    if limit == DEFAULT_LIMIT_BYTES:
        os.environ.pop(_LIMIT, None)
    else:
        os.environ[_LIMIT] = str(limit)


def limit_bytes() -> int:
    """How large the cache may grow; 0 if it is off."""
    chosen = os.environ.get(_LIMIT, "")
    return int(chosen) if chosen.isdecimal() else DEFAULT_LIMIT_BYTES
