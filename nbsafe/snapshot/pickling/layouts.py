"""Where the objects of a type keep their state, if all of it can be read in bulk and without running any code.

`contents.py` reads a million lists, dicts or plain instances with a few calls to C. This file tells it which types
allow that, and which need no reading at all because their objects never change.

    class Point:                      a layout: its `__dict__`
        ...
    class Row(list):                  a layout: its items, and its `__dict__`
        ...
    pandas.Series, threading.Lock     none: part of the state is in C, or only a reducer knows it (`states.py`)

It runs wherever values are compared: in the kernel, and in a worker that looks for a task's writes.
"""

from __future__ import annotations

import collections
import copyreg
import os
import struct
import sys
from types import BuiltinFunctionType, CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from nbsafe.definitions.parts import import_name_of, is_instance
from nbsafe.snapshot.records import LOCAL, PLAIN

PRIMITIVES = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
# By package, so that none has to be imported.
_FROZEN = {
    "builtins": {"range", "NotImplementedType", "method_descriptor", "wrapper_descriptor", "getset_descriptor"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pandas": {"Timestamp", "Timedelta", "Period"},
    "pathlib": {"PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"},
    "re": {"Pattern"},
    "uuid": {"UUID"},
}
_CONTAINERS = (dict, list, tuple, set, frozenset)
# These have reducers, which are known to hold just what a layout reads. Each maps to the type that reads its items.
_KNOWN: dict[type, type | None] = {
    collections.Counter: dict,
    collections.defaultdict: dict,
    collections.OrderedDict: collections.OrderedDict,
    collections.deque: collections.deque,
    SimpleNamespace: None,
}
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__", "__getattribute__")
_CONTAINER_HOOKS = (*_HOOKS, "__iter__", "__len__", "items")  # through which pickle, or a check, reads a container
_POINTER = struct.calcsize("P")
_HEAP_TYPE = 1 << 9  # in `__flags__`; every `class` statement makes one


class Layout(NamedTuple):
    """The places in which every object of one type keeps its state: its items, its `__dict__` and its `__slots__`."""

    container: Any  # the built-in type whose items its objects have, if any
    has_variables: bool  # in a `__dict__`
    slots: tuple[Any, ...]  # descriptors
    has_own_reducer: bool = False  # so its pickle may hold more or less than the layout shows


def is_frozen(kind: type) -> bool:
    """Whether its objects never change, and hold nothing that does."""
    if kind in PRIMITIVES or kind is CodeType:
        return True
    if kind.__name__ in _FROZEN.get(str(kind.__module__).partition(".")[0], ()):
        return True
    numpy: Any = sys.modules.get("numpy")
    if not hasattr(numpy, "ufunc"):  # it is missing, or half imported
        return False
    return issubclass(kind, numpy.generic | numpy.dtype) and not issubclass(kind, numpy.void)  # a void is a view


def is_imported(obj: Any) -> bool:
    """Whether it is a module, or a built-in function of one, that a worker gets by importing."""
    if type(obj) is BuiltinFunctionType:
        return obj.__self__ is None or isinstance(obj.__self__, ModuleType)
    return is_instance(obj, ModuleType) and import_name_of(obj) is not None


def layout_for(kind: type, delivery: str) -> Layout | None:
    """Return a type's layout, or None if on this way nbsafe's pickler would not send what that shows."""
    is_sorted = delivery == PLAIN and kind in (set, frozenset)  # see `states.in_repeatable_order`
    is_channel = str(kind.__module__).partition(".")[0] in ("multiprocessing", "multiprocess")
    is_environment = kind is type(os.environ) and delivery in LOCAL  # a worker uses its own
    return None if is_sorted or is_channel or is_environment else layout_of(kind)


def layout_of(kind: type) -> Layout | None:
    """Return None for a type whose objects only a reducer can read, such as one that keeps state in C."""
    if kind in _CONTAINERS:
        return Layout(kind, False, ())
    # `sentinels.py` registers a reducer for `object`, whose instances still hold nothing.
    if (kind in copyreg.dispatch_table and kind is not object) or issubclass(kind, type):
        return None
    has_variables = kind.__dictoffset__ != 0
    if kind in _KNOWN:
        factory = (vars(kind)["default_factory"],) if kind is collections.defaultdict else ()
        return Layout(_KNOWN[kind], has_variables, factory)

    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    slots = tuple(each for base in bases for each in vars(base).values() if type(each) is MemberDescriptorType)
    has_own_reducer = _has_own_reducer(kind, container)
    if _has_hidden_state(kind, container or object, len(slots)) or (container and has_own_reducer):
        return None
    return Layout(container, has_variables, slots, has_own_reducer)


def _has_own_reducer(kind: type, container: type | None) -> bool:
    """Whether the class overrides any method through which pickle reads its objects.

    A named tuple's `__getnewargs__` does not count: it gives only the tuple's items.
    """
    for name in _CONTAINER_HOOKS if container else _HOOKS:
        hook = getattr(kind, name, None)
        is_namedtuples = name == "__getnewargs__" and getattr(hook, "__module__", None) == "collections"
        if hook is not getattr(container or object, name, None) and not is_namedtuples:
            return True
    return False


def _has_hidden_state(kind: type, root: type, slots: int) -> bool:
    """Whether its objects have room for anything but their slots, `__dict__` and weak references.

    This is the test by which `object.__getstate__` refuses to pickle an instance of a class that is written in C.
    """
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > root.__weakrefoffset__ >= 0)
    pointers += root is tuple  # whose `__dict__` lies after its items, at a negative offset
    if kind.__basicsize__ > root.__basicsize__ + _POINTER * pointers:
        return True
    if not all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__ if base not in (root, object)):
        return True
    # A proxy makes `__dict__` a property, to show that of another object.
    descriptors = [vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)]
    return any(type(each) is not GetSetDescriptorType for each in descriptors)
