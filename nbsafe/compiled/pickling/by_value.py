"""Sends the numba objects that no statement defines, such as those that a portable factory returns.

    def make_kernel(gain):
        return vectorize(["f8(f8)"])(lambda x: gain * x * SCALE)

There is no definition to replay, so the sender pickles the Python function, the decorator's options and the signatures,
and the receiver decorates the function again. numba's own pickler takes the function, with the globals that it reads.

A receiver makes each object once, and knows it again by an identity that the sender gave it. The identity ends with a
version, which changes with anything that numba would freeze. So after `SCALE = 2`, a warm worker makes the ufunc anew.
"""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numba
from numba.core import serialize, types
from numba.np.ufunc import ufuncbuilder

from nbsafe import compiled
from nbsafe.compiled import inspection, kinds, numba_types
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.entry_points import entry_point
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState

_CONSTRUCTOR = "_StructRefProxy__numba_ctor"
_EXPECTED_OF_A_CLASS = ("__firstlineno__", "__static_attributes__")  # by `jitclass`, from Python 3.13


# Identities


class _Identities(InheritedState):
    """The numba objects that this process has sent or received by value. An identity is "<random stem>:<version>"."""

    def __init__(self) -> None:
        self.stems: dict[int, str] = {}  # by the id of an object made here: its identity, without the version
        self.received: dict[int, str] = {}  # by id; these go back under the identity that they came with
        self.objects: dict[str, Any] = {}  # by identity. They are never freed, and nor is their machine code.


def _version_of(obj: object) -> str:
    """A digest of the code and values that compiling `obj` would read now."""
    with surviving("reading what a numba function depends on"):
        from nbsafe.compiled.cache.dependencies import Dependencies

        return Dependencies(obj).digest_with_large_arrays()
    return os.urandom(8).hex()  # the receiver makes it anew each time, which is slow but right


def _identity_of(obj: object, version: Callable[[], str] = str) -> str:
    """The identity to send `obj` under. `version` is called only for an object made here, and by default gives ""."""
    known = _Identities.here()
    if id(obj) in known.received:
        return known.received[id(obj)]
    identity = known.stems.setdefault(id(obj), os.urandom(12).hex()) + ":" + version()
    known.objects[identity] = obj  # so that it comes back as itself
    return identity


def _make_once(identity: str, make: Callable[[], Any]) -> Any:
    """The object that has this identity here. `make` is called only if there is none yet."""
    known = _Identities.here()
    if identity not in known.objects:
        made = known.objects.setdefault(identity, make())  # another thread may have been quicker
        known.received[id(made)] = identity
    return known.objects[identity]


# The sender


def reduce_dispatcher(dispatcher: Any) -> Any:
    """Pickles a numba function as numba does, but adds the version to numba's own identity for it.

    numba's `Dispatcher._rebuild` gives back the function that it already has for a uuid. So with the uuid alone, a warm
    worker would keep the globals that came with the first task.
    """
    if (proxy_class := _constructed_by(dispatcher)) is not None:
        return _structref_constructor, (proxy_class,)
    states = dispatcher._reduce_states()
    stem, _, _ = states["uuid"].partition(":")
    states["uuid"] = f"{stem}:{_version_of(dispatcher)}"
    dispatcher._memo[states["uuid"]] = dispatcher  # so that it comes back as itself
    return _arrive, (_portable_files(dispatcher), *serialize.custom_reduce(type(dispatcher), states))


def _constructed_by(dispatcher: Any) -> type | None:
    """The structref class whose constructor this is, if any.

    numba gives the class such a function at its first use. Sent as bytecode, it would tie a file to one Python version.
    """
    for cell in dispatcher.py_func.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            if isinstance(cls := cell.cell_contents, type) and vars(cls).get(_CONSTRUCTOR) is dispatcher:
                return cls
    return None


def reduce_by_value(obj: Any) -> tuple[Any, ...]:
    """Pickles a jitclass, cfunc, stencil, ufunc or gufunc."""
    make, code, *details = _how_to_make(obj)
    loops = str(getattr(obj, "types", "")) if kinds.kind_of(obj) in kinds.UFUNCS else ""
    identity = _identity_of(obj, lambda: _version_of(obj) + loops)
    return _arrive, (_portable_files(obj), _remake, (identity, make, serialize.dumps(code), *details))


def _portable_files(obj: object) -> list[str]:
    """The file names of the portable code behind `obj`, by which the receiver will know that code as portable."""
    return [each.__code__.co_filename for each in inspection.python_functions(obj) if kinds.has_portable_code(each)]


def _how_to_make(obj: Any) -> tuple[Any, ...]:
    """A function that makes `obj` again, then its arguments. The first of them holds the code."""
    function = kinds.function_of(obj)
    match kinds.kind_of(obj):
        case Kind.JITCLASS:
            (undecorated,) = obj.__bases__
            return _jitclass, _members(undecorated), obj.__name__, list(obj.class_type.struct.items())
        case Kind.CFUNC:
            compiler = kinds.compiler_of(obj)
            return _cfunc, function, kinds.signature_of(obj), {**compiler.targetoptions, "locals": compiler.locals}
        case Kind.STENCIL:
            return _stencil, function, obj.options
        case Kind.UFUNC:
            signatures = _as_written(kinds.dispatcher_of(obj).overloads, kinds.dispatcher_of(obj))
            return _ufunc, obj._reduce_states() | {"siglist": signatures}, type(obj)
        case Kind.GUFUNC:
            signatures = _as_written(kinds.builder_of(obj)._sigs, kinds.dispatcher_of(obj))
            return _ufunc, obj._reduce_states() | {"typesigs": signatures}, type(obj)
    builder = kinds.builder_of(obj)  # of a parallel ufunc or gufunc
    signatures = _as_written(builder._sigs, builder.nb_func)
    # The `identity` option, for reductions. The builder has kept only NumPy's code for it.
    neutral = next(given for given, code in ufuncbuilder._identities.items() if code == builder.identity)
    if hasattr(builder, "signature"):  # a gufunc's layout, such as "(n)->()"
        options = {**builder.targetoptions, "identity": neutral, "writable_args": builder.writable_args}
        return _parallel_ufunc, function, (signatures, builder.signature), options
    return _parallel_ufunc, function, (signatures,), {**builder.nb_func.targetoptions, "identity": neutral}


def _as_written(signatures: Iterable[Any], dispatcher: object) -> list[Any]:
    """Drops each return type that numba inferred, so that the receiver asks the compile cache for the same thing."""
    declared = compilations.declared_signatures(dispatcher)
    return [each if each in declared else each.args for each in signatures]


def _members(cls: type) -> dict[str, object]:
    """A class's methods and properties, inherited ones included, from which the receiver makes a new class.

    Given the class itself, numba's pickler would reuse the receiver's copy, with its old globals.
    """
    inherited = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in inherited.items()
        if isinstance(member, FunctionType | property | staticmethod) or name in _EXPECTED_OF_A_CLASS
    }


def reduce_deferred_type(typ: Any) -> tuple[Any, ...]:
    """Pickles a deferred type in two steps: first empty, and then with what it stands for.

    That refers back to the type. So it goes as the type's state, which pickle hands to `_define` later.
    """
    return _deferred_type, (_identity_of(typ),), numba_types.meaning_of(typ), None, None, _define


# The receiver


@entry_point
def _arrive(portable_files: list[str], make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Makes the object, having noted that its code is portable: the factory's own definition may never come."""
    for filename in portable_files:
        compiled.install_for_good()
        registry.add_portable_file(filename)
    return make(*arguments)


@entry_point
def _remake(identity: str, make: Callable[..., Any], code: bytes, *details: object) -> Any:
    return _make_once(identity, lambda: make(pickle.loads(code), *details))


@entry_point
def _structref_constructor(cls: Any) -> Any:
    compiled.install_for_good()
    return vars(cls).get(_CONSTRUCTOR) or numba.njit(lambda *fields: cls(*fields))


@entry_point
def _jitclass(members: dict[str, object], name: str, fields: list[tuple[str, object]]) -> Any:
    return numba.experimental.jitclass(type(name, (), members), fields)


@entry_point
def _cfunc(function: object, signature: object, options: dict[str, object]) -> Any:
    return numba.cfunc(signature, **options)(function)


@entry_point
def _stencil(function: object, options: dict[str, object]) -> Any:
    return numba.stencil(function, **options)


@entry_point
def _ufunc(states: dict[str, object], cls: Any) -> Any:
    return cls._rebuild(**states)


@entry_point
def _parallel_ufunc(function: object, arguments: tuple[object, ...], options: dict[str, object]) -> Any:
    """Decorates `function` with target="parallel". `arguments` are the signatures, and for a gufunc its layout too."""
    decorator = numba.vectorize if len(arguments) == 1 else numba.guvectorize
    return decorator(*arguments, target="parallel", **options)(function)


@entry_point
def _deferred_type(identity: str) -> Any:
    return _make_once(identity, types.DeferredType)


@entry_point
def _define(typ: Any, meaning: object) -> None:
    if numba_types.meaning_of(typ) is None:
        typ.define(meaning)
