"""A number that tells whether a value has changed, without keeping the value alive.

Running an unchanged cell again makes new objects with the same fingerprints. Very large values are sampled, so a
small change inside one can go unseen.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from nbsafe.guard.objects import ATOMS, attributes, class_attribute, is_a, is_from_notebook, is_users_own, own_name

_OBJECTS = 300
_SAMPLE = 1000
_DEPTH = 5
_COLUMNS = 50
_BYTES = 32_000_000  # of arrays, read whole
_ITEMS = 100_000  # of one flat list or dict, read whole


def fingerprint(value: object) -> int:
    try:
        return hash(_Describer().describe(value, _DEPTH))
    except Exception:
        return id(value)


def of_attributes(value: object) -> dict[str, int]:
    """For an instance of one of the user's classes; empty for anything else."""
    try:
        is_instance = is_users_own(value) and not own_name(value)
        return {name: fingerprint(each) for name, each in _public_attributes(value).items()} if is_instance else {}
    except Exception:
        return {}


def of_code(code: CodeType) -> Hashable:
    """Without line numbers, which change when a comment is added above."""
    return code.co_code, code.co_names, tuple(map(_of_constant, code.co_consts))


def _of_constant(constant: object) -> Hashable:
    if isinstance(constant, CodeType):
        return of_code(constant)
    return frozenset(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


class _Describer:
    def __init__(self) -> None:
        self.budget = _OBJECTS
        self.bytes = _BYTES

    def flat(self, values: Any) -> Hashable:
        """All of a long run of numbers or strings, of which `each` sees only a few."""
        if len(values) <= _ITEMS and self.bytes > 0 and {int, float, str, bool}.issuperset(map(type, values)):
            self.bytes -= 100 * len(values)
            return hash(tuple(values))
        return None

    def each(self, values: Any, depth: int) -> Hashable:
        return tuple(self.describe(value, depth - 1) for value in list(islice(values, self.budget)))

    def describe(self, value: Any, depth: int) -> Hashable:
        cls = type(value)
        self.budget = max(self.budget - 1, 0)
        if cls in (str, bytes, bytearray):
            sample = value[:: len(value) // (100 * _SAMPLE) + 1]
            return len(value), bytes(sample) if cls is bytearray else sample
        if cls in ATOMS:
            return hex(value) if cls is int else repr(value)  # -1 and -2 hash alike, and each NaN differently
        if depth == 0:
            return None
        if is_a(value, dict):
            keys, values = dict.keys(value), dict.values(value)
            return len(keys), self.each(values, depth), self.each(keys, depth), self.flat(values)
        if cls in (list, tuple):
            return len(value), self.each(value[:: len(value) // _OBJECTS + 1], depth), self.flat(value)
        if cls in (set, frozenset):
            return len(value), frozenset(each for each in islice(value, _SAMPLE) if type(each) in ATOMS)
        if cls is FunctionType:
            return of_code(value.__code__), self.each(_held_by(value), depth)
        if cls in (staticmethod, classmethod, property):
            return self.describe(value.fget if cls is property else value.__func__, depth)
        if is_a(value, ModuleType):
            return attributes(value).get("__name__")
        if is_a(value, type):
            members = [each for name, each in vars(value).items() if _is_written_by_user(name, each)]
            return value.__name__, self.each(members, depth) if is_from_notebook(value) else None
        if (wrapped := attributes(value).get("__wrapped__")) is not None:
            return self.describe(wrapped, depth)
        if _is_described_by_attributes(value):
            return cls.__name__, self.describe(_public_attributes(value), depth)
        return self.describe_library_object(value, depth)

    def describe_library_object(self, value: Any, depth: int) -> Hashable:
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        cls = type(value)
        if numpy is not None and is_a(value, numpy.generic):
            return bytes(value.tobytes())
        if numpy is not None and cls is numpy.ndarray and _owns_its_memory(value, numpy):
            is_contiguous = value.flags.c_contiguous or value.flags.f_contiguous
            if value.nbytes <= self.bytes and is_contiguous and not value.dtype.hasobject:
                self.bytes -= value.nbytes
                return value.shape, xxhash.xxh3_64_intdigest(value.ravel("K").view("u1").data)
            sample = value.flat[:: value.size // _SAMPLE + 1]
            return value.shape, self.each(sample, depth) if value.dtype.hasobject else sample.tobytes()
        if pandas is not None and cls is pandas.DataFrame:
            columns = (column for _, column in islice(value.items(), _COLUMNS))
            return value.shape, self.each(columns, depth + 1)
        if pandas is not None and numpy is not None and cls is pandas.Series:
            is_numeric = isinstance(value.dtype, numpy.dtype) and not value.dtype.hasobject
            if is_numeric and value.nbytes <= self.bytes:
                return self.describe(value.to_numpy().copy(), depth)
            return len(value), repr(value.iloc[:: len(value) // _OBJECTS + 1].tolist())
        if cls.__module__.partition(".")[0] in ("pathlib", "datetime", "decimal", "fractions", "re", "enum"):
            return repr(value)
        if cls.__name__ in ("_tuplegetter", "member_descriptor"):  # a named tuple's field, or a slot
            return cls.__name__
        # Its insides may change by themselves, or be shared with the workers, as `multiprocessing.Value`'s are.
        return id(value)


def _is_described_by_attributes(value: object) -> bool:
    if any(base.__name__ in ("BaseEstimator", "SimpleNamespace", "Namespace") for base in type(value).__mro__):
        return True
    return is_users_own(value) and not own_name(value)


def _public_attributes(value: object) -> dict[str, object]:
    """The others are often caches, which using the object in the kernel fills without changing any result."""
    return {
        name: each
        for name, each in attributes(value).items()
        if not name.startswith("_") and type(class_attribute(type(value), name)).__name__ != "cached_property"
    }


def _held_by(function: FunctionType) -> list[object]:
    held: list[object] = [function.__defaults__, function.__kwdefaults__]
    if "__class__" not in function.__code__.co_freevars:
        held += [cell.cell_contents for cell in function.__closure__ or ()]
    return held


def _is_written_by_user(name: str, member: object) -> bool:
    is_method = type(member) is FunctionType and member.__code__.co_filename != "<string>"
    return is_method or not name.startswith(("__", "_abc_"))


def _owns_its_memory(array: Any, numpy: ModuleType) -> bool:
    """False for a view of shared memory or of a file, where forked workers do see changes."""
    while type(array) is numpy.ndarray:
        array = array.base
    return array is None
