"""Describing a value as numba's compiler sees it, in terms that mean the same in every process."""

from __future__ import annotations

import enum
import functools
import random
import struct
import weakref
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash
from numba import parallel_chunksize
from numba.core import types
from numba.core.datamodel import default_manager
from numba.core.typing import Signature
from numba.np.ufunc.ufuncbuilder import GUFuncBuilder, UFuncBuilder, UFuncDispatcher

from nbsafe.compiled import kinds
from nbsafe.compiled.cache.extensions import CORE_PACKAGES, is_core
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions.parts import is_importable

_LARGEST_FROZEN_ARRAY = 10**6  # bytes; numba compiles in the address of a larger one, not its content
_MOST_ITEMS = 100_000
_UFUNC_PARTS = (UFuncDispatcher, UFuncBuilder, GUFuncBuilder)
# An overload or intrinsic that calls one of these while it compiles depends on something that cannot be seen.
_IMPURE = {"__import__", "eval", "exec", "fromfile", "genfromtxt", "globals", "input", "load", "loadtxt", "open"}


class Describer:
    """Describes one value. Functions and classes in it are handed to `refer`, to be described once each."""

    def __init__(self, refer: Callable[[Any], object]) -> None:
        self._refer = refer
        self._items = 0
        self.doubt: str | None = None  # what could not be described in full
        self.live_arrays: list[weakref.ref[Any]] = []

    def describe(self, value: Any) -> object:
        cls = type(value)
        if value is None or value is Ellipsis or cls in (bool, int, str, bytes, range):
            return value
        if cls in (float, complex):
            return cls.__name__, struct.pack("dd", value.real, value.imag)
        if cls is tuple or cls is list:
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
        if cls.__module__ == "numba.core.cpu_options":
            names = getattr(cls, "__slots__", None) or vars(value)
            return cls.__name__, self.describe({name: getattr(value, name) for name in names})
        return self._named(value)

    def _unknown(self, value: object) -> object:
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
        if isinstance(value, np.dtype):
            return "dtype", repr(value), value.str
        if value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
            return self._unknown(value)
        if isinstance(value, np.generic):
            return "scalar", self._numpy(value.dtype), value.tobytes()
        order = (value.flags.c_contiguous, value.flags.f_contiguous)
        if value.nbytes > _LARGEST_FROZEN_ARRAY or not any(order):
            self.doubt = "it reads an array by its address"
            self.live_arrays.append(weakref.ref(value))
            return "live array", self._numpy(value.dtype), value.shape
        return "array", self._numpy(value.dtype), value.shape, order, xxhash.xxh3_128_digest(value.tobytes("A"))

    def _type(self, typ: Any) -> object:
        """Names will not do: those of jitclasses and deferred types hold an address, and leave out the methods."""
        if isinstance(typ, types.ClassType | types.DeferredType):
            return self._refer(typ)
        if isinstance(typ, types.ClassInstanceType):
            identity = typ.class_type
        elif isinstance(typ, types.StructRef):
            identity = typ._fields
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
        else:
            identity = {name: value for name, value in vars(typ).items() if name != "_code"}
        return "type", self._class(type(typ)), self.describe(identity)

    def _class(self, cls: type) -> object:
        """The same as `describe`, and quicker for the few that every signature is made of."""
        is_usual = cls is dict or cls.__module__.startswith("numba.core.types.")
        return (is_usual and _name_of_usual_class(cls)) or self.describe(cls)

    def _named(self, value: Any) -> object:
        kind = kinds.kind_of(value)
        if kind is Kind.JITCLASS:
            return self._refer(value.class_type)
        if kind is Kind.PARALLEL_UFUNC:
            return self._refer(kinds.builder_of(value))
        if kinds.function_of(value) is not None or issubclass(type(value), _UFUNC_PARTS):
            return self._refer(value)
        if (name := core_name(value)) is not None:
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
    return core_name(cls)


def core_name(value: Any) -> tuple[str, ...] | None:
    """The name of a module, class or function of Python, NumPy or numba, where the name says what it does."""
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
