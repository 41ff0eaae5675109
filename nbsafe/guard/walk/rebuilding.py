"""The common ways in which an object pickles well and then cannot be rebuilt.

Nothing is really unpickled: that would run the user's `__init__` and `__setstate__` in the kernel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbsafe.guard.objects import class_attribute, is_a
from nbsafe.guard.walk.paths import ObjectPath


def refusing_constructor(obj: object, reduction: tuple[Any, ...]) -> str | None:
    """The method, `__new__` or `__init__`, that does not take what pickle will give it.

    An exception is rebuilt as `cls(*error.args)`, a `defaultdict` as `cls(factory)`, most others as `cls.__new__(cls)`.
    """
    cls, (maker, arguments, *_) = type(obj), reduction
    if _starts_empty(reduction):
        names, arguments = ["__new__"], arguments[1:]
    elif maker is cls and class_attribute(type(cls), "__call__") is vars(type)["__call__"]:
        names = ["__new__", "__init__"]
    else:
        return None
    for name in names:
        method = class_attribute(cls, name)
        method = method.__func__ if type(method) is staticmethod else method
        if type(method) is FunctionType and not _takes(method, 1 + len(arguments)):
            return name
    return None


def _takes(function: FunctionType, count: int) -> bool:
    """Whether the function can be called with this many positional arguments.

    `inspect.signature` would not do: it takes a default of `Parameter.empty` for none, and trusts `__signature__`.
    """
    code = function.__code__
    fewest = code.co_argcount - len(function.__defaults__ or ())
    has_room = count <= code.co_argcount or bool(code.co_flags & inspect.CO_VARARGS)
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return fewest <= count and has_room and set(keywords).issubset(function.__kwdefaults__ or ())


def own_loader(cls: type) -> str | None:
    """The method by which the class takes charge of its loading. What that will do cannot be foreseen."""
    methods = ("__setstate__", "__reduce__", "__reduce_ex__")
    return next((name for name in methods if type(class_attribute(cls, name)) is FunctionType), None)


def getattr_breaks_loading(obj: object, reduction: tuple[Any, ...]) -> bool:
    """Whether its `__getattr__` fails when pickle asks an empty instance for `__setstate__`.

    The usual one is `return getattr(self.inner, name)`, which recurses for ever while there is no `inner`.
    """
    cls = type(obj)
    if type(class_attribute(cls, "__getattr__")) is not FunctionType or class_attribute(cls, "__setstate__"):
        return False
    _, _, state, *items = (*reduction, None)
    if state is None or any(items):
        return False
    return _fails_when_empty(obj, reduction, lambda empty: getattr(empty, "__setstate__", None))


def hash_breaks_loading(path: ObjectPath, reduction: tuple[Any, ...]) -> bool:
    """Whether an object that is inside a set or dict of its own fails to be hashed while it is still empty."""
    obj = path.obj
    is_inside_itself = sum(step.obj is obj for step in path.upwards()) > 1
    return is_inside_itself and _fails_when_empty(obj, reduction, hash)


def _starts_empty(reduction: tuple[Any, ...]) -> bool:
    return getattr(reduction[0], "__name__", None) == "__newobj__"


def _fails_when_empty(obj: object, reduction: tuple[Any, ...], action: Callable[[object], object]) -> bool:
    """Tries `action` on an empty instance, such as pickle starts from."""
    maker = class_attribute(type(obj), "__new__")
    if not _starts_empty(reduction) or is_a(maker, staticmethod) or class_attribute(type(obj), "__del__"):
        return False  # making an empty one would run more of the class's own code
    try:
        action(maker(*reduction[1]))
    except Exception:
        return True
    return False
