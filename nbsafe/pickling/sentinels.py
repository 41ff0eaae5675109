"""Keeps `MISSING = object()` one object, whether it reaches a worker as a global, a default or an argument."""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from nbsafe.runtime.patches import Patches

patches = Patches()
_by_token: dict[str, object] = {}
_tokens: dict[int, str] = {}


def remember(sentinel: object, token: str) -> None:
    _by_token[_tokens.setdefault(id(sentinel), token)] = sentinel
    if object not in copyreg.dispatch_table:
        patches.set_item(copyreg.dispatch_table, object, reduce_sentinel)


def reduce_sentinel(sentinel: object) -> Any:
    token = _tokens.get(id(sentinel))
    if token is None or sys._getframe(1).f_globals.get("__name__") == "copy":
        return object, ()
    return find, (token,)


def find(token: str) -> object:
    if token not in _by_token:
        remember(object(), token)
    return _by_token[token]
