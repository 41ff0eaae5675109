"""Keeps `MISSING = object()` one object on its way through a library's pickler, to a worker and back."""

from __future__ import annotations

import copyreg
from typing import Any

from nbsafe.entry_points import entry_point
from nbsafe.hooks import stack
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class Sentinels(InheritedState):
    def __init__(self) -> None:
        self.patches = Patches()
        self.by_token: dict[str, object] = {}
        self.tokens: dict[int, str] = {}


def remember(sentinel: object, name: str) -> None:
    """Its token is `name` if that is free, so that the same notebook gives the same bytes in its next kernel."""
    state = Sentinels.here()
    if id(sentinel) not in state.tokens:
        token = name if name not in state.by_token else f"{name} {len(state.by_token)}"
        state.by_token[token], state.tokens[id(sentinel)] = sentinel, token
    if object not in copyreg.dispatch_table:
        state.patches.set_item(copyreg.dispatch_table, object, reduce_sentinel)


def reduce_sentinel(sentinel: object) -> Any:
    token = Sentinels.here().tokens.get(id(sentinel))
    return (object, ()) if token is None or stack.is_copying() else (find, (token,))


@entry_point
def find(token: str) -> object:
    if token not in Sentinels.here().by_token:
        remember(object(), token)
    return Sentinels.here().by_token[token]
