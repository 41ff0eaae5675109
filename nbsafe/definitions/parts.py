"""The parts of a definition, and their slots. The kernel and workers both use these to find their way in one.

One statement may make several objects. Each is a *part*: a class, its methods and nested classes, or a wrapper and the
function inside it. A *slot* is a place in a part that the notebook can change afterwards: an attribute, a default or a
closure's cell. A slot is named by a `Step`, such as `("variable", "rate")`, and a part by the `Path` of steps that
leads to it from the definition's object.

    class Model:                     a part, whose path is ()
        rate = 0.1                   its slot ("variable", "rate")
        def fit(self, steps=10):     a part, whose path is (("variable", "fit"),), with the slot ("default", 0)

A worker makes the parts by running the statement. After `Model.rate = 0.2` that is not enough, so the kernel reads the
slot with `slots_of`, and the worker writes it with `set_slot`.

The questions about objects at the top of this file run none of the user's code.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import itertools
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

from nbsafe.definitions import registry
from nbsafe.snapshot.records import Path, Step

ABSENT: Any = object()  # no value, where None would be one
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})

# The kinds of step. Saved files hold these strings.
VARIABLE = "variable"  # an entry of the part's `__dict__`
ATTRIBUTE = "attribute"  # one that is kept elsewhere, such as a function's `__code__`
CELL = "cell"  # by its position in a function's closure
DEFAULT = "default"  # by its position
KEYWORD = "keyword"  # the default of a keyword-only parameter
DISPATCH = "dispatch"  # an implementation of a `functools.singledispatch` function
VIRTUAL = "virtual"  # a class that is registered with an abstract base class
CODE = (ATTRIBUTE, "__code__")

_DATA_PACKAGES = frozenset({"datetime", "decimal", "fractions", "numpy", "pandas", "pathlib", "uuid"})
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
CONTAINERS = (list, tuple, set, frozenset, dict)
_WRAPPER_ATTRIBUTES = {staticmethod: ["__func__"], classmethod: ["__func__"], property: ["fget", "fset", "fdel"]}


def is_instance(obj: object, kinds: Any) -> TypeGuard[Any]:
    """`isinstance` for any of the user's objects. It does not ask for `__class__`, which would wake a lazy proxy."""
    return issubclass(type(obj), kinds)


def own_variables(obj: object) -> Mapping[str, Any]:
    """`vars`, without running any `__getattr__` of the user's. Empty for an object that has no `__dict__`."""
    try:
        variables = (type if is_instance(obj, type) else object).__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return variables if isinstance(variables, Mapping) else {}


def is_importable(obj: Any) -> bool:
    """Whether any process can find this function or class under its own name, without the notebook."""
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", getattr(obj, "__name__", None))
    if not isinstance(module, str) or not isinstance(name, str):
        return False
    if module in ("__main__", "__mp_main__") or module.startswith("nbsafe.cells."):
        return False
    found: object = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, step, None)
    return found is obj


def import_name_of(module: ModuleType) -> str | None:
    """The name by which another process imports this module; None if it is not in `sys.modules`.

    That is not always its `__name__`. For example, `_pydecimal` calls itself "decimal", which is another module.
    """
    variables = own_variables(module)
    for name in (variables.get("__name__"), getattr(variables.get("__spec__"), "name", None)):
        if isinstance(name, str) and sys.modules.get(name) is module:
            return name
    return next((name for name, each in list(sys.modules.items()) if each is module), None)


def is_lazy_import(obj: object) -> TypeGuard[Any]:
    """Whether it is what Python 3.15's `lazy import` binds, until the name is first used."""
    return type(obj) is _LAZY_IMPORT


def is_notebook_function(obj: object) -> bool:
    """Whether it is a function whose globals are a notebook's, marked or not."""
    return type(obj) is FunctionType and registry.owner_of(obj.__globals__) is not None


def is_generated(function: FunctionType) -> bool:
    """Whether a library wrote it, as `dataclass` writes an `__init__`, though it runs in the notebook's namespace."""
    return function.__code__.co_filename == "<string>"


def is_code(obj: object) -> bool:
    """Whether it is a module, function or class, or a portable definition of any type, as opposed to data."""
    is_routine = type(obj).__name__ in ("function", "builtin_function_or_method", "ufunc", "_ArrayFunctionDispatcher")
    return is_routine or issubclass(type(obj), ModuleType | type) or registry.is_portable(obj)


def is_plain_data(value: Any, depth: int = 0) -> bool:
    """Whether it looks like numbers, text, arrays or tables, judged from the first items of each container."""
    kind = type(value)
    if kind in CONTAINERS:
        items = itertools.chain.from_iterable(value.items()) if kind is dict else value
        return depth < 6 and all(is_plain_data(item, depth + 1) for item in itertools.islice(items, 200))
    is_library_data = str(kind.__module__).partition(".")[0] in _DATA_PACKAGES and not callable(value)
    return kind in ATOMS or kind is bytearray or is_library_data


def find_parts(root: object, given: Collection[int]) -> dict[Path, Any]:
    """The parts under a definition's object, by path and nearest first. Empty if the statement did not make the object.

    `given` holds the ids of the objects that the statement was handed, and so did not make. Nor did it make anything
    that can be imported, or that is portable already.
    """

    def is_foreign(obj: Any) -> bool:
        if type(obj) in ATOMS or id(obj) in given or registry.is_portable(obj):
            return True
        return (is_instance(obj, FunctionType | type) or "__qualname__" in own_variables(obj)) and is_importable(obj)

    parts: dict[Path, Any] = {}
    seen = set()
    pending: list[tuple[Path, Any]] = [((), root)]
    for path, obj in pending:  # the list grows as it is read
        if id(obj) not in seen and not is_foreign(obj):
            seen.add(id(obj))
            parts[path] = obj
            pending += [((*path, step), child) for step, child in _children(obj)]
    return parts


def _children(obj: Any) -> Iterator[tuple[Step, Any]]:
    """What a part holds that may be a part too."""
    for kind, names in _WRAPPER_ATTRIBUTES.items():
        if is_instance(obj, kind):
            yield from (((ATTRIBUTE, name), getattr(obj, name)) for name in names)
    if is_instance(obj, enum.EnumMeta):
        members: Mapping[str, Any] = obj.__members__
        yield from (((ATTRIBUTE, name), member) for name, member in members.items())
    for step, child in slots_of(obj):
        how, name = step
        # A class counts only if it was defined in this one's body. A method or a wrapped function counts whoever wrote
        # it. Anything else must be a function of the notebook's, or a wrapper.
        if is_instance(child, type):
            is_part = is_instance(obj, type) and child.__qualname__ == f"{obj.__qualname__}.{name}"
        elif how == VARIABLE and (is_instance(obj, type) or name == "__wrapped__"):
            is_part = is_instance(child, (FunctionType, *_WRAPPER_ATTRIBUTES)) or _wraps_function(child)
        else:
            is_part = is_notebook_function(child) or "__wrapped__" in own_variables(child)
        if is_part:
            yield step, child


def _wraps_function(obj: object) -> bool:
    """Whether it is a decorator's wrapper: one with `__wrapped__`, or with a function of the notebook's as `func`."""
    variables = own_variables(obj)
    return "__wrapped__" in variables or is_notebook_function(variables.get("func"))  # cached_property


def slots_of(part: Any) -> Iterator[tuple[Step, Any]]:
    """Each of the part's slots, with its value.

    Any part has the entries of its `__dict__`, and an abstract base class has its virtual subclasses. A function also
    has its code, name, docstring, defaults and closure, and a `singledispatch` function has its implementations.
    """
    variables = own_variables(part)
    for name, value in list(variables.items()):
        yield (VARIABLE, name), value
    for kind in registered_with(part):
        name = f"{kind.__module__}.{kind.__qualname__}" if is_importable(kind) else kind.__qualname__
        yield (VIRTUAL, name), kind
    if type(part) is not FunctionType:
        return
    for name in ("__code__", "__defaults__", "__doc__", "__name__"):
        yield (ATTRIBUTE, name), getattr(part, name)
    for index, value in enumerate(part.__defaults__ or ()):
        yield (DEFAULT, index), value
    for name, value in (part.__kwdefaults__ or {}).items():
        yield (KEYWORD, name), value
    for index, (name, cell) in enumerate(zip(part.__code__.co_freevars, part.__closure__ or (), strict=True)):
        with contextlib.suppress(ValueError):  # an empty cell
            if name not in ("__class__", "__classdict__"):  # the class, and its own namespace
                yield (CELL, index), cell.cell_contents
    if "register" in variables and "dispatch" in variables:  # functools.singledispatch
        for kind, implementation in list(variables.get("registry", {}).items()):
            yield (DISPATCH, f"{kind.__module__}.{kind.__qualname__}"), implementation


def registered_with(part: object) -> list[type]:
    """The virtual subclasses of an abstract base class. Python lists them only through a private function."""
    dump = getattr(abc, "_get_dump", None)
    if dump is None or not issubclass(type(part), abc.ABCMeta) or "_abc_impl" not in own_variables(part):
        return []
    kinds = [kind for reference in dump(part)[0] if (kind := reference()) is not None]
    return sorted(kinds, key=lambda kind: kind.__qualname__)


def value_to_send(part: Any, step: Step, value: object) -> object:
    """A slot's value in the form that `set_slot` needs in a worker.

    That is the value itself, except that a `singledispatch` implementation is paired with the types that it serves.
    """
    how, _ = step
    if how != DISPATCH:
        return value
    return value, [kind for kind, implementation in part.registry.items() if implementation is value]


def set_slot(part: Any, step: Step, value: Any) -> None:
    """Gives a slot the kernel's value, or deletes it if that is ABSENT."""
    how, which = step
    if how == ATTRIBUTE:
        setattr(part, which, value)
    elif how == VARIABLE and isinstance(part, type):
        _set_class_variable(part, which, value)
    elif how in (VARIABLE, KEYWORD):
        if how == KEYWORD and part.__kwdefaults__ is None:
            part.__kwdefaults__ = {}
        table = vars(part) if how == VARIABLE else part.__kwdefaults__
        if value is ABSENT:
            table.pop(which, None)
        else:
            table[which] = value
    elif value is ABSENT:
        return
    elif how == VIRTUAL:
        abc.ABCMeta.register(part, value)
    elif how == CELL:
        part.__closure__[which].cell_contents = value
    elif how == DEFAULT:
        defaults = part.__defaults__ or ()
        part.__defaults__ = (*defaults[:which], value, *defaults[which + 1 :])
    else:
        implementation, kinds = value
        for kind in kinds:
            part.register(kind, implementation)


def _set_class_variable(cls: type, name: str, value: object) -> None:
    """Sets a class attribute, or deletes it. It leaves an equal value alone, since some cannot be set twice."""
    present = vars(cls).get(name, ABSENT)
    if present is value or (type(value) in ATOMS and type(present) is type(value) and repr(present) == repr(value)):
        return
    if value is ABSENT:
        delattr(cls, name)
        return
    if not force_attribute(cls, name, value) and present != value:  # it is final, like a ctypes structure's `_fields_`
        raise AttributeError(f"{cls.__qualname__}.{name} cannot be given the notebook's value")


def force_attribute(obj: Any, name: str, value: object) -> bool:
    """Sets an attribute, past any metaclass that forbids or watches changes. False if nothing works."""
    for assign in (type.__setattr__, setattr):
        with contextlib.suppress(Exception):
            assign(obj, name, value)
            return True
    return False


def label_of(path: Path, step: Step) -> str:
    """The way to a slot as Python would spell it, such as `.step.__defaults__[0]`."""
    spellings = {CELL: ".__closure__[{}]", DEFAULT: ".__defaults__[{}]", KEYWORD: ".__kwdefaults__[{!r}]"}
    spellings[VIRTUAL] = ".register({})"
    return "".join(spellings.get(how, ".{}").format(which) for how, which in (*path, step))
