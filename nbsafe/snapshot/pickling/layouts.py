"""Where the objects of a type keep their state, if all of it can be read in bulk and without running any code."""

from __future__ import annotations

import collections
import copyreg
import struct
import sys
from types import BuiltinFunctionType, CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from nbsafe.definitions.parts import is_instance

PRIMITIVES = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_FROZEN = {
    "builtins": {"range", "NotImplementedType", "method_descriptor", "wrapper_descriptor", "getset_descriptor"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pathlib": {"PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"},
    "re": {"Pattern"},
    "uuid": {"UUID"},
}
_CONTAINERS = (dict, list, tuple, set, frozenset)
_KNOWN: dict[type, type | None] = {
    collections.Counter: dict,
    collections.defaultdict: dict,
    collections.OrderedDict: collections.OrderedDict,
    collections.deque: collections.deque,
    SimpleNamespace: None,
}
_HOOKS = ["__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__", "__getattribute__"]
_HOOKS += ["__iter__", "items"]  # through which pickle reads a list or a dict
_POINTER = struct.calcsize("P")


class Layout(NamedTuple):
    container: Any  # the built-in type whose items it has, if any
    has_variables: bool
    slots: tuple[Any, ...]  # descriptors


def is_frozen(kind: type) -> bool:
    """Whether its objects never change, and hold nothing that does."""
    if kind in PRIMITIVES or kind.__name__ in _FROZEN.get(str(kind.__module__).partition(".")[0], ()):
        return True
    numpy = sys.modules.get("numpy")
    if not hasattr(numpy, "ufunc") or numpy is None:
        return kind is CodeType
    return kind is CodeType or (issubclass(kind, numpy.generic | numpy.dtype) and not issubclass(kind, numpy.void))


def is_imported(obj: Any) -> bool:
    """Whether it is a module, or a built-in function of one, that a worker gets by importing."""
    if type(obj) is BuiltinFunctionType:
        return obj.__self__ is None or isinstance(obj.__self__, ModuleType)
    return is_instance(obj, ModuleType) and getattr(obj, "__name__", None) in sys.modules


def layout_of(kind: type) -> Layout | None:
    """None for a type that has state in C, or its own way of being pickled."""
    if kind in _CONTAINERS:
        return Layout(kind, False, ())
    if kind in copyreg.dispatch_table or issubclass(kind, type):
        return None
    if kind in _KNOWN:
        own = (vars(kind)["default_factory"],) if kind is collections.defaultdict else ()
        return Layout(_KNOWN[kind], kind.__dictoffset__ != 0, own)
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    root = container or object
    hooks = _HOOKS if container else _HOOKS[:-2]
    if any(
        getattr(kind, hook, None) is not getattr(root, hook, None) for hook in hooks if not _is_namedtuples(kind, hook)
    ):
        return None
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    slots = tuple(each for base in bases for each in vars(base).values() if type(each) is MemberDescriptorType)
    size = root.__basicsize__ + _POINTER * len(slots)
    size += _POINTER * (kind.__dictoffset__ > 0) + _POINTER * (kind.__weakrefoffset__ > root.__weakrefoffset__ >= 0)
    readers = [vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)]
    has_own_variables = any(type(each) is not GetSetDescriptorType for each in readers)
    is_written_in_python = all(base.__flags__ & 1 << 9 for base in kind.__mro__ if base not in (root, object))
    if kind.__basicsize__ > size + _POINTER * (container is tuple) or has_own_variables or not is_written_in_python:
        return None
    return Layout(container, kind.__dictoffset__ != 0, slots)


def _is_namedtuples(kind: type, hook: str) -> bool:
    return hook == "__getnewargs__" and getattr(getattr(kind, hook, None), "__module__", None) == "collections"
