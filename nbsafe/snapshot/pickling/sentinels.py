"""Keeps a sentinel one object on its way through a library's pickler, to a worker and back.

    MISSING = object()                            # or `sentinel("MISSING")`, from Python 3.15
    def find(key): return TABLE.get(key, MISSING)
    pool.apply(find, ["x"]) is MISSING            # False if pickle makes a new object at each load

Once a sentinel has travelled in a value, it has a token, and each process keeps one object for each token.
"""

from __future__ import annotations

import builtins
import copyreg
import sys
from typing import Any

from nbsafe.definitions.parts import is_importable
from nbsafe.entry_points import entry_point
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState
from nbsafe.snapshot.pickling import references

NAMED: Any = getattr(builtins, "sentinel", None) if sys.version_info >= (3, 15) else None


class Sentinels(InheritedState):
    """The sentinels that have tokens. A forked child keeps the tables, as it has the same objects.

    They are held for good, so that no other object can take one's id.
    """

    def __init__(self) -> None:
        self.patches = Patches()
        self.by_token: dict[str, object] = {}
        self.tokens: dict[int, str] = {}  # by id


def remember(sentinel: object, name: str) -> str:
    """Give a sentinel a token, unless it has one, and have every pickler ask this module about its type.

    The token is `name` if that is free, so that the same notebook gives the same bytes in its next kernel.
    """
    state = Sentinels.here()
    if id(sentinel) not in state.tokens:
        token = name if name not in state.by_token else f"{name} {len(state.by_token)}"
        state.by_token[token], state.tokens[id(sentinel)] = sentinel, token
    if type(sentinel) not in copyreg.dispatch_table:
        state.patches.set_item(copyreg.dispatch_table, type(sentinel), _reduce)
    return state.tokens[id(sentinel)]


def reduce_named(sentinel: Any) -> tuple[Any, ...] | None:
    """Reduce a built-in `sentinel`, which pickle would look for in the worker's `__main__`. None for a module's."""
    if is_importable(sentinel):
        return None
    return find, (remember(sentinel, sentinel.__name__), sentinel.__name__, repr(sentinel))


def _reduce(sentinel: Any) -> Any:
    """Reduce to the token on the way to another process.

    A file must open without nbsafe, and `copy` uses the same table of reducers as pickle. Both get Python's own way.
    """
    token = Sentinels.here().tokens.get(id(sentinel))
    if token is None or references.is_for_copy_module() or not references.carries_code():
        return sentinel.__reduce_ex__(2)
    return reduce_named(sentinel) if type(sentinel) is NAMED else (find, (token,))


@entry_point
def find(token: str, name: str = "", text: str = "") -> object:
    """Return this process's object for a token. `name` and `text` are those of a built-in `sentinel`."""
    if token not in Sentinels.here().by_token:
        made = NAMED(name, repr=text) if name else object()
        if name:
            made.__module__ = "__main__"
        remember(made, token)
    return Sentinels.here().by_token[token]
