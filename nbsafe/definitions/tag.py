"""The trick that lets any pickler carry a definition: a `__module__` that pickles as a call.

Pickle saves a function or class as its module and name, and from protocol 4 it saves the module's name as an object.
This one unpickles to a call that makes the definition again and returns the name of a module that has it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, SupportsIndex

from nbsafe.definitions.registry import Definition
from nbsafe.hooks import upcalls
from nbsafe.snapshot.records import Path

# Set by an adapter whose library has its own idea of what a notebook's name means. It may give None, to decline.
tag_reducer: ContextVar[Callable[[ModuleTag], tuple[Any, ...] | None] | None] = ContextVar("nbsafe_tag", default=None)


class ModuleTag(str):
    definition: Definition
    path: Path

    def __new__(cls, definition: Definition | str, path: Path = ()) -> ModuleTag:
        if isinstance(definition, str):  # code that rebuilds a string as `type(text)(other)`
            return str(definition)  # type: ignore[return-value]
        tag = super().__new__(cls, definition.module_of(path))
        tag.definition, tag.path = definition, path
        return tag

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) < 4:
            return str, (str(self),)
        if (reducer := tag_reducer.get()) and (adapted := reducer(self)):
            return adapted
        reduced: tuple[Any, ...] = upcalls.reduce_name(self.definition, self.path)
        return reduced

    def __copy__(self) -> str:
        return str(self)

    def __deepcopy__(self, memo: object) -> str:
        return str(self)
