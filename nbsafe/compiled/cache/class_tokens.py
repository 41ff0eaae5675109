"""Makes machine code refer to the notebook's classes in a way that means the same thing in another process.

    class Overflow(Exception): ...
    @njit
    def check(x):
        if x > 9: raise Overflow

numba compiles in a pickle of `Overflow`, by value, and does the same for an enum or a named tuple. For a jitclass it
compiles in the address of the box class. Another process that loaded such code would raise an exception that
`except Overflow` does not catch, or would crash.

Here the code holds a *token* instead: a short string, which each process gives to its own class. A cache key includes
the tokens along with what they stand for. The code also gets a symbol for each, by which `machine_code` sees what it
holds.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import itertools
import pickle
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from llvmlite import binding, ir
from numba.core import base, pythonapi, serialize, types

from nbsafe.compiled import kinds, numba_types
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.compilations import NotCacheable
from nbsafe.compiled.cache.descriptions import digest
from nbsafe.compiled.cache.extensions import is_core
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.patching import instead, protected
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

# numba starts the symbol for an address with this. Its own cache refuses code that has one, and must refuse ours.
_ADDRESS = "numba.dynamic.globals"
_BOX_SYMBOL = f"{_ADDRESS}.nbsafe.box."  # followed by the token of a jitclass's type
_TOKEN_SYMBOL = f"{_ADDRESS}.nbsafe.token."  # followed by a token that a pickled constant holds
_NO_TOKEN_SYMBOL = "nbsafe.unlinked"  # marks code that holds a notebook's object in numba's own way


class _Tokens(InheritedState):
    """The tokens that this process has given out, and what each stands for. Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}  # by token; machine code is never freed, so neither are these
        self.tokens: dict[int, str] = {}  # by the id of the object


def needs_token(obj: object) -> bool:
    """Whether it is a class that cannot be imported, or numba's type for a jitclass, or a deferred type."""
    if isinstance(obj, types.ClassType | types.DeferredType):
        return True
    return isinstance(obj, type) and not is_core(obj) and not is_importable(obj)


def token_of(obj: Any) -> str:
    """The token for a class, which is chosen at the first call.

    It is a digest of the class's module and name, then a count that tells apart the classes that share both. So it is
    unique in this process, and another process that runs the same cell is likely to choose the same. If that one
    chooses another, its key differs, and it compiles.
    """
    known = _Tokens.here()
    if id(obj) not in known.tokens:
        stem = digest(_where_from(obj))[:16]
        token = next(token for count in itertools.count() if (token := f"{stem}.{count}") not in known.objects)
        known.objects[token], known.tokens[id(obj)] = obj, token
    return known.tokens[id(obj)]


def resolve(token: str) -> Any:
    """This process's class for a token. The pickles in entries and in machine code call this."""
    return _Tokens.here().objects[token]


def _where_from(obj: Any) -> object:
    """The generated module and name of a class."""
    if isinstance(obj, types.DeferredType):
        meaning = numba_types.meaning_of(obj)
        return "deferred", _where_from(meaning.class_type) if hasattr(meaning, "class_type") else None
    if isinstance(obj, types.ClassType):
        obj = kinds.jitclass_of(obj)
    if (found := registry.locate(obj)) is None:
        return None, obj.__qualname__
    definition, _ = found
    return definition.recipe.module, obj.__qualname__


def is_portable(obj: Any) -> bool:
    """Whether a portable cell made this class or function, or the jitclass that has this type."""
    if isinstance(obj, types.ClassType):
        return kinds.is_portable_jitclass(obj)
    return registry.is_portable(obj) or kinds.has_portable_code(obj)


# Pickles that hold tokens


class _TokenPickler(serialize.NumbaPickler):  # type: ignore[misc]
    """Writes `token_for(cls)` in place of each class that needs a token. Refuses any other object of this process."""

    def __init__(self, file: io.BytesIO, token_for: Callable[[Any], str]) -> None:
        super().__init__(file, protocol=4)
        self._token_for = token_for

    def reducer_override(self, obj: Any) -> Any:
        if kinds.kind_of(obj) is Kind.JITCLASS:
            return kinds.jitclass_of, (obj.class_type,)
        if needs_token(obj):
            return resolve, (self._token_for(obj),)
        if isinstance(obj, MethodType) and isinstance(obj.__self__, type):  # such as the one that boxes a structref
            return getattr, (obj.__self__, obj.__name__)
        # These three have a class's address in their names, so they are made again from their parts.
        if isinstance(obj, types.ClassInstanceType):
            return getattr, (obj.class_type, "instance_type")
        if isinstance(obj, types.UnionType):  # every mixed tuple has one
            return types.UnionType, (obj.types,)
        if isinstance(obj, types.StructRef):
            return numba_types.reduce_structref_type(obj)
        is_known_by_address = (
            isinstance(obj, types.Type) and isinstance(obj.key, str) and re.search("#[0-9a-f]{6}", obj.key)
        )
        is_local_function = isinstance(obj, FunctionType) and not is_importable(obj)
        if is_known_by_address or is_local_function or isinstance(obj, serialize.ReduceMixin | types.BaseFunction):
            raise NotCacheable(f"it holds {obj}, an object of this process")
        return super().reducer_override(obj)


def _dumps(obj: object, token_for: Callable[[Any], str]) -> bytes:
    file = io.BytesIO()
    _TokenPickler(file, token_for).dump(obj)
    return file.getvalue()


def dumps(obj: object, tokens: Collection[str]) -> bytes:
    """Pickles part of an entry. `tokens` are those that its key covers."""
    return _dumps(obj, lambda cls: _covered(token_of(cls), tokens))


def _covered(token: str, tokens: Collection[str]) -> str:
    if token not in tokens:
        raise NotCacheable("it holds a class that the key does not cover")
    return token


# Machine code that holds tokens


def check_symbol(name: str, tokens: Collection[str]) -> None:
    """Raises NotCacheable if this symbol shows that the code holds something that another process will not have."""
    if name.startswith((_BOX_SYMBOL, _TOKEN_SYMBOL)):
        _covered(name.removeprefix(_BOX_SYMBOL).removeprefix(_TOKEN_SYMBOL), tokens)
    elif name.startswith((_ADDRESS, _NO_TOKEN_SYMBOL)):
        raise NotCacheable("it holds an object of this process")


def bind_boxes(symbols: list[str]) -> None:
    """Gives each symbol for a box class the address of this process's own, before code that has them is loaded."""
    for name in symbols:
        if name.startswith(_BOX_SYMBOL):
            binding.add_symbol(name, id(numba_types.box_of(resolve(name.removeprefix(_BOX_SYMBOL)))))


def install(patches: Patches) -> None:
    """Hooks the two ways in which numba puts a class into machine code.

    PythonAPI.serialize_object, serialize_uncached   compile in a pickle, as of an exception and its arguments
    BaseContext.add_dynamic_addr                     compiles in an address, as of a jitclass's box class
    """

    def serialize_constant(original: Any, self: Any, obj: object) -> Any:
        with protected("linking a constant"):
            obj = _with_tokens(obj, self.module)
        return original(self, obj)

    for name in ("serialize_object", "serialize_uncached"):
        instead(patches, pythonapi.PythonAPI, name)(serialize_constant)

    @instead(patches, base.BaseContext, "add_dynamic_addr")
    def add_address(original: Any, self: Any, builder: Any, intaddr: int, info: str) -> Any:
        with protected("linking a jitclass"):
            if info == "box_class_instance" and self.allow_dynamic_globals and (symbol := _box_symbol(intaddr)):
                return self.get_c_value(builder, ir.IntType(8), symbol)
        return original(self, builder, intaddr, info)


@dataclass(frozen=True)
class _Constant:
    """Given to numba in place of a constant. It unpickles to that constant, with this process's classes."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def _with_tokens(obj: object, module: Any) -> object:
    """What numba is to compile into `module` for the constant `obj`. Marks the module with what that holds.

    any process could load it      `obj` itself, and no mark
    its classes may have tokens    a `_Constant`, and a mark for each token
    anything else                  `obj` itself, and a mark that keeps the code out of nbsafe's cache
    """
    if isinstance(obj, _Constant):  # `serialize_object` has passed it on to `serialize_uncached`
        return obj
    classes: list[Any] = []

    def collect(cls: object) -> str:
        classes.append(cls)
        return ""

    with surviving("linking a constant"), contextlib.suppress(NotCacheable):
        # A trial, only to find the classes. It gives out no tokens, since those are kept for ever.
        _dumps(obj, collect)
        if not classes:
            return obj
        if _may_use_tokens(classes):
            for cls in classes:
                _mark(module, _TOKEN_SYMBOL + token_of(cls))
            return _Constant(_dumps(obj, token_of))
    _mark(module, _NO_TOKEN_SYMBOL)
    return obj


def _may_use_tokens(classes: list[Any]) -> bool:
    """Whether the code being generated may hold tokens for these classes.

    Yes for portable code, and for other code that portable code may link to later. No for code that numba's own cache
    is to hold: a process that loaded it from there would not have given out the tokens.
    """
    is_for_numba = any(each.for_numba for each in compilations.in_progress())
    return compilations.is_compiling_for_us() or (not is_for_numba and any(map(is_portable, classes)))


def _mark(module: Any, name: str) -> None:
    """Adds a symbol. With common linkage it survives inlining and linking, and so reaches every caller's code."""
    if name not in module.globals:
        mark = ir.GlobalVariable(module, ir.IntType(8), name)
        mark.linkage, mark.initializer = "common", ir.IntType(8)(0)


def _box_symbol(address: int) -> str | None:
    """The symbol for the box class at this address, or None if numba is to compile in the address itself."""
    class_type = ctypes.cast(address, ctypes.py_object).value._numba_type_.class_type
    if not (is_portable(class_type) or any(each.for_us for each in compilations.in_progress())):
        return None
    symbol = _BOX_SYMBOL + token_of(class_type)
    binding.add_symbol(symbol, address)
    return symbol
