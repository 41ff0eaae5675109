"""Everything that compiling a function would read, as it is now: its code, its globals, and the same for its callees.

It is held as digests and weak references alone, so it can be kept for as long as the compiled code is.
"""

from __future__ import annotations

import builtins
import enum
import functools
import os
import sys
import sysconfig
import weakref
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from numba.core import compiler, ir, types
from numba.core.compiler_machinery import CompilerPass
from numba.core.rewrites import Rewrite
from numba.experimental.structref import StructRefProxy
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from nbsafe.compiled import kinds
from nbsafe.compiled.cache.bytecode import digest, read_code
from nbsafe.compiled.cache.descriptions import Describer
from nbsafe.compiled.cache.extensions import CORE_PACKAGES, Extension, Extensions, compiler_changes, is_core, is_nbsafes
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions.source.bytecode import Lookup
from nbsafe.hooks.state import InheritedState

_UNBOUND: Any = object()
_CLASS_BOOKKEEPING = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__abstractmethods__", "__dict__", "__doc__"),
    *("__firstlineno__", "__module__", "__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl"),
    "_is_internal",
}


class Value(NamedTuple):
    digest: str
    nodes: tuple[Node, ...] = ()
    live_arrays: tuple[weakref.ref[Any], ...] = ()


NOTHING = Value("")


class Node:
    """A function, a class or one of numba's wrappers around them."""

    def __init__(self, reference: weakref.ref[Any]) -> None:
        self.reference = reference
        self.own = NOTHING  # its code and options
        self.overloads = NOTHING  # more may be added, without changing what the earlier ones do
        self.reads: dict[str, Value] = {}  # by name; without the names that are unbound
        self.available = NOTHING  # what a caller may or may not have compiled in: methods, declared signatures


class Inputs:
    def __init__(self, *roots: object) -> None:
        extensions = Extensions.here()
        extensions.update()
        self.doubt: str | None = None  # set if something may have been missed
        self.objects: list[Any] = []
        self.nodes: dict[int, Node] = {}  # by the id of the object, in the order of `objects`
        self.roots = self._value(roots)
        overriding = [*(each for each in extensions.general if each.overrides), *compiler_changes()]
        self.overrides = self._value([_general(each) for each in overriding])
        self.overloads = self._value([_general(each) for each in extensions.general if not each.overrides])
        for obj in self.objects:  # it grows
            self._fill(self.nodes[id(obj)], obj)

    def digest(self) -> str:
        numbers = {node: number for number, node in enumerate(self.nodes.values())}

        def outline(value: Value) -> object:
            return value.digest, [numbers[node] for node in value.nodes]

        outlines = [
            (list(node.reads), [*map(outline, (node.own, node.overloads, node.available, *node.reads.values()))])
            for node in numbers
        ]
        return digest(*map(outline, (self.roots, self.overrides, self.overloads)), outlines)

    def compilers(self) -> list[Any]:
        return [obj for obj in self.objects if is_compiler(obj)]

    def position_of(self, obj: object) -> int:
        return list(self.nodes).index(id(obj))

    def _refer(self, obj: Any) -> Node:
        if id(obj) not in self.nodes:
            self.nodes[id(obj)] = Node(weakref.ref(obj))
            self.objects.append(obj)
        return self.nodes[id(obj)]

    def _value(self, value: object) -> Value:
        nodes: list[Node] = []

        def refer(obj: Any) -> object:
            nodes.append(self._refer(obj))
            return ["node"]

        describer = Describer(refer)
        description = describer.describe(value)
        self.doubt = self.doubt or describer.doubt
        return Value(digest(description), tuple(nodes), tuple(describer.live_arrays))

    def _fill(self, node: Node, obj: Any) -> None:
        reads: dict[str, object] = {}
        if isinstance(obj, FunctionType):
            own, reads = self._function(obj)
        elif isinstance(obj, type):
            own, reads = _class(obj)
            if _reports_on_compiling(obj):
                self.doubt = f"{obj.__name__} prints while it compiles"
        elif isinstance(obj, types.ClassType):
            methods = kinds.methods_of(obj)
            code = [read_code(method.py_func.__code__).digest for method in methods.values()]
            own = (obj.class_name, list(obj.struct.items()), code)
            node.available = self._value(methods)
        elif isinstance(obj, types.DeferredType):
            own = obj._define
        else:
            own = self._wrapper(obj)
            node.available = self._value(_declared_signatures(obj))
        extending = Extensions.here().of(obj)
        node.own = self._value((type(obj).__name__, own, [each.content for each in extending if each.overrides]))
        if extending:
            node.overloads = self._value([each.content for each in extending if not each.overrides])
        node.reads = {name: self._value(value) for name, value in reads.items() if value is not _UNBOUND}

    def _function(self, function: FunctionType) -> tuple[object, dict[str, object]]:
        code = read_code(function.__code__)
        own = (function.__qualname__, code.digest, function.__defaults__, function.__kwdefaults__)
        if is_core(function) or is_nbsafes(function):
            return own, dict(_look_up(function, lookup) for lookup in code.lookups if lookup.in_closure)
        if not code.imports <= CORE_PACKAGES:
            self.doubt = "it imports while it compiles"
        # An overload runs as Python while numba compiles, so it can read a function's attributes.
        attributes = {f"{function.__name__}.{name}": each for name, each in vars(function).items() if name[:2] != "__"}
        return own, attributes | dict(_look_up(function, lookup) for lookup in code.lookups)

    def _wrapper(self, obj: Any) -> object:
        kind = kinds.kind_of(obj)
        if kind is Kind.FUNCTION or isinstance(obj, UFuncDispatcher):
            if obj.targetoptions.get("forceobj"):  # it reads its globals as it runs
                self.doubt = "it runs in object mode"
                return None
            return obj.py_func, sorted(obj.targetoptions.items()), obj.locals, self._pipeline(obj)
        if kind is Kind.UFUNC:
            return obj._dispatcher, obj.identity
        if kind is Kind.GUFUNC:
            return obj.gufunc_builder
        if kind is Kind.CFUNC:
            if obj is not self.objects[0]:
                self.doubt = "it calls a cfunc by its address"
            return obj._pyfunc, obj._sig, obj._compiler.targetoptions, obj._compiler.locals, self._pipeline(obj)
        if kind is Kind.INTRINSIC:
            return obj._defn, obj._name, obj._ctor_kwargs, getattr(obj, "_prefer_literal", None)
        if kind is Kind.STENCIL:
            return kinds.function_of(obj), obj.mode, obj.options, [each.value for each in taken_by_stencil(obj)]
        options = [getattr(obj, name, None) for name in ("signature", "targetoptions", "writable_args", "identity")]
        return obj.nb_func, options  # a ufunc's builder

    def _pipeline(self, obj: Any) -> object:
        if isinstance(obj, UFuncDispatcher):
            return None
        # Callers are given the defaults as they were when the function was decorated.
        parameters = obj._compiler.pysig.parameters.values()
        return obj._compiler.pipeline_class, [each.default for each in parameters if each.default is not each.empty]


def taken_by_stencil(stencil: Any) -> list[Any]:
    """A stencil takes its globals when it is decorated. Each of these has a `name` and a `value`."""
    assigned = [step.value for block in stencil.kernel_ir.blocks.values() for step in block.find_insts(ir.Assign)]
    return [each for each in assigned if isinstance(each, ir.Global | ir.FreeVar)]


def is_compiler(obj: object) -> bool:
    """Whether `obj` compiles one function, for one signature after another."""
    return isinstance(obj, UFuncDispatcher) or kinds.kind_of(obj) in (Kind.FUNCTION, Kind.CFUNC)


class Declared(InheritedState):
    """The signatures for which each dispatcher was told its return type."""

    def __init__(self) -> None:
        self.signatures: weakref.WeakKeyDictionary[Any, list[object]] = weakref.WeakKeyDictionary()


def _declared_signatures(obj: Any) -> object:
    declared = Declared.here().signatures
    match kinds.kind_of(obj):
        case Kind.FUNCTION:
            return declared.get(obj, []), None if obj._can_compile else obj.nopython_signatures
        case Kind.UFUNC | Kind.GUFUNC:
            return declared.get(obj._dispatcher, []), list(obj._dispatcher.overloads) if obj._frozen else None
    return None


def _look_up(function: FunctionType, lookup: Lookup) -> tuple[str, object]:
    name, *attributes = lookup.path
    if lookup.in_closure:
        try:
            value = (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        except ValueError:
            value = _UNBOUND
    else:
        value = function.__globals__.get(name, vars(builtins).get(name, _UNBOUND))
    for attribute in attributes:
        if not issubclass(type(value), ModuleType):
            break
        name, value = f"{name}.{attribute}", getattr(value, attribute, _UNBOUND)
    shadows_global = lookup.in_closure and lookup.path[0] in function.__code__.co_names
    return f"{name} (closure)" if shadows_global else name, value


def _class(cls: type) -> tuple[object, dict[str, object]]:
    own = (cls.__qualname__, cls.__bases__)
    if issubclass(cls, enum.Enum):
        return (own, [(name, member.value) for name, member in cls.__members__.items()]), {}
    if issubclass(cls, tuple):
        return (own, getattr(cls, "_fields", None), getattr(cls, "_field_defaults", None)), {}
    if issubclass(cls, BaseException | StructRefProxy):  # compiled code cannot call their methods
        return own, {}
    members = {name: _unwrapped(value) for name, value in vars(cls).items() if name not in _CLASS_BOOKKEEPING}
    return own, {f"{cls.__name__}.{name}": members[name] for name in sorted(members)}


def _reports_on_compiling(cls: type) -> bool:
    """Many passes and rewrites are there to show the compiler's work, which loading would not do."""
    if not {compiler.CompilerBase, CompilerPass, Rewrite}.intersection(cls.__mro__):
        return False
    methods = [each for each in vars(cls).values() if isinstance(each, FunctionType)]
    return any(not {"print", "dump"}.isdisjoint(method.__code__.co_names) for method in methods)


def _unwrapped(member: Any) -> object:
    if isinstance(member, property):
        return "property", member.fget, member.fset
    return (type(member).__name__, member.__func__) if isinstance(member, staticmethod | classmethod) else member


def _general(extension: Extension) -> object:
    """An installed library's extension goes by its files. Following its code would cast doubt on every function."""
    stamps = [_installed_stamp(function.__code__.co_filename) for function in extension.functions]
    if stamps and all(stamps):
        return stamps, [read_code(function.__code__).digest for function in extension.functions]
    return extension.content


@functools.cache
def _installed_stamp(filename: str) -> tuple[object, ...] | None:
    folders = {sysconfig.get_path("purelib"), *(path for path in sys.path if path.endswith("-packages"))}
    if not any(filename.startswith(folder + os.sep) for folder in folders) or not os.path.isfile(filename):
        return None
    status = os.stat(filename)
    return filename, status.st_mtime_ns, status.st_size
