"""What an object holds, found without running any of its code."""

from __future__ import annotations

import builtins
import enum
import gc
import inspect
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from traitlets.config import Configurable

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable, is_instance, is_notebook_function

# Each of these leads to most of the process, and none takes its contents along to a worker.
_DEAD_ENDS = (ModuleType, CodeType, FrameType, io.IOBase, logging.Logger, threading.Thread, Configurable, str)
_ATOMS = frozenset(map(id, ATOMS))


def contents(root: object, stops_at: Callable[[object], bool] = lambda _: False) -> Iterator[Any]:
    """`root` and all that it holds, nearest first. It yields, but does not look inside, what `stops_at` picks."""
    readers: dict[int, Callable[[Any], Sequence[object]]] = {}  # by the id of a type; there may be a million objects
    seen = {id(root)}
    pending = [root]
    for obj in pending:
        yield obj
        if obj is root or not stops_at(obj):
            reader = readers.get(id(type(obj))) or readers.setdefault(id(type(obj)), _reader_for(obj))
            for child in reader(obj):
                if id(type(child)) not in _ATOMS and id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)


def _reader_for(obj: object) -> Callable[[Any], Sequence[object]]:
    kind, array = type(obj), getattr(sys.modules.get("numpy"), "ndarray", None)
    if issubclass(kind, _DEAD_ENDS):
        return lambda _: ()
    if kind is dict:
        return lambda table: () if "__builtins__" in table or table is vars(builtins) else gc.get_referents(table)
    if array is not None and issubclass(kind, array):
        return lambda each: _in_array(each, array)
    return _in_code if callable(obj) or compiled.describe(obj) else gc.get_referents


def _in_array(obj: Any, array: Any) -> Sequence[object]:
    plain = array.view(obj, array)
    return [type(obj), array.base.__get__(obj), *(plain.ravel().tolist() if plain.dtype == object else ())]


def _in_code(obj: Any) -> Sequence[object]:
    if is_function_or_class(obj) and is_importable(obj):
        return ()
    if compiled.describe(obj):  # numba's own objects all lead to its compiler
        bases = obj.__bases__ if issubclass(type(obj), type) else ()
        return [compiled.defining_object(obj), *compiled.python_functions(obj), *bases]
    return gc.get_referents(obj)


def is_function_or_class(obj: object) -> bool:
    return type(obj) is FunctionType or issubclass(type(obj), type)


def is_notebook_class(obj: Any) -> bool:
    """From a marked cell or an unmarked one."""
    return issubclass(type(obj), type) and str(obj.__module__).startswith(("__main__", "nbsafe.cells."))


def functions_in(obj: object) -> list[FunctionType]:
    """The notebook's functions that make up a definition: itself, its methods, and what its decorators wrapped."""
    name = f"{obj.__qualname__}." if is_notebook_class(obj) else None  # type: ignore[attr-defined]
    own = (obj, *obj.__bases__) if name and compiled.describe(obj) else (obj,)  # type: ignore[attr-defined]

    def is_another_class(each: Any) -> bool:
        if not issubclass(type(each), type) or any(each is cls for cls in own):
            return False
        return not (name and each.__qualname__.startswith(name))

    return [each for each in contents(obj, is_another_class) if is_notebook_function(each)]


def look_up(name: Sequence[str], namespace: Mapping[str, object]) -> Any:
    """The value of a dotted name, or ABSENT. No property or `__getattr__` is called."""
    found = namespace.get(name[0], vars(builtins).get(name[0], ABSENT))
    for attribute in name[1:]:
        if found is not ABSENT:
            found = inspect.getattr_static(found, attribute, ABSENT)
    return found


def package_of(obj: object) -> str:
    """The top-level package that a module, function or class comes from, or else that the object's class does."""
    if is_instance(obj, ModuleType):
        return str(obj.__name__).partition(".")[0]
    is_routine = is_function_or_class(obj) or type(obj).__name__ == "builtin_function_or_method"
    return str(getattr(obj if is_routine else type(obj), "__module__", "")).partition(".")[0]


def is_unchangeable(value: Any) -> bool:
    """By Python's convention, what is hashed by its value never changes."""
    kind: Any = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_unchangeable, value))
    if kind in ATOMS or kind is object or issubclass(kind, enum.Enum):
        return True
    if kind.__hash__ is None or is_notebook_class(kind):
        return False
    return kind.__hash__ is not object.__hash__ or package_of(kind) == "typing"
