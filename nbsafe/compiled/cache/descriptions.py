"""Describes code and values as numba's compiler sees them, in terms that mean the same in every process.

A description is made of strings, numbers and tuples, so that `digest` can hash its repr. A pickle would not do: equal
values can pickle differently, and a function or class would go by its name, whatever its code.
"""

from __future__ import annotations

import enum
import functools
import inspect
import os
import random
import struct
import sys
import weakref
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numba import parallel_chunksize
from numba.core import types
from numba.core.datamodel import default_manager
from numba.core.typing import Signature
from numba.np.ufunc.ufuncbuilder import GUFuncBuilder, UFuncBuilder, UFuncDispatcher

from nbsafe.compiled import kinds, numba_types
from nbsafe.compiled.cache.extensions import CORE_PACKAGES, is_core
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions.parts import is_importable
from nbsafe.definitions.source.bytecode import Lookup, global_use, lookups_of

_LARGEST_FROZEN_ARRAY = 10**6  # bytes; numba compiles in the address of a larger one, not its content
_MOST_ITEMS = 100_000  # in one value; beyond that, describing would take about as long as compiling
_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_UFUNC_PARTS = (UFuncDispatcher, UFuncBuilder, GUFuncBuilder)
# An overload or intrinsic that calls one of these while it compiles depends on something that cannot be seen.
_IMPURE = {"__import__", "eval", "exec", "fromfile", "genfromtxt", "globals", "input", "load", "loadtxt", "open"}


def digest(*parts: object) -> str:
    """Hashes the parts by their reprs, which must say all there is to say about them, and hold no address."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def file_stamp(path: Any) -> object:
    """A file's path, time and size, which stand for its content. None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return path, status.st_mtime_ns, status.st_size


# Code


class CodeSummary(NamedTuple):
    digest: str  # the same wherever in a file the function stands
    lookups: tuple[Lookup, ...]  # the globals and closure variables that it reads
    imports: frozenset[str]  # the packages that it imports from


@functools.lru_cache(maxsize=2048)
def read_code(code: CodeType) -> CodeSummary:
    """Digests a code object, and lists what it reads and imports.

    The digest leaves out the file's name, and counts lines from the function's first. So it is the same in the next
    kernel, and after the function has moved within its cell.
    """
    code_digest = digest(
        code.co_name,
        code.co_code,
        [(start, line and line - code.co_firstlineno) for start, _, line in code.co_lines()],
        getattr(code, "co_exceptiontable", b""),  # from Python 3.11
        [_constant(constant) for constant in code.co_consts],
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _MEANINGFUL_FLAGS),
    )
    imports = frozenset(name.partition(".")[0] for name in global_use(code).imports)
    return CodeSummary(code_digest, lookups_of(code), imports)


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return ["code", read_code(value).digest]
    if isinstance(value, frozenset):  # its order changes with the process's hash seed
        return ["frozenset", sorted(map(ascii, value))]
    return value


# Values


class ValueDescriber:
    """Describes one value. Each function or class in it is handed to `refer`, whose answer stands in its place.

    What it does not know, it reports in `doubt`, and that is then not cached.
    """

    def __init__(self, refer: Callable[[Any], object]) -> None:
        self._refer = refer
        self._items = 0
        self.doubt: str | None = None  # what could not be described in full
        self.large_arrays: list[weakref.ref[Any]] = []  # those that numba reads by their address, like any strided one

    def describe(self, value: Any) -> object:
        cls = type(value)
        if value is None or value is Ellipsis or cls in (bool, int, str, bytes, range):
            return value
        if cls in (float, complex):  # by their bits, which tell one NaN from another
            return cls.__name__, struct.pack("dd", value.real, value.imag)
        if cls is tuple or cls is list:  # the commonest, ahead of the slower tests
            return self._collection(value)
        if issubclass(cls, enum.Enum):
            return "member", self.describe(cls), value.name
        if issubclass(cls, tuple | list | set | frozenset | dict | MappingProxyType):
            return self._collection(value)
        if issubclass(cls, np.ndarray | np.generic | np.dtype):
            return self._numpy(value)
        if issubclass(cls, types.Type):
            return self._type(value)
        if cls is slice:
            return "slice", self.describe((value.start, value.stop, value.step))
        if cls is Signature:
            return "signature", self.describe((value.return_type, value.args))
        if cls.__module__ == "numba.core.cpu_options":  # the values of flags such as `fastmath`
            names = getattr(cls, "__slots__", None) or vars(value)
            return cls.__name__, self.describe({name: getattr(value, name) for name in names})
        return self._named(value)

    def _unknown(self, value: object) -> object:
        """Gives up on a value: sets `doubt`, and describes it by the name of its class alone."""
        self.doubt = f"it reaches a {type(value).__name__}"
        return "unknown", type(value).__name__

    def _collection(self, value: Any) -> object:
        self._items += len(value)
        if self._items > _MOST_ITEMS:
            return self._unknown(value)
        if type(value) in (tuple, list):  # nearly all, at every check before a call
            return ("builtins", type(value).__name__), list(map(self.describe, value))
        items = [self.describe(item) for item in (value.items() if isinstance(value, Mapping) else value)]
        if isinstance(value, set | frozenset):
            items.sort(key=ascii)
        return self._class(type(value)), items

    def _numpy(self, value: Any) -> object:
        """Describes a dtype, a scalar or an array.

        numba copies a small contiguous array into the machine code, so its content counts. For any other it compiles
        in the address, which is of no use to another process.
        """
        if isinstance(value, np.dtype):
            return "dtype", repr(value), value.str
        masked_array = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # NumPy imports it only if asked
        if value.dtype.hasobject or isinstance(value, masked_array):
            return self._unknown(value)
        if isinstance(value, np.generic):
            return "scalar", self._numpy(value.dtype), value.tobytes()
        order = (value.flags.c_contiguous, value.flags.f_contiguous)
        if value.nbytes > _LARGEST_FROZEN_ARRAY or not any(order):
            self.doubt = "it reads an array by its address"
            self.large_arrays.append(weakref.ref(value))
            return "large array", self._numpy(value.dtype), value.shape, value.strides
        return "array", self._numpy(value.dtype), value.shape, order, xxhash.xxh3_128_digest(value.tobytes("A"))

    def _type(self, typ: Any) -> object:
        """Describes one of numba's types by what it is compared by.

        Its name will not do: those of jitclasses and deferred types hold an address, and leave out the methods.
        """
        if isinstance(typ, types.ClassType | types.DeferredType):
            return self._refer(typ)
        if isinstance(typ, types.ClassInstanceType):
            identity = typ.class_type
        elif isinstance(typ, types.StructRef):
            identity = list(numba_types.fields_of(typ).items())
        elif isinstance(typ, types.Omitted):
            identity = typ.value
        elif isinstance(typ, types.Dispatcher):
            identity = typ.dispatcher
        elif isinstance(typ, types.Function):
            identity = typ.typing_key
        elif isinstance(typ, types.FunctionType):
            identity = typ.signature
        elif is_core(type(typ)):
            identity = typ.key
        else:  # an extension's own type, whose `key` may leave something out
            identity = numba_types.attributes_of(typ)
        return "type", self._class(type(typ)), self.describe(identity)

    def _class(self, cls: type) -> object:
        """Describes a class as `describe` does, but more quickly for the few that every signature is made of."""
        is_usual = cls is dict or cls.__module__.startswith("numba.core.types.")
        return (is_usual and _name_of_usual_class(cls)) or self.describe(cls)

    def _named(self, value: Any) -> object:
        """Describes anything that is not data: a function, a class, a module or one of numba's wrappers."""
        kind = kinds.kind_of(value)
        if kind is Kind.JITCLASS:
            return self._refer(value.class_type)
        if kind is Kind.PARALLEL_UFUNC:
            return self._refer(kinds.builder_of(value))
        if kinds.function_of(value) is not None or issubclass(type(value), _UFUNC_PARTS):
            return self._refer(value)
        if (name := _core_name(value)) is not None:
            if name[-1] in _IMPURE:
                self.doubt = f"it uses {name[-1]}"
            return name
        if value is parallel_chunksize or value is default_manager:  # the models in that one count as extensions
            return "numba's", type(value).__name__
        if issubclass(type(value), FunctionType | type):
            return self._refer(value)
        if type(value) is MethodType and isinstance(value.__self__, type):
            return "method", self.describe(value.__self__), self.describe(value.__func__)
        if (cfunc := kinds.cfunc_behind(value)) is not None:
            return "pointer", self.describe(cfunc)
        return self._unknown(value)


@functools.lru_cache(maxsize=256)
def _name_of_usual_class(cls: type) -> tuple[str, ...] | None:
    return _core_name(cls)


def _core_name(value: Any) -> tuple[str, ...] | None:
    """The name of a module, class or function of Python, NumPy or numba, if the name says what it does; else None."""
    cls = type(value)
    if issubclass(cls, ModuleType):
        return ("module", value.__name__) if value.__name__.partition(".")[0] in CORE_PACKAGES else None
    if cls is np.ufunc:
        name = value.__name__
        return ("numpy", name) if vars(np).get(name) is value else None
    is_routine = issubclass(cls, type) or cls.__name__ == "cython_function_or_method"  # as `np.random.seed` is
    if not is_routine and not is_core(cls):
        return None
    owner = getattr(value, "__self__", None) if cls in (BuiltinFunctionType, MappingProxyType, MethodType) else None
    if type(owner) in (random.Random, np.random.RandomState):  # compiled code has its own generator
        return type(owner).__name__, str(getattr(value, "__name__", ""))
    if not is_core(value):
        return None
    if is_importable(value) or (issubclass(cls, type) and "<locals>" not in value.__qualname__):
        return value.__module__, getattr(value, "__qualname__", value.__name__)
    return None
