"""How many workers a pool may have at once, where its adapter knows. With one, no two hold a copy of anything."""

from __future__ import annotations

import weakref

from nbsafe.hooks.state import ProcessState


class _Sizes(ProcessState):
    def __init__(self) -> None:
        self.by_pool: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def note(pool: object, size: int) -> None:
    _Sizes.here().by_pool[pool] = size


def of(pool: object | None) -> int | None:
    return None if pool is None else _Sizes.here().by_pool.get(pool)
