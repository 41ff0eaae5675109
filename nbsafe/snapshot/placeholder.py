"""Placeholders stand, in a worker, for what could not be sent or could not be made there.

Raising during unpickling is no way to report that: a `Pool`'s worker dies of it, and the pool waits for ever. Nor
should a task fail for a global that it never uses. So a placeholder loads quietly, and raises when it is used.
"""

from __future__ import annotations

from typing import Any, NoReturn

from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError

_OPERATORS = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_PROTOCOLS = [
    *("call", "enter", "exit", "aenter", "aexit", "await", "iter", "next", "aiter", "len", "bool", "contains"),
    *("getitem", "setitem", "delitem", "setattr", "str", "format", "fspath", "int", "float", "index", "array"),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"),
    *_OPERATORS,
    *(f"r{operator}" for operator in _OPERATORS),
]


@entry_point
class Placeholder:
    """Whatever is done with it raises `NotPortableError`, with the reason that the real object is missing."""

    __slots__ = ("_problem",)

    def __init__(self, problem: str) -> None:
        object.__setattr__(self, "_problem", problem)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotPortableError(self._problem)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries probe any object for these
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<not sent: {self._problem}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse()  # as a result it would pass for the real value


# Python looks these up on the type, so `__getattr__` would not be asked.
for _protocol in _PROTOCOLS:
    setattr(Placeholder, f"__{_protocol}__", Placeholder._refuse)


class BrokenNamespace(dict[str, Any]):
    """Stands for the globals of a function that came by value, when its snapshot could not be loaded."""

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def refuse(self) -> NoReturn:
        raise NotPortableError(self.problem)

    def __missing__(self, name: str) -> Placeholder:
        return Placeholder(self.problem)


def broken_class(name: str, problem: str) -> type:
    """Make a stand-in for a class that could not be made here. Its instances can be unpickled, but not used.

    A task's arguments may hold instances of it, with any state. So it accepts all that an unpickler does to a new
    object: `__new__`, `__setstate__`, and adding items. Calling the class gives a placeholder.
    """

    def ignore(*args: object, **kwargs: object) -> None:
        pass

    def look_up(owner: object, attribute: str) -> Placeholder:  # pickle does this for a method or an enum's member
        if attribute.startswith("__") and attribute != "__call__":
            raise AttributeError(attribute)
        return Placeholder(problem)

    metaclass = type("Broken", (type,), {"__getattr__": look_up, "__call__": lambda *a, **k: Placeholder(problem)})
    members: dict[str, Any] = dict.fromkeys(("__setstate__", "__setitem__", "append", "extend"), ignore)
    members.update(_problem=problem, __getattr__=look_up, __new__=lambda cls, *a, **k: object.__new__(cls))
    return metaclass(name, (Placeholder,), members)  # type: ignore[no-any-return]


def describe_error(error: BaseException) -> str:
    """Return an error's type and message. The user's own `__str__` may fail."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
