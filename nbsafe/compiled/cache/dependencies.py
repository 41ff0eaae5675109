"""Finds all that compiling a function would read now: its code, options and globals, and the same for its callees.

The result is a graph. Each function, class or numba wrapper is one `Dependency`, and whatever else it reads is a
`ValueDigest`, which points at the dependencies that the value holds. So recursion is only a cycle in the graph:

    f = njit(lambda x: g(x) * TABLE[0])      f ─own─► lambda ─reads "g"─► g ─own─► ...
                                                             └reads "TABLE"

A `Dependency` holds only digests and weak references, so `frozen_values` can keep it for as long as the compiled code.
"""

from __future__ import annotations

import builtins
import enum
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash
from numba.core import compiler, ir, types
from numba.experimental.structref import StructRefProxy
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from nbsafe.compiled import kinds, numba_types
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.cache.descriptions import ValueDescriber, digest, file_stamp, read_code
from nbsafe.compiled.cache.extensions import CORE_PACKAGES, Extension, Extensions, is_core, is_nbsafes
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions.source.bytecode import Lookup

_UNBOUND: Any = object()
# The members of a class that compiling does not read, and which may differ between processes.
_CLASS_BOOKKEEPING = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__abstractmethods__", "__dict__", "__doc__"),
    *("__firstlineno__", "__module__", "__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl"),
    "_is_internal",
}
Reads = dict[str, object]  # by the name that a warning would give


class ValueDigest(NamedTuple):
    """One value as the compiler sees it: a hash of its data, and the functions and classes inside it."""

    digest: str
    holds: tuple[Dependency, ...] = ()  # the digest says only where in the value these are
    large_arrays: tuple[weakref.ref[Any], ...] = ()  # the digest has only their shapes and types


_NOTHING = ValueDigest("")


class Dependency:
    """A function, a class or one of numba's wrappers around them, as it is now."""

    def __init__(self, reference: weakref.ref[Any]) -> None:
        self.reference = reference
        self.own = _NOTHING  # its code and options, and the extensions that replace what it does
        self.reads: dict[str, ValueDigest] = {}  # its globals, closure variables and attributes, if they are bound
        # The next two can grow without changing what has been compiled so far.
        self.overloads = _NOTHING
        self.available = _NOTHING  # what a caller may or may not have compiled in: methods, declared signatures


class Dependencies:
    """The graph of all that `roots` reach, as it is at this moment.

    `objects` are the functions, classes and wrappers in it. They are found in the same order in every process, so an
    entry can name one by its position. If `doubt` is set, the digest may stay the same when the compiled code would
    not, and must not be used as a key.
    """

    def __init__(self, *roots: object) -> None:
        extensions = Extensions.here()
        extensions.update()
        self.doubt: str | None = None  # why something may have been missed
        self.objects: list[Any] = []
        self.by_id: dict[int, Dependency] = {}  # in the order of `objects`
        self.roots = self._digest(roots)
        # The extensions that could affect any function at all.
        self.overrides = self._digest([_general(each) for each in extensions.general if each.overrides])
        self.overloads = self._digest([_general(each) for each in extensions.general if not each.overrides])
        for obj in self.objects:  # it grows
            self._fill(self.by_id[id(obj)], obj)

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self.by_id

    def items(self) -> Iterator[tuple[Any, Dependency]]:
        return zip(self.objects, self.by_id.values(), strict=True)

    def position_of(self, obj: object) -> int:
        return list(self.by_id).index(id(obj))

    def compilers(self) -> list[Any]:
        return [obj for obj in self.objects if is_compiler(obj)]

    def digest(self) -> str:
        """A digest of the whole graph. An edge is written as the position of its target, so a cycle needs no care."""
        positions = {dependency: position for position, dependency in enumerate(self.by_id.values())}

        def outline(*values: ValueDigest) -> object:
            return [(value.digest, [positions[each] for each in value.holds]) for value in values]

        return digest(
            outline(self.roots, self.overrides, self.overloads),
            [
                (list(each.reads), outline(each.own, each.overloads, each.available, *each.reads.values()))
                for each in positions
            ],
        )

    def digest_with_large_arrays(self) -> str:
        """Like `digest`, but also covers the content of the arrays that compiled code reads by their address.

        Such code is never cached. This is for `by_value`, since a worker has its own copy of each array.
        """
        hashed = xxhash.xxh3_64(self.digest().encode())
        for dependency in self.by_id.values():
            for value in (dependency.own, dependency.overloads, *dependency.reads.values()):
                for reference in value.large_arrays:
                    if (array := reference()) is not None:
                        hashed.update(array.tobytes("A"))
        return hashed.hexdigest()

    def _digest(self, value: object) -> ValueDigest:
        """Digests one value. The functions and classes in it are added to the graph, to be filled in later."""
        holds: list[Dependency] = []

        def refer(obj: Any) -> object:
            if obj not in self:
                self.by_id[id(obj)] = Dependency(weakref.ref(obj))
                self.objects.append(obj)
            holds.append(self.by_id[id(obj)])
            return ["dependency"]

        describer = ValueDescriber(refer)
        description = describer.describe(value)
        self.doubt = self.doubt or describer.doubt
        return ValueDigest(digest(description), tuple(holds), tuple(describer.large_arrays))

    def _fill(self, dependency: Dependency, obj: Any) -> None:
        """Fills in the node for `obj`. That may add further objects to the graph."""
        reads: Reads = {}
        if isinstance(obj, FunctionType):
            own, reads = self._read_function(obj)
        elif isinstance(obj, type):
            own, reads = _read_class(obj)
        elif isinstance(obj, types.ClassType):
            methods = kinds.methods_of(obj)
            code = [read_code(method.py_func.__code__).digest for method in methods.values()]
            own = (obj.class_name, list(obj.struct.items()), code)
            dependency.available = self._digest(methods)
        elif isinstance(obj, types.DeferredType):
            own = numba_types.meaning_of(obj)
        else:
            own = self._read_wrapper(obj)
            dependency.available = self._digest(_fixed_signatures(obj))
        extensions = Extensions.here().of(obj)
        dependency.own = self._digest(
            (type(obj).__name__, own, [each.content for each in extensions if each.overrides])
        )
        if extensions:
            dependency.overloads = self._digest([each.content for each in extensions if not each.overrides])
        dependency.reads = {name: self._digest(value) for name, value in reads.items() if value is not _UNBOUND}

    def _read_function(self, function: FunctionType) -> tuple[object, Reads]:
        """Gives what a Python function is (its name, code and defaults), and the values that it reads, by name."""
        code = read_code(function.__code__)
        own = (function.__qualname__, code.digest, function.__defaults__, function.__kwdefaults__)
        if is_core(function) or is_nbsafes(function):  # the versions settle their globals, but not what they close over
            return own, dict(_look_up(function, lookup) for lookup in code.lookups if lookup.in_closure)
        if not code.imports <= CORE_PACKAGES:
            self.doubt = "it imports while it compiles"
        # An overload runs as Python while numba compiles, so it can read a function's attributes.
        attributes = {
            f"{function.__name__}.{name}": value for name, value in vars(function).items() if not name.startswith("__")
        }
        return own, attributes | dict(_look_up(function, lookup) for lookup in code.lookups)

    def _read_wrapper(self, obj: Any) -> object:
        """The function inside something that numba has made, and its options."""
        kind = kinds.kind_of(obj)
        if kind is Kind.FUNCTION or isinstance(obj, UFuncDispatcher):
            if obj.targetoptions.get("forceobj"):  # it reads its globals as it runs
                self.doubt = "it runs in object mode"
                return None
            defaults = self._defaults(obj) if kind is Kind.FUNCTION else None
            return obj.py_func, sorted(obj.targetoptions.items()), obj.locals, defaults
        match kind:
            case Kind.UFUNC:
                return kinds.dispatcher_of(obj), obj.identity
            case Kind.GUFUNC:
                return kinds.builder_of(obj)
            case Kind.CFUNC:
                if obj is not self.objects[0]:
                    self.doubt = "it calls a cfunc by its address"
                options = (kinds.compiler_of(obj).targetoptions, kinds.compiler_of(obj).locals)
                return kinds.function_of(obj), kinds.signature_of(obj), options, self._defaults(obj)
            case Kind.INTRINSIC:
                return kinds.function_of(obj), obj._name, obj._ctor_kwargs, getattr(obj, "_prefer_literal", None)
            case Kind.STENCIL:
                return kinds.function_of(obj), obj.mode, obj.options, [each.value for each in _taken_by_stencil(obj)]
        # A ufunc's builder.
        return obj.nb_func, [
            getattr(obj, name, None) for name in ("signature", "targetoptions", "writable_args", "identity")
        ]

    def _defaults(self, obj: Any) -> list[object]:
        """The default values of a numba function or a cfunc. It also sets `doubt` if that has a `pipeline_class`."""
        if kinds.compiler_of(obj).pipeline_class is not compiler.Compiler:
            self.doubt = "it goes through a pipeline of its own"
        return [each.default for each in kinds.parameters_of(obj) if each.default is not each.empty]


def is_compiler(obj: object) -> bool:
    """Whether `obj` compiles one function, for one signature after another."""
    return isinstance(obj, UFuncDispatcher) or kinds.kind_of(obj) in (Kind.FUNCTION, Kind.CFUNC)


def stencil_globals(stencil: Any) -> dict[str, object]:
    """The globals that a stencil reads, as they were when it was decorated, which is when it freezes them."""
    return {each.name: each.value for each in _taken_by_stencil(stencil) if isinstance(each, ir.Global)}


def _taken_by_stencil(stencil: Any) -> list[Any]:
    """The steps in its code that read a global or a closure variable. Each has a `name` and a `value`."""
    assigned = [step.value for block in stencil.kernel_ir.blocks.values() for step in block.find_insts(ir.Assign)]
    return [each for each in assigned if isinstance(each, ir.Global | ir.FreeVar)]


def _fixed_signatures(obj: Any) -> object:
    """The signatures that decide a caller's types: the declared ones, and all of them once it compiles no more.

        @njit("i8(f8)")
        def g(x): return x

    A caller's `g(1.5)` gives 1. With "f8(f8)" it gives 1.5, though no code has changed.
    """
    kind = kinds.kind_of(obj)
    if kind is not Kind.FUNCTION and kind not in kinds.UFUNCS:
        return None
    dispatcher = kinds.dispatcher_of(obj)
    declared = compilations.declared_signatures(dispatcher)
    if kinds.is_lazy(obj):
        return declared, None
    return declared, obj.nopython_signatures if kind is Kind.FUNCTION else list(dispatcher.overloads)


def _look_up(function: FunctionType, lookup: Lookup) -> tuple[str, object]:
    """The name and value of something that a function reads. The value is `_UNBOUND` if there is none.

    Of a module, numba freezes only the attributes in use. So `options.GAIN` is followed to its value if `options` is a
    module, and else stops at `options`.
    """
    name, *attributes = lookup.path
    is_also_global = lookup.in_closure and name in function.__code__.co_names
    if lookup.in_closure:
        try:
            value = (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        except ValueError:  # the cell is empty
            value = _UNBOUND
    else:
        value = function.__globals__.get(name, vars(builtins).get(name, _UNBOUND))
    for attribute in attributes:
        if not issubclass(type(value), ModuleType):
            break
        name, value = f"{name}.{attribute}", getattr(value, attribute, _UNBOUND)
    return f"{name} (closure)" if is_also_global else name, value


def _read_class(cls: type) -> tuple[object, Reads]:
    """Gives what a class is (its name, bases, and any members or fields), and what else compiling may read from it."""
    own = (cls.__qualname__, cls.__bases__)
    if issubclass(cls, enum.Enum):
        return (own, [(name, member.value) for name, member in cls.__members__.items()]), {}
    if issubclass(cls, tuple):
        return (own, getattr(cls, "_fields", None), getattr(cls, "_field_defaults", None)), {}
    if issubclass(cls, BaseException | StructRefProxy):  # compiled code cannot call their methods
        return own, {}
    # Such as a new type or its data model, whose methods run while numba compiles.
    names = sorted(vars(cls).keys() - _CLASS_BOOKKEEPING)
    return own, {f"{cls.__name__}.{name}": _unwrapped(vars(cls)[name]) for name in names}


def _unwrapped(member: Any) -> object:
    if isinstance(member, property):
        return "property", member.fget, member.fset
    return (type(member).__name__, member.__func__) if isinstance(member, staticmethod | classmethod) else member


def _general(extension: Extension) -> object:
    """What is digested of an extension that could affect any function.

    An installed library's goes by its files. Its code would lead to something that cannot be described, and then no
    function at all could be cached.
    """
    stamps = [_stamp_if_installed(function.__code__.co_filename) for function in extension.functions]
    if stamps and all(stamps):
        return stamps, [read_code(function.__code__).digest for function in extension.functions]
    return extension.content


@functools.cache
def _stamp_if_installed(filename: str) -> object:
    """The `file_stamp` of a file among the installed packages; None for any other."""
    folders = {sysconfig.get_path("purelib"), *(path for path in sys.path if path.endswith("-packages"))}
    return file_stamp(filename) if any(filename.startswith(folder + os.sep) for folder in folders) else None
