"""The source of a small value, such as `{"root": pathlib.Path("data"), "loss": huber}`. It runs in any process.

It runs none of the user's code and gives up early on anything large, so a save can try it on every variable. It knows:

- numbers, strings and bytes, and the built-in containers;
- functions, classes and modules that can be imported, or that the written module will have;
- paths, patterns, enum members, partials, dates and a few other small objects of libraries;
- NumPy's numeric scalars, dtypes and small arrays;
- instances of portable classes that are no more than their attributes.

What a function is called in the module is known only as that is written. So an `Expression` has gaps for such names.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import math
import operator
import pathlib
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType, NoneType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.source_text import is_name

_MOST_ITEMS = 500
_DEEPEST = 20
_LARGEST_LITERAL = 10_000  # bytes
_CACHED_FUNCTION = type(functools.cache(print))
# Their objects are small, and pickle as one plain call. Those of the first kind are numbers, whatever the call holds.
_PACKAGES_OF_NUMBERS = ("datetime", "decimal", "fractions")
_PACKAGES_OF_SMALL_OBJECTS = (*_PACKAGES_OF_NUMBERS, "logging", "operator", "types", "typing")
_SMALL_TYPES = ("builtins.range", "builtins.slice", "torch.device", "torch.dtype")
_PICKLING_METHODS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"}


class Import(NamedTuple):
    """Something that an expression gets from another module. With no `name`, it is the module itself."""

    module: str
    name: str = ""


@dataclass
class Expression:
    """How a value can be written. With no `template`, a save leaves it out and an export pickles it."""

    template: str = ""
    named: list[Any] = field(default_factory=list)  # for each gap: an `Import`, or some of the notebook's code
    mutables: dict[int, object] = field(default_factory=dict)  # by id: the objects in it whose identity can matter
    literals: list[Any] = field(default_factory=list)  # the strings and numbers in it
    problem: str = ""  # why an export cannot pickle it either

    def text(self, name_of: Callable[[Any], str]) -> str:
        """Fill the gaps. Each is a position in `named` between NULs, which no `repr` leaves unescaped."""
        return re.sub(r"\0(\d+)\0", lambda gap: name_of(self.named[int(gap[1])]), self.template)


def expression_of(value: object, is_code: Callable[[object], bool]) -> Expression:
    """Give source that makes an equal value, if there is any. `is_code` says what the module will have by name."""
    writer = _ExpressionWriter(is_code)
    try:
        return Expression(writer.write(value), writer.named, writer.mutables, writer.literals)
    except Exception:  # the writer has given up, or a library's reducer has refused
        return Expression()


def reduce_wrapper(obj: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Give the call that wraps a function again, for the wrappers that pickle refuses or would only name."""
    kind = type(obj)
    if kind in (staticmethod, classmethod):
        return kind, (obj.__func__,)
    if kind is property:
        return kind, (obj.fget, obj.fset, obj.fdel, obj.__doc__)
    if kind is _CACHED_FUNCTION and parts.is_notebook_function(obj.__wrapped__):
        return helpers._cached, (obj.__wrapped__, *obj.cache_parameters().values())
    return None


def _require(condition: object) -> None:
    """Give up on the whole value unless the condition holds."""
    if not condition:
        raise ValueError("it has no expression")


def _home_of(obj: object, module: str, name: str) -> Import:
    """Say how any process can import `obj`, or give up. A whole package is preferred to the submodule that has it."""
    package = module.partition(".")[0]
    _require(package not in ("__main__", "__mp_main__", "nbsafe"))
    if vars(sys.modules[package]).get(name) is obj:
        return Import(package, name)
    _require(operator.attrgetter(name)(sys.modules[module]) is obj)
    return Import(module, name)


class _ExpressionWriter:
    """Writes one value, and gathers what it holds on the way. It raises as soon as it meets what it cannot write."""

    def __init__(self, is_code: Callable[[object], bool]) -> None:
        self._is_code = is_code
        self._items = self._depth = 0
        self.named: list[Any] = []
        self.literals: list[Any] = []
        self.mutables: dict[int, object] = {}

    def write(self, value: Any) -> str:
        """Give the template for a value. Each method that it tries gives None for a kind that it does not know."""
        self._items += 1
        self._depth += 1
        _require(self._items <= _MOST_ITEMS and self._depth <= _DEEPEST)
        _require(id(value) not in self.mutables)  # an object that is met twice would become two
        text = self._literal(value) or self._name(value) or self._container(value) or self._object(value)
        self._depth -= 1
        return text

    def _each(self, values: Iterable[object]) -> str:
        return ", ".join([self.write(each) for each in values])

    def _call(self, function: object, /, *arguments: object, **keywords: object) -> str:
        """Write a call of this function or class, with these values as its arguments."""
        _require(all(map(is_name, keywords)))
        texts = [*map(self.write, arguments), *(f"{name}={self.write(each)}" for name, each in keywords.items())]
        return f"{self.write(function)}({', '.join(texts)})"

    def _gap(self, named: object) -> str:
        """Leave a gap for the name of something imported, or of some of the notebook's code."""
        self.named.append(named)
        return f"\0{len(self.named) - 1}\0"

    def _literal(self, value: Any) -> str | None:
        """Write a number, a string or the like, and note it for `constants.py` to judge."""
        if value is None or value is ...:
            return repr(value)
        if type(value) not in (str, bytes, bool, int, float, complex):
            return None
        if type(value) is float and not math.isfinite(value):
            return f"{self.write(float)}('{value}')"
        _require(sys.getsizeof(value) < _LARGEST_LITERAL)
        self.literals.append(value)
        if type(value) is complex:  # its `repr`, read as source, can lose the sign of a zero
            return f"{self.write(complex)}('{value}')"
        return repr(value)

    def _name(self, value: Any) -> str | None:
        """Write what goes by a name: the notebook's code, a module, or a function or class that can be imported."""
        if self._is_code(value):
            return self._gap(value)
        if value is NoneType:
            return self._gap(Import("types", "NoneType"))
        if parts.is_instance(value, ModuleType):
            return self._gap(Import(_home_of(value.__name__, value.__name__, "__name__").module))
        if not parts.is_code(value):
            return None
        module = getattr(value, "__module__", "numpy")  # a ufunc has none before NumPy 2.2
        return self._gap(_home_of(value, module, getattr(value, "__qualname__", value.__name__)))

    def _container(self, value: Any) -> str | None:
        """Write a built-in container. A subclass of one does not count."""
        kind = type(value)
        if kind in (list, dict, set):
            self.mutables[id(value)] = value
        if kind is list:
            return f"[{self._each(value)}]"
        if kind is tuple:
            return f"({self._each(value)}{',' if len(value) == 1 else ''})"
        if kind is dict:
            return "{" + ", ".join(f"{self.write(key)}: {self.write(each)}" for key, each in value.items()) + "}"
        if kind in (set, frozenset):  # sorted, so that every process writes the same text
            return f"{self.write(kind)}([{', '.join(sorted(map(self.write, value)))}])"
        return None

    def _object(self, value: Any) -> str:
        """Write any other object whose kind is known, as a call."""
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if issubclass(kind, enum.Enum):
            _require(value.name in kind.__members__ and is_name(value.name))
            return f"{self.write(kind)}.{value.name}"
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):  # either opens on any system as `Path`
            self.literals += [each for each in value.parts if each != value.root]
            return f"{self.write(pathlib.Path)}({value.as_posix()!r})"
        if kind is re.Pattern:
            return f"{self.write(re.compile)}({self.write(value.pattern)}, {value.flags})"
        if reduced := reduce_wrapper(value):
            return self._call(reduced[0], *reduced[1])
        if package in _PACKAGES_OF_SMALL_OBJECTS or f"{package}.{kind.__name__}" in _SMALL_TYPES:
            return self._as_pickled(value, is_number=package in _PACKAGES_OF_NUMBERS)
        if package == "numpy":
            return self._numpy_object(value)
        if issubclass(kind, tuple) and "_fields" in vars(kind):  # a named tuple
            return f"{self.write(kind)}._make([{self._each(value)}])"

        self.mutables[id(value)] = value
        if kind is object and self._depth == 1:  # a sentinel inside another value would not be the variable's own
            return self._call(object)
        if kind is functools.partial and not vars(value):
            return self._call(kind, value.func, *value.args, **value.keywords)
        # An object of a portable class that is no more than its attributes, such as a dataclass of settings.
        _require(kind is not object)
        _require(
            all(registry.is_portable(base) and _PICKLING_METHODS.isdisjoint(vars(base)) for base in kind.__mro__[:-1])
        )
        return self._call(helpers._instance, kind, **parts.own_variables(value))

    def _as_pickled(self, value: Any, *, is_number: bool) -> str:
        """Write the call that pickle would make, as in `datetime.timedelta(0, 3600, 0)`."""
        reduced: Any = run_reducer(value)
        if isinstance(reduced, str):  # a name in its module, such as `typing.Union` or `torch.float32`
            return self._gap(_home_of(value, getattr(value, "__module__", type(value).__module__), reduced))
        function, arguments, *state = reduced
        _require(all(each is None for each in state))
        count, text = len(self.literals), self._call(function, *arguments)
        if is_number:  # the parts of a date or a `Decimal` count as one computed number
            self.literals[count:] = [math.nan]
        return text

    def _numpy_object(self, value: Any) -> str:
        """Write a numeric dtype, scalar or small array."""
        numpy = sys.modules["numpy"]
        dtype = value if isinstance(value, numpy.dtype) else value.dtype
        _require(dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative)
        if value is dtype:
            return self._call(numpy.dtype, dtype.type)
        if isinstance(value, numpy.generic):
            return self._call(dtype.type, value.item())
        _require(type(value) is numpy.ndarray and 0 < value.size <= _MOST_ITEMS and value.flags.c_contiguous)
        self.mutables[id(value)] = value
        return self._call(numpy.array, value.tolist(), dtype.type)


def run_reducer(obj: Any) -> Any:
    """Run the reducer that pickle would: the one in `copyreg`, as for `int | None`, or else the object's own."""
    reducer = copyreg.dispatch_table.get(type(obj))
    return reducer(obj) if reducer else obj.__reduce_ex__(5)
