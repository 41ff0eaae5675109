"""The source of a small value, such as `{"root": pathlib.Path("data"), "loss": huber}`.

It runs none of the user's code and gives up early on anything large, so a save can try it on every variable. It knows:

- numbers, strings and bytes, and the built-in containers;
- functions, classes and modules that can be imported, or that the written module will have;
- paths, patterns, ranges, enum members, partials, dates, decimals and a few other small objects of libraries;
- NumPy's numeric scalars, dtypes and small arrays;
- instances of portable classes that are no more than their attributes.

What a function is called in the module is known only as that is written. So an `Expression` has gaps for such names.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import math
import pathlib
import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType, NoneType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.imports import home_of
from nbsafe.saved.writer.source_text import is_name

_MOST_ITEMS = 500
_DEEPEST = 20
_LONGEST_TEXT = 10_000
_MOST_BITS = 1000
_CACHED_FUNCTION = type(functools.cache(print))
# Their objects are small and reduce to one plain call. Those of the first kind are numbers, whatever the call holds.
_PACKAGES_OF_NUMBERS = ("datetime", "decimal", "fractions")
_PACKAGES_OF_SMALL_OBJECTS = ("logging", "operator", "types", "typing")
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")


class Import(NamedTuple):
    """Something that an expression gets from another module. With no `name`, it is the module itself."""

    module: str
    name: str = ""


class Expression(NamedTuple):
    """A value's source, with gaps for the names of the functions and classes in it."""

    template: str
    named: list[Any]  # for each gap: an `Import`, or some of the notebook's code
    literals: list[Any]  # the strings and numbers in it
    mutables: dict[int, object]  # by id: the objects in it whose identity can matter

    def text(self, name_of: Callable[[Any], str]) -> str:
        return re.sub(r"\0(\d+)\0", lambda gap: name_of(self.named[int(gap[1])]), self.template)


def expression_of(value: object, is_code: Callable[[object], bool]) -> Expression | None:
    """Give source that makes an equal value, if there is any. `is_code` says what the module will have by name."""
    writer = _ExpressionWriter(is_code)
    try:
        template = writer.write(value)
    except _NoExpression:
        return None
    return Expression(template, writer.named, writer.literals, writer.mutables)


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


class _NoExpression(Exception):
    """Raised at any depth to give up on the whole value."""


class _ExpressionWriter:
    """Writes one value. Each of its private methods knows some kinds of object, and gives None for any other."""

    def __init__(self, is_code: Callable[[object], bool]) -> None:
        self._is_code = is_code
        self._items = self._depth = 0
        self.named: list[Any] = []
        self.literals: list[Any] = []
        self.mutables: dict[int, object] = {}

    def write(self, value: Any) -> str:
        self._items += 1
        self._depth += 1
        if self._items > _MOST_ITEMS or self._depth > _DEEPEST or id(value) in self.mutables:
            raise _NoExpression  # an object that is met twice would become two
        text = self._literal(value) or self._name(value) or self._container(value) or self._object(value)
        self._depth -= 1
        return text

    def _each(self, values: Iterable[object]) -> list[str]:
        return [self.write(each) for each in values]

    def _call(self, function: object, *arguments: str) -> str:
        return f"{self.write(function)}({', '.join(arguments)})"

    def _gap(self, named: object) -> str:
        """Give the mark that `Expression.text` replaces with a name. It is set between NULs, which `repr` escapes."""
        self.named.append(named)
        return f"\0{len(self.named) - 1}\0"

    def _literal(self, value: Any) -> str | None:
        kind = type(value)
        if value is None or value is ... or kind is bool:
            return "..." if value is ... else repr(value)
        if kind is complex:  # its `repr` can lose the sign of a zero
            return self._call(complex, *self._parts_of_number([value.real, value.imag], value))
        if kind is float and not math.isfinite(value):
            return self._call(float, f'"{value}"')
        if kind not in (str, bytes, int, float):
            return None
        if (kind in (str, bytes) and len(value) > _LONGEST_TEXT) or (kind is int and value.bit_length() > _MOST_BITS):
            raise _NoExpression
        self.literals.append(value)
        return repr(value)

    def _name(self, value: Any) -> str | None:
        """Write what goes by a name: the notebook's code, a module, or a function or class that can be imported."""
        if self._is_code(value):
            return self._gap(value)
        if value is NoneType:
            return self._gap(Import("types", "NoneType"))
        if issubclass(type(value), ModuleType):
            is_importable = home_of(value.__name__, value.__name__, "__name__")
            return self._gap(Import(value.__name__)) if is_importable else None
        if not parts.is_code(value):
            return None
        module = getattr(value, "__module__", "numpy")  # a ufunc has none before NumPy 2.2
        home = home_of(value, module, getattr(value, "__qualname__", getattr(value, "__name__", None)))
        return home and self._gap(Import(*home))

    def _container(self, value: Any) -> str | None:
        kind = type(value)
        if kind in (list, dict, set, functools.partial):
            self.mutables[id(value)] = value
        if kind is list:
            return f"[{', '.join(self._each(value))}]"
        if kind is tuple:
            return f"({', '.join(self._each(value))}{',' if len(value) == 1 else ''})"
        if kind is dict:
            return "{" + ", ".join(": ".join(self._each(pair)) for pair in value.items()) + "}"
        if kind in (set, frozenset):
            if not value:
                return self._call(kind)
            display = "{" + ", ".join(sorted(self._each(value))) + "}"
            return display if kind is set else self._call(kind, display)
        if kind is functools.partial and not vars(value) and all(map(is_name, value.keywords)):
            keywords = [f"{name}={self.write(each)}" for name, each in value.keywords.items()]
            return self._call(kind, *self._each([value.func, *value.args]), *keywords)
        return None

    def _object(self, value: Any) -> str:
        """Write any other object whose kind is known. It is the last resort, so it raises `_NoExpression` if not."""
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if kind is object and self._depth == 1:  # a sentinel inside another value would not be the variable's own
            self.mutables[id(value)] = value
            return self._call(object)
        if issubclass(kind, enum.Enum) and value.name in kind.__members__ and is_name(value.name):
            return f"{self.write(kind)}.{value.name}"
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):  # either opens on any system as `Path`
            self.literals += [each for each in value.parts if each != value.root]
            return self._call(pathlib.Path, repr(value.as_posix()))
        if kind is re.Pattern:
            return self._call(re.compile, self.write(value.pattern), repr(value.flags))
        if kind is range:
            return self._call(range, repr(value.start), repr(value.stop), repr(value.step))
        if reduced := reduce_wrapper(value):
            return self._call(reduced[0], *self._each(reduced[1]))
        if package == "numpy":
            return self._numpy_object(value)
        if registry.is_portable(kind):
            return self._instance(value)
        is_torch_setting = package == "torch" and kind.__name__ in ("device", "dtype")
        if package in (*_PACKAGES_OF_NUMBERS, *_PACKAGES_OF_SMALL_OBJECTS) or kind is slice or is_torch_setting:
            return self._reduced(value, is_number=package in _PACKAGES_OF_NUMBERS)
        raise _NoExpression

    def _parts_of_number(self, values: Iterable[object], number: complex = math.nan) -> list[str]:
        """Write the parts of a date, a `Decimal` or the like. They count as one `number`, by default a computed one."""
        count = len(self.literals)
        texts = self._each(values)
        self.literals[count:] = [number]
        return texts

    def _reduced(self, value: Any, *, is_number: bool) -> str:
        """Write the call that pickle would make, as in `datetime.timedelta(0, 3600, 0)`."""
        reducer = copyreg.dispatch_table.get(type(value))  # as for `int | None`
        try:
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            raise _NoExpression from None
        if isinstance(reduced, str):  # a name in its module, such as `typing.Union` or `torch.float32`
            if home := home_of(value, getattr(value, "__module__", type(value).__module__), reduced):
                return self._gap(Import(*home))
            raise _NoExpression
        function, arguments, *state = reduced
        if any(each is not None for each in state):
            raise _NoExpression
        return self._call(function, *(self._parts_of_number(arguments) if is_number else self._each(arguments)))

    def _numpy_object(self, value: Any) -> str:
        """Write a numeric dtype, scalar or small array."""
        numpy = sys.modules["numpy"]
        dtype = value if isinstance(value, numpy.dtype) else getattr(value, "dtype", None)
        if not isinstance(dtype, numpy.dtype) or dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
            raise _NoExpression
        if value is dtype:
            return self._call(numpy.dtype, repr(dtype.name))
        if isinstance(value, numpy.generic):
            return self._call(type(value), self.write(value.item()))
        if type(value) is not numpy.ndarray or not 0 < value.size <= _MOST_ITEMS or not value.flags.c_contiguous:
            raise _NoExpression
        self.mutables[id(value)] = value
        return self._call(numpy.array, self.write(value.tolist()), repr(dtype.name))

    def _instance(self, value: Any) -> str:
        """An object of a portable class that is no more than its attributes, such as a dataclass of settings."""
        kind = type(value)
        if issubclass(kind, tuple) and "_fields" in vars(kind):
            return f"{self.write(kind)}._make([{', '.join(self._each(value))}])"
        classes = kind.__mro__[:-1]
        if not all(map(registry.is_portable, classes)) or any(n in vars(c) for c in classes for n in _PICKLING_METHODS):
            raise _NoExpression
        attributes = parts.own_variables(value)
        if not all(map(is_name, attributes)):
            raise _NoExpression
        self.mutables[id(value)] = value
        keywords = [f"{name}={self.write(each)}" for name, each in attributes.items()]
        return self._call(helpers._instance, self.write(kind), *keywords)
