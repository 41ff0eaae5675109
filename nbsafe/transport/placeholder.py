"""Stand-ins for what could not travel. They explain themselves when used, so the task fails and the worker lives."""

from __future__ import annotations

from typing import Any, NoReturn

from nbsafe.transport.errors import NotPortableError

_OPERATORS = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_PROTOCOLS = [
    *("call", "enter", "exit", "aenter", "aexit", "await", "iter", "next", "aiter", "len", "bool", "contains"),
    *("getitem", "setitem", "delitem", "setattr", "str", "format", "fspath", "int", "float", "index", "array"),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"),
    *_OPERATORS,
    *(f"r{operator}" for operator in _OPERATORS),
]


class Placeholder:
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


for _protocol in _PROTOCOLS:
    setattr(Placeholder, f"__{_protocol}__", Placeholder._refuse)


class BrokenNamespace(dict[str, Any]):
    def __init__(self, problem: str) -> None:
        self.problem = problem

    def __missing__(self, name: str) -> Placeholder:
        return Placeholder(self.problem)


def broken_class(name: str, problem: str) -> type:
    """A class whose instances can be unpickled, whatever their state, but not used."""

    def ignore(*args: object, **kwargs: object) -> None:
        pass

    class Broken(type):
        def __getattr__(cls, attribute: str) -> Placeholder:  # an enum's member, or a class method
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return Placeholder(problem)

        def __call__(cls, *args: object, **kwargs: object) -> Placeholder:
            return Placeholder(problem)

    members = dict.fromkeys(("__setstate__", "__setitem__", "append", "extend"), ignore)
    return Broken(
        name, (Placeholder,), {**members, "_problem": problem, "__new__": lambda c, *a, **k: object.__new__(c)}
    )


def describe_error(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
