"""The tag: a `__module__` that pickles as a call, and so lets any pickler carry a definition.

Pickle saves a function or class as its module and name. From protocol 4 it saves the module's name as an object, which
may reduce to a call. When it is loaded, that call returns the name of a module that has the definition. What else the
call does depends on what the pickle is for; `snapshot/pickling/references.py` decides.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, SupportsIndex

from nbsafe.definitions.registry import Definition
from nbsafe.hooks import upcalls
from nbsafe.snapshot.records import Path

TagReducer = Callable[["ModuleTag"], tuple[Any, ...]]
_reducer: ContextVar[TagReducer | None] = ContextVar("nbsafe_tag_reducer", default=None)


class ModuleTag(str):
    """The `__module__` of one part of a definition: a string that names its generated module, and pickles as a call.

    It keeps the definition alive for as long as that part lives. A copy of it is a plain string.
    """

    definition: Definition
    path: Path

    def __new__(cls, definition: Definition | str, path: Path = ()) -> ModuleTag:
        if isinstance(definition, str):  # code that rebuilds a string as `type(text)(other)`
            return str(definition)  # type: ignore[return-value]
        tag = super().__new__(cls, definition.module_of(path))
        tag.definition, tag.path = definition, path
        return tag

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if (reducer := _reducer.get()) is not None:
            with reducing_tags(None):
                return reducer(self)
        if int(protocol) < 4:  # only as data: these protocols write a module's name as text
            return str, (str(self),)
        reduced: tuple[Any, ...] = upcalls.reduce_name(self.definition, self.path)
        return reduced

    def __copy__(self) -> str:
        return str(self)

    def __deepcopy__(self, memo: object) -> str:
        return str(self)


@contextlib.contextmanager
def reducing_tags(reducer: TagReducer | None) -> Iterator[None]:
    """Let an adapter say what a tag stands for in this block, for a library with its own rules for `__main__`."""
    token = _reducer.set(reducer)
    try:
        yield
    finally:
        _reducer.reset(token)


def is_redirected() -> bool:
    """Whether this code is running inside `reducing_tags`, so that an adapter decides what a tag pickles as."""
    return _reducer.get() is not None
