"""Lets a portable exception come back from a worker whatever its constructor takes.

    class OverLimit(Exception):
        def __init__(self, value, limit):
            super().__init__(f"{value} is over {limit}")

Pickle makes an exception again by calling `cls(*error.args)`, which here passes one argument where two are needed. That
raises in the pool's result thread, and the pool then waits for ever. So such a class is given a reducer as it is
published, in the kernel and in workers alike.
"""

from __future__ import annotations

import operator
from types import FunctionType, MemberDescriptorType
from typing import Any

from nbsafe.definitions.parts import force_attribute
from nbsafe.entry_points import entry_point
from nbsafe.hooks import upcalls
from nbsafe.on_load import OnLoad

_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into the interpreter


def make_round_trip(cls: Any) -> None:
    """Gives an exception class a reducer that does not call its constructor, if it needs one."""
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        return
    has_own_constructor = isinstance(cls.__init__, FunctionType) or isinstance(cls.__new__, FunctionType)
    has_own_reducer = isinstance(cls.__reduce__, FunctionType) or isinstance(cls.__reduce_ex__, FunctionType)
    if has_own_constructor and not has_own_reducer:
        force_attribute(cls, "__reduce__", _reduce)


def _builtin_base(cls: type) -> Any:
    """The nearest exception class among its bases that is built into the interpreter, such as `ValueError`."""
    return next(base for base in cls.__mro__ if issubclass(base, BaseException) and not base.__flags__ & _HEAP_TYPE)


def _slot_values(error: BaseException) -> dict[str, object]:
    members = [each for base in type(error).__mro__ if "__slots__" in vars(base) for each in vars(base).values()]
    names = [each.__name__ for each in members if type(each) is MemberDescriptorType]
    return {name: getattr(error, name) for name in names if hasattr(error, name)}


@entry_point
def _reduce(error: BaseException) -> tuple[Any, ...]:
    """The `__reduce__` that `make_round_trip` gives: the built-in base's, with `rebuild` in place of the class."""
    _, arguments, *state = _builtin_base(type(error)).__reduce__(error)
    if slots := _slot_values(error):  # the constructor would have filled them; `__setstate__` sets each by name
        state = [dict(*state, **slots)]
    if upcalls.is_for_file():  # a file must open without nbsafe, so the two steps of `rebuild` are spelled out
        base = _builtin_base(type(error))
        made = OnLoad(base.__new__, type(error), *arguments)
        # Loading the pair runs `__new__` and then `__init__`. Its first item is the exception.
        return operator.getitem, ((made, OnLoad(base.__init__, made, *arguments)), 0), *state
    return rebuild, (type(error), arguments), *state


@entry_point
def rebuild(cls: type, arguments: tuple[object, ...]) -> Any:
    """Makes the exception as its built-in base would. Pickle then restores its attributes."""
    base = _builtin_base(cls)
    error = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error
