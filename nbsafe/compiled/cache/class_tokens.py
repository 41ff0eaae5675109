"""How machine code refers to the notebook's classes, so that it means the same thing in another process.

numba compiles in the address of a jitclass's box class, and a pickle of each exception, enum or named tuple class. A
later kernel that loaded such code would crash, or raise an exception that `except` does not recognise. Here the code
holds a token, which each process gives to its own class. A cache key includes the tokens, along with what they stand
for.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from llvmlite import binding, ir
from numba.core import base, pythonapi, serialize, types

from nbsafe.compiled import kinds, numba_types
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.bytecode import digest
from nbsafe.compiled.cache.extensions import is_core
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

# With this prefix numba's own cache refuses the code, which it could not link in another process.
BOX_SYMBOL = "numba.dynamic.globals.nbsafe.box."
TOKEN_SYMBOL = "numba.dynamic.globals.nbsafe.token."
UNLINKED_SYMBOL = "nbsafe.unlinked"  # marks code that holds a notebook's object in numba's own way


class _Tokens(InheritedState):
    """Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}  # by token; machine code is never freed, so neither are these
        self.tokens: dict[int, str] = {}


class Unlinkable(Exception):
    pass


def needs_token(obj: object) -> bool:
    if isinstance(obj, types.ClassType | types.DeferredType):
        return True
    return isinstance(obj, type) and not is_core(obj) and not is_importable(obj)


def token_of(obj: Any) -> str:
    """Unique in this process. Another process that runs the same cell is likely to choose the same."""
    known = _Tokens.here()
    if id(obj) not in known.tokens:
        stem = digest(_origin(obj))[:16]
        token = next(token for count in itertools.count() if (token := f"{stem}.{count}") not in known.objects)
        known.objects[token], known.tokens[id(obj)] = obj, token
    return known.tokens[id(obj)]


def resolve(token: str) -> Any:
    return _Tokens.here().objects[token]


def _origin(obj: Any) -> object:
    if isinstance(obj, types.DeferredType):
        return "deferred", _origin(obj._define.class_type) if hasattr(obj._define, "class_type") else None
    if isinstance(obj, types.ClassType):
        obj = kinds.jitclass_of(obj)
    found = registry.locate(obj)
    return found[0].recipe.module if found else None, obj.__qualname__


class _LinkingPickler(serialize.NumbaPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, link: Callable[[Any], str]) -> None:
        super().__init__(file, protocol=4)
        self._link = link

    def reducer_override(self, obj: Any) -> Any:
        if kinds.kind_of(obj) is Kind.JITCLASS:
            return kinds.jitclass_of, (obj.class_type,)
        if needs_token(obj):
            return resolve, (self._link(obj),)
        if isinstance(obj, MethodType) and isinstance(obj.__self__, type):  # as boxes a structref
            return getattr, (obj.__self__, obj.__name__)
        if isinstance(obj, types.ClassInstanceType):
            return getattr, (obj.class_type, "instance_type")
        if isinstance(obj, types.UnionType):  # every mixed tuple has one
            return types.UnionType, (obj.types,)
        if isinstance(obj, types.StructRef):
            return numba_types.reduce_structref_type(obj)
        if isinstance(obj, types.Type) and isinstance(obj.key, str) and re.search("#[0-9a-f]{6}", obj.key):
            raise Unlinkable(obj)  # it is known by a name that holds an address
        is_local_function = isinstance(obj, FunctionType) and not is_importable(obj)
        if is_local_function or isinstance(obj, serialize.ReduceMixin | types.BaseFunction):
            raise Unlinkable(obj)
        return super().reducer_override(obj)


def dumps(obj: object, link: Callable[[Any], str] = token_of) -> bytes:
    file = io.BytesIO()
    _LinkingPickler(file, link).dump(obj)
    return file.getvalue()


def linked_objects(obj: object) -> list[Any]:
    found: list[Any] = []

    def collect(linked: object) -> str:
        found.append(linked)
        return ""

    dumps(obj, collect)
    return found


@dataclass(frozen=True)
class _Constant:
    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def is_compiling_for_us() -> bool:
    in_progress = compilations.in_progress()
    return any(each.for_us for each in in_progress) and not in_progress[-1].for_numba


def _may_link(objects: list[Any]) -> bool:
    is_for_numba = any(each.for_numba for each in compilations.in_progress())
    return is_compiling_for_us() or (not is_for_numba and any(map(is_portable, objects)))


def is_portable(obj: Any) -> bool:
    if isinstance(obj, types.ClassType):
        return kinds.is_portable_jitclass(obj)
    return registry.is_portable(obj) or kinds.has_portable_code(obj)


def _mark(module: Any, name: str) -> None:
    """Common symbols survive inlining and linking, so the mark reaches every caller's code."""
    if name not in module.globals:
        mark = ir.GlobalVariable(module, ir.IntType(8), name)
        mark.linkage, mark.initializer = "common", ir.IntType(8)(0)


def _as_constant(obj: object, module: Any) -> object:
    with surviving("linking a constant"), contextlib.suppress(Unlinkable):
        objects = [] if isinstance(obj, _Constant) else linked_objects(obj)
        if not objects:
            return obj
        if _may_link(objects):
            for each in objects:
                _mark(module, TOKEN_SYMBOL + token_of(each))
            return _Constant(dumps(obj))
    _mark(module, UNLINKED_SYMBOL)
    return obj


def bind_box(token: str) -> None:
    """Makes the box class of a jitclass, and gives its address to the symbol that machine code knows it by."""
    from numba.experimental.jitclass import boxing

    binding.add_symbol(BOX_SYMBOL + token, id(boxing._specialize_box(resolve(token).instance_type)))


def _box_symbol(address: int) -> str | None:
    import ctypes

    class_type = ctypes.cast(address, ctypes.py_object).value._numba_type_.class_type
    if not (is_portable(class_type) or any(each.for_us for each in compilations.in_progress())):
        return None
    binding.add_symbol(symbol := BOX_SYMBOL + token_of(class_type), address)
    return symbol


def install(patches: Patches) -> None:
    def linking(serialize_constant: Callable[..., Any]) -> Callable[..., Any]:
        return lambda api, obj: serialize_constant(api, _as_constant(obj, api.module))

    for name in ("serialize_object", "serialize_uncached"):
        patches.set_attribute(pythonapi.PythonAPI, name, linking(getattr(pythonapi.PythonAPI, name)))

    add_address = base.BaseContext.add_dynamic_addr

    def add_dynamic_addr(context: Any, builder: Any, intaddr: int, info: str) -> Any:
        symbol = _box_symbol(intaddr) if info == "box_class_instance" and context.allow_dynamic_globals else None
        if symbol is None:
            return add_address(context, builder, intaddr, info)
        return context.get_c_value(builder, ir.IntType(8), symbol)

    patches.set_attribute(base.BaseContext, "add_dynamic_addr", add_dynamic_addr)
