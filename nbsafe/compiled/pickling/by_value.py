"""numba objects that no statement defines, such as those that a portable factory returns. They travel by value."""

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
from nbsafe.compiled import inspection, kinds
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.entry_points import entry_point
from nbsafe.hooks.state import InheritedState

_CONSTRUCTOR = "_StructRefProxy__numba_ctor"
_EXPECTED_OF_A_CLASS = ("__firstlineno__", "__static_attributes__")  # by numba, from Python 3.13


class _Identities(InheritedState):
    def __init__(self) -> None:
        self.given: dict[int, str] = {}  # by the id of the object
        self.received: dict[int, str] = {}  # these go back under the identity that they came with
        self.objects: dict[str, Any] = {}  # by identity and version; numba never frees their code either


def version_of(obj: object) -> str:
    """Changes with anything that `obj` would freeze, so that a warm worker lets go of the copy it has compiled."""
    import xxhash

    from nbsafe.compiled.cache.inputs import Inputs

    inputs = Inputs(obj)
    version = xxhash.xxh3_64(inputs.digest().encode())
    for node in inputs.nodes.values():
        for value in (node.own, node.overloads, *node.reads.values()):
            for array in (reference() for reference in value.live_arrays):
                version.update(b"" if array is None else array.tobytes("A"))
    return version.hexdigest()


def reduce_dispatcher(dispatcher: Any) -> Any:
    if (proxy_class := _constructed_by(dispatcher)) is not None:
        return _structref_constructor, (proxy_class,)
    states = dispatcher._reduce_states()
    states["uuid"] = f"{states['uuid'].partition(':')[0]}:{version_of(dispatcher)}"
    dispatcher._memo[states["uuid"]] = dispatcher
    return _arrive, (_portable_files(dispatcher), *serialize.custom_reduce(type(dispatcher), states))


def _constructed_by(dispatcher: Any) -> type | None:
    """numba gives a structref's class this function at its first use. As bytecode, it would suit one Python alone."""
    for cell in dispatcher.py_func.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            if isinstance(cls := cell.cell_contents, type) and vars(cls).get(_CONSTRUCTOR) is dispatcher:
                return cls
    return None


@entry_point
def _structref_constructor(cls: Any) -> Any:
    compiled.install_for_good()
    return vars(cls).get(_CONSTRUCTOR) or numba.njit(lambda *fields: cls(*fields))


def reduce_by_value(obj: Any) -> tuple[Any, ...]:
    make, source, *details = _recipe(obj)
    loops = str(getattr(obj, "types", "")) if kinds.kind_of(obj) in (Kind.UFUNC, Kind.GUFUNC) else ""
    identity = _Identities.here().received.get(id(obj)) or _identity(obj, version_of(obj) + loops)
    return _arrive, (_portable_files(obj), _remake, (identity, make, serialize.dumps(source), *details))


def _portable_files(obj: object) -> list[str]:
    return [each.__code__.co_filename for each in inspection.python_functions(obj) if kinds.has_portable_code(each)]


@entry_point
def _arrive(portable_files: list[str], make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """It may be the first portable thing in this process, and the factory that made it may never come."""
    for filename in portable_files:
        compiled.install_for_good()
        registry.add_portable_file(filename)
    return make(*arguments)


def _identity(obj: object, version: str = "") -> str:
    known = _Identities.here()
    identity = known.given.setdefault(id(obj), os.urandom(12).hex()) + ":" + version
    known.objects[identity] = obj
    return identity


def _once(identity: str, make: Callable[[], Any]) -> Any:
    known = _Identities.here()
    if identity not in known.objects:
        known.received[id(known.objects.setdefault(identity, make()))] = identity
    return known.objects[identity]


@entry_point
def _remake(identity: str, make: Callable[..., Any], source: bytes, *details: object) -> Any:
    return _once(identity, lambda: make(pickle.loads(source), *details))


def _recipe(obj: Any) -> tuple[Any, ...]:
    """A function that makes `obj` again, and its arguments. The first of them holds the code."""
    function = kinds.function_of(obj)
    match kinds.kind_of(obj):
        case Kind.JITCLASS:
            return _jitclass, _members(obj.__bases__[0]), obj.__name__, list(obj.class_type.struct.items())
        case Kind.CFUNC:
            return _cfunc, function, obj._sig, {**obj._compiler.targetoptions, "locals": obj._compiler.locals}
        case Kind.STENCIL:
            return _stencil, function, obj.options
        case Kind.UFUNC:
            signatures = _as_written(obj._dispatcher.overloads, obj._dispatcher)
            return _ufunc, obj._reduce_states() | {"siglist": signatures}, type(obj)
        case Kind.GUFUNC:
            signatures = _as_written(obj.gufunc_builder._sigs, obj._dispatcher)
            return _ufunc, obj._reduce_states() | {"typesigs": signatures}, type(obj)
    builder = kinds.builder_of(obj)
    identity = next(given for given, code in ufuncbuilder._identities.items() if code == builder.identity)
    signatures = _as_written(builder._sigs, builder.nb_func)
    if hasattr(builder, "signature"):
        options = {**builder.targetoptions, "identity": identity, "writable_args": builder.writable_args}
        return _parallel_ufunc, function, (signatures, builder.signature), options
    return _parallel_ufunc, function, (signatures,), {**builder.nb_func.targetoptions, "identity": identity}


def _as_written(signatures: Iterable[Any], compiler: object) -> list[Any]:
    """With or without a return type, so that the receiver finds them in the compile cache."""
    from nbsafe.compiled.cache.inputs import Declared

    return [each if each in Declared.here().signatures.get(compiler, ()) else each.args for each in signatures]


@entry_point
def _ufunc(states: dict[str, object], cls: Any) -> Any:
    return cls._rebuild(**states)


def _members(cls: type) -> dict[str, object]:
    """Given the class, numba's pickler would reuse the receiver's earlier copy, with the globals that it had then."""
    inherited = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in inherited.items()
        if isinstance(member, FunctionType | property | staticmethod) or name in _EXPECTED_OF_A_CLASS
    }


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
def _parallel_ufunc(function: object, arguments: tuple[object, ...], options: dict[str, object]) -> Any:
    decorator = numba.vectorize if len(arguments) == 1 else numba.guvectorize
    return decorator(*arguments, target="parallel", **options)(function)


def reduce_deferred_type(typ: Any) -> tuple[Any, ...]:
    """What it stands for comes afterwards, as that refers back to it."""
    return (
        _deferred_type,
        (_Identities.here().received.get(id(typ)) or _identity(typ),),
        typ._define,
        None,
        None,
        _define,
    )


@entry_point
def _deferred_type(identity: str) -> Any:
    return _once(identity, types.DeferredType)


@entry_point
def _define(typ: Any, meaning: object) -> None:
    if typ._define is None:
        typ.define(meaning)
