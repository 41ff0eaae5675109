"""Pickles one value by itself, and learns which definitions and globals it depends on."""

from __future__ import annotations

import enum
import functools
import pickle
import sys
import weakref
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from nbsafe.analysis.bytecode import Usage, usage_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_importable, own_variables
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.definitions.tag import ModuleTag
from nbsafe.pickling import arrays, loading, references, sentinels
from nbsafe.pickling.functions import reduce_cell, reduce_function
from nbsafe.storage import spool
from nbsafe.wire.payload import LARGE, Payload, padded
from nbsafe.wire.placeholder import describe_error
from nbsafe.wire.records import Blob

_OUT_OF_BAND = 16 * 1024
_STARTUP_ONLY_MODULES = frozenset({"synchronize", "queues", "sharedctypes", "connection"})
_NO_IDENTITY = (tuple, frozenset, type, FunctionType, BuiltinFunctionType, ModuleType, CodeType, enum.Enum, *ATOMS)
_GENERATORS = {"Random": "random", "RandomState": "numpy.random"}
_inline_payloads: weakref.WeakValueDictionary[str, Payload] = weakref.WeakValueDictionary()


class TooLargeError(Exception):
    pass


class Call:
    """Unpickles to the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Packed:
    """Large arrays are not copied until `blob` is called."""

    def __init__(
        self,
        value: object,
        owner: Owner,
        *,
        local: bool = False,
        limit: float = float("inf"),
        own: dict[int, tuple[Definition, str]] | None = None,
    ) -> None:
        self.owner, self.local, self.own = owner, local, own or {}
        self.needs: dict[str, Definition] = {}
        self.usages: list[Usage] = []  # of the notebook's functions that it holds by value
        self.leaves: dict[int, object] = {}
        self.startup_leaves: dict[int, object] = {}
        self.holds_classes = self.is_shared_memory = False
        self.error: BaseException | None = None
        self.size = 0
        self._limit = limit
        self._sections: list[list[Any]] = [[]]
        self._blob: Blob | None = None
        self._memo: Any = None
        try:
            self._dump(_Pickler, value)
        except Exception as error:
            self.error = error.with_traceback(None)
            self._digest_what_can_be_pickled(value)
        digest = xxhash.xxh3_128()
        for piece in padded(self._sections):
            digest.update(piece)
        self.digest = digest.hexdigest()

    def _dump(self, pickler_class: type[_Pickler], value: object) -> None:
        pickler = pickler_class(self)
        with references.noting_needs(self.owner, self.needs):
            pickler.dump(value)
        self._memo = (
            None if isinstance(value, _NO_IDENTITY) and not isinstance(value, tuple | FunctionType) else pickler.memo
        )

    def _digest_what_can_be_pickled(self, value: object) -> None:
        """A forked worker keeps its inherited copy of such a value, but only while the rest of it is unchanged."""
        self._sections, self.size = [[]], 0
        try:
            if not isinstance(self.error, TooLargeError):
                self._dump(_ForgivingPickler, value)
        except Exception:
            self._sections = [[]]
        self.needs, self.usages, self.leaves, self.startup_leaves, self._memo = {}, [], {}, {}, None

    def write(self, piece: Any) -> None:
        self._sections[0].append(
            bytes(self._counted(memoryview(piece).cast("B"))) if type(piece) is not bytes else self._counted(piece)
        )

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= _OUT_OF_BAND:
            self._sections.append([self._counted(view)])
        return len(view) < _OUT_OF_BAND

    def _counted(self, piece: Any) -> Any:
        self.size += len(piece)
        if self.size > self._limit:
            raise TooLargeError
        return piece

    @property
    def may_share_objects(self) -> bool:
        return self._memo is not None

    @functools.cached_property
    def mutable_objects(self) -> dict[int, object]:
        """By id. Two values that have one of these in common must be loaded together."""
        memo = self._memo.copy() if self._memo is not None else {}
        kinds = {kind for kind in {type(entry[1]) for entry in memo.values()} if _has_identity(kind)}
        return {key: obj for key, (_, obj) in memo.items() if type(obj) in kinds and not registry.is_portable(obj)}

    def blob(self, label: str) -> Blob:
        if self.error is not None:
            return Blob(problem=f"{label} could not be sent from the notebook ({describe_error(self.error)})")
        if self._blob is None:
            sizes = tuple(sum(map(len, section)) for section in self._sections)
            self._blob = Blob(self._payload() if self.size >= LARGE else b"".join(padded(self._sections)), sizes)
            self._sections = []
        return self._blob

    def _payload(self) -> Payload:
        payload = spool.payload_in_file(self.digest, padded(self._sections)) if self.local else None
        payload = payload or _inline_payloads.get(self.digest)
        if payload is None:
            payload = _inline_payloads[self.digest] = Payload(b"".join(padded(self._sections)))
        return payload

    def snapshot(self, label: str) -> Packed:
        """Fixes the bytes, and lets go of the objects."""
        self.blob(label)
        self._memo = None
        return self


def _has_identity(kind: type) -> bool:
    """Whether sharing one could be noticed: it compares by identity, or it can change."""
    if (
        issubclass(kind, _NO_IDENTITY)
        or kind is object
        or str(kind.__module__).partition(".")[0] in ("numba", "logging")
    ):
        return False
    if kind.__module__ == "builtins":
        return kind in (list, dict, set, bytearray, CellType)
    return kind.__hash__ is None or kind.__eq__ is object.__eq__ or not is_importable(kind) or _is_tensor_type(kind)


def _is_tensor_type(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "torch" and hasattr(kind, "requires_grad")


def _travels_only_at_startup(obj: object) -> bool:
    package, _, module = str(type(obj).__module__).partition(".")
    if package in ("multiprocessing", "multiprocess"):
        return module in _STARTUP_ONLY_MODULES
    return hasattr(type(obj), "_b_needsfree_") and "_wrapper" in own_variables(obj)  # a RawValue or RawArray


def is_bare_marker(obj: object) -> bool:
    """A sentinel such as `dataclasses.MISSING`: it has nothing but its identity, so a copy is no use."""
    kind = type(obj)
    has_no_state = kind.__dictoffset__ != 0 and kind.__module__ != "builtins" and not own_variables(obj)
    return kind is object or (kind.__eq__ is object.__eq__ and has_no_state and not isinstance(obj, type))


def _is_global_generator(obj: object) -> bool:
    """Behind `from random import random`. With a copy, every worker would draw the same numbers and ignore `seed`."""
    module = sys.modules.get(_GENERATORS[type(obj).__name__])
    return module is not None and obj is module.shuffle.__self__


def _marker_name(obj: object) -> str | None:
    if not is_bare_marker(obj) or not is_importable(type(obj)):
        return None
    names = vars(sys.modules[type(obj).__module__])
    return next((name for name, value in list(names.items()) if value is obj), None)


_NAMESPACE = Call(loading.find_namespace)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, packed: Packed) -> None:
        packed = weakref.proxy(packed)  # it holds our memo, and a cycle would keep large values alive
        super().__init__(packed, protocol=5, buffer_callback=lambda buffer: packed.take_buffer(buffer))
        self._packed = packed

    def reducer_override(self, obj: Any) -> Any:
        packed, kind = self._packed, type(obj)
        if (found := registry.locate(obj)) is not None:
            definition, path = found
            if definition.owner.session != packed.owner.session:
                return references.reduce_reference(obj)
            packed.needs[definition.key] = definition
            return loading.find_part, (definition.recipe.serial, path)
        if kind is FunctionType and registry.namespace_owners.get(id(obj.__globals__)) is packed.owner:
            packed.usages.append(usage_of(obj.__code__))
            return reduce_function(obj, _NAMESPACE)
        if id(obj) in packed.own:
            setup, name = packed.own[id(obj)]
            packed.needs[setup.key] = setup
            return loading.find_made_by_setup, (setup.recipe.serial, name)
        if kind is CellType:
            return reduce_cell(obj)
        if kind is ModuleTag:
            return str, (str(obj),)
        if kind is object:
            sentinels.remember(obj, f"{packed.owner.session}:{id(obj)}")
        elif issubclass(kind, type):
            packed.holds_classes |= obj.__module__ == "__main__"
        elif _travels_only_at_startup(obj):
            packed.startup_leaves[id(obj)] = obj
            return loading.find_leaf, (id(obj), kind.__name__)
        elif reduced := self._reduce_array(obj):
            return reduced
        elif kind.__name__ in _GENERATORS and _is_global_generator(obj):
            return loading.global_generator, (_GENERATORS[kind.__name__],)
        elif name := _marker_name(obj):
            return loading.import_name, (kind.__module__, name)
        return super().reducer_override(obj)

    def _reduce_array(self, obj: Any) -> tuple[Any, ...] | None:
        packed = self._packed
        if arrays.is_array(obj) and arrays.shares_memory(obj):
            reduced = arrays.reduce_mapped_file(obj) if packed.local else None
            packed.is_shared_memory |= reduced is None
            return reduced
        if not arrays.is_tensor(obj):
            return None
        if packed.local and arrays.is_tensor_leaf(obj):
            packed.leaves[id(obj)] = obj
            return loading.find_leaf, (id(obj), f"tensor, version {getattr(obj, '_version', 0)},")
        return arrays.reduce_tensor(obj)


class _ForgivingPickler(_Pickler):
    """Writes an object's address where it cannot write the object. Its output is only ever hashed."""

    def reducer_override(self, obj: Any) -> Any:
        try:
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented or isinstance(obj, FunctionType | type):
                return reduced
            reducer = self.dispatch_table.get(type(obj))
            return reducer(obj) if reducer else obj.__reduce_ex__(5)
        except Exception:
            return int, (id(obj),)
