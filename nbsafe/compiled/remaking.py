"""numba objects that no statement defines, such as those that a portable factory returns. They travel by value."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core import serialize, types

from nbsafe.compiled import kinds
from nbsafe.compiled.kinds import Kind

_identities: dict[int, str] = {}
_made: dict[str, Any] = {}  # by identity and version; numba never frees what it has compiled for them either


def version_of(obj: object) -> str:
    """Changes with anything that `obj` would freeze, so that a warm worker does not keep to the copy it has compiled."""
    import xxhash

    from nbsafe.compiled.snapshot import Snapshot

    snapshot = Snapshot(obj)
    version = xxhash.xxh3_64(snapshot.digest().encode())
    for node in snapshot.nodes.values():
        for value in (node.own, *node.reads.values()):
            for array in (reference() for reference in value.live_arrays):
                version.update(b"" if array is None else array.tobytes("A"))
    return version.hexdigest()


def reduce_dispatcher(dispatcher: Any) -> Any:
    states = dispatcher._reduce_states()
    states["uuid"] = f"{states['uuid'].partition(':')[0]}:{version_of(dispatcher)}"
    dispatcher._memo[states["uuid"]] = dispatcher
    return serialize.custom_reduce(type(dispatcher), states)


def _identity(obj: object, version: str = "") -> str:
    identity = _identities.setdefault(id(obj), os.urandom(12).hex()) + ":" + version
    _made[identity] = obj
    return identity


def _once(identity: str, make: Callable[[], Any]) -> Any:
    if identity not in _made:
        made = make()
        _identities[id(_made.setdefault(identity, made))] = identity.partition(":")[0]
    return _made[identity]


class Remade:
    """Pickles as `obj`. cloudpickle asks no reducer about a class."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_value(self._obj)


def reduce_by_value(obj: Any) -> tuple[Any, ...]:
    if kinds.kind_of(obj) is Kind.JITCLASS:  # one class in each process, so that instances can come back
        fields = list(obj.class_type.struct.items())
        return _remake, (_identity(obj), _jitclass, serialize.dumps(obj.__bases__[0]), fields)
    make, *details = _recipe(obj)
    return _remake, (_identity(obj, version_of(obj)), make, serialize.dumps(kinds.function_of(obj)), *details)


def _remake(identity: str, make: Callable[..., Any], source: bytes, *details: object) -> Any:
    return _once(identity, lambda: make(pickle.loads(source), *details))


def _recipe(obj: Any) -> tuple[Any, ...]:
    match kinds.kind_of(obj):
        case Kind.CFUNC:
            return _cfunc, obj._sig, {**obj._compiler.targetoptions, "locals": obj._compiler.locals}
        case Kind.STENCIL:
            return _stencil, obj.options
    from numba.np.ufunc.ufuncbuilder import _identities as identities

    builder = kinds.builder_of(obj)
    identity = next(given for given, code in identities.items() if code == builder.identity)
    if hasattr(builder, "signature"):
        options = {**builder.targetoptions, "identity": identity, "writable_args": builder.writable_args}
        return _parallel_ufunc, (builder._sigs, builder.signature), options
    return _parallel_ufunc, (builder._sigs,), {**builder.nb_func.targetoptions, "identity": identity}


def _jitclass(cls: type, fields: list[tuple[str, object]]) -> Any:
    return numba.experimental.jitclass(cls, fields)


def _cfunc(function: object, signature: object, options: dict[str, object]) -> Any:
    return numba.cfunc(signature, **options)(function)


def _stencil(function: object, options: dict[str, object]) -> Any:
    return numba.stencil(function, **options)


def _parallel_ufunc(function: object, arguments: tuple[object, ...], options: dict[str, object]) -> Any:
    decorator = numba.vectorize if len(arguments) == 1 else numba.guvectorize
    return decorator(*arguments, target="parallel", **options)(function)


def reduce_deferred_type(typ: Any) -> tuple[Any, ...]:
    """What it stands for comes afterwards, as that refers back to it."""
    return _deferred_type, (_identity(typ),), typ._define, None, None, _define


def _deferred_type(identity: str) -> Any:
    return _once(identity, types.DeferredType)


def _define(typ: Any, meaning: object) -> None:
    if typ._define is None:
        typ.define(meaning)
