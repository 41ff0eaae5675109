"""Two common ways in which an object pickles well and then cannot be rebuilt."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from nbsafe.guard.objects import class_attribute, is_a


def constructor_refuses(obj: object, reduction: tuple[Any, ...]) -> bool:
    """An exception is rebuilt as `cls(*error.args)`, whatever its `__init__` takes."""
    initializer = class_attribute(type(obj), "__init__")
    if not is_a(obj, BaseException) or reduction[0] is not type(obj) or type(initializer) is not FunctionType:
        return False
    try:
        inspect.signature(initializer, follow_wrapped=False).bind(obj, *reduction[1])
    except TypeError:
        return True
    return False


def getattr_breaks_loading(obj: object, reduction: tuple[Any, ...]) -> bool:
    """pickle asks an empty instance for `__setstate__`. A `__getattr__` that reads `self.inner` then recurses."""
    cls = type(obj)
    starts_empty = getattr(reduction[0], "__name__", None) == "__newobj__" and len(reduction) > 2
    if not starts_empty or reduction[2] is None or type(class_attribute(cls, "__getattr__")) is not FunctionType:
        return False
    if class_attribute(cls, "__setstate__") or class_attribute(cls, "__del__"):
        return False
    maker = class_attribute(cls, "__new__")
    if is_a(maker, staticmethod) or any(reduction[3:]):  # pickle would run more of the class's own code first
        return False
    try:
        getattr(maker(*reduction[1]), "__setstate__", None)
    except Exception:
        return True
    return False
