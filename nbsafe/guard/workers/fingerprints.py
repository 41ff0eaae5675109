"""Tells whether a value has changed in a way that its user would call a change.

The kernel takes a fingerprint of every variable when it forks (NB301), and a worker of its task's globals around the
task (NB401). What is sent to workers never depends on one: snapshots use the exact comparison in
`snapshot/pickling/contents.py`. That would not serve here, because a fingerprint must

- run none of the value's code, since most variables have nothing to do with the call;
- cost a few milliseconds at most, and keep nothing alive, so a very large value is sampled;
- stay the same when an unchanged cell is run again, or when reading an object fills a cache inside it.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import xxhash

from nbsafe.guard.objects import (
    ATOMS,
    attributes,
    class_attribute,
    is_a,
    is_from_notebook,
    is_process_wide,
    is_users_own,
    own_name,
)
from nbsafe.snapshot.pickling.arrays import shares_memory

_OBJECTS = 300
_DEPTH = 8
_SAMPLE = 1000
_COLUMNS = 50
_BYTES = 32_000_000  # of arrays, read whole
_ITEMS = 100_000  # of one flat list or dict, read whole
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)
_RECORD_CLASSES = ("BaseEstimator", "SimpleNamespace", "Namespace")
_SHOWN_BY_REPR = ("pathlib", "datetime", "decimal", "fractions", "re", "enum")


def fingerprint(value: object, *, inside_libraries: bool = False) -> int:
    """A number that changes with the value. Only two from the same process can be compared.

    A library's object counts as unchanged, since a client or a thread changes by itself; unless `inside_libraries`.
    Equal fingerprints do not prove that nothing has changed, as only a part of the value may have been read.
    """
    try:
        return hash(_Describer(inside_libraries).describe(value, _DEPTH))
    except Exception:  # another thread is changing it, or its class is odd
        return id(value)


def of_attributes(value: object) -> dict[str, int]:
    """The fingerprint of each public attribute, for an instance of one of the user's classes. Else it is empty."""
    with contextlib.suppress(Exception):  # its class is odd
        if is_users_own(value) and not own_name(value):
            return {name: fingerprint(each) for name, each in _state_of(value).items()}
    return {}


def of_code(code: CodeType) -> Hashable:
    """What the code does, without its line numbers, which change when a comment is added above."""
    return code.co_code, code.co_names, tuple(map(_of_constant, code.co_consts))


def _of_constant(constant: object) -> Hashable:
    if isinstance(constant, CodeType):
        return of_code(constant)
    return frozenset(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


class _Describer:
    """Turns a value into nested tuples, until it has used up its allowance of objects and of bytes."""

    def __init__(self, inside_libraries: bool) -> None:
        self.inside_libraries = inside_libraries
        self.objects_left, self.bytes_left = _OBJECTS, _BYTES
        self.opaque: set[type] = set()  # the classes whose instances have been described by their identity alone

    def describe(self, value: Any, depth: int) -> Hashable:
        """Something hashable that stands for the value. `depth` is how many more levels may be entered."""
        cls = type(value)
        self.objects_left = max(self.objects_left - 1, 0)
        if cls in (str, bytes, bytearray):
            sample = value[:: len(value) // _ITEMS + 1]
            return len(value), bytes(sample) if cls is bytearray else sample
        if cls in ATOMS:
            return hex(value) if cls is int else repr(value)  # -1 and -2 hash alike, and each NaN differently
        if depth == 0 or cls in self.opaque:
            return id(value) if depth else None
        if is_a(value, dict):
            keys, values = dict.keys(value), dict.values(value)
            return len(keys), self.each(values, depth), self.each(keys, depth), self.flat(values)
        if base := next((base for base in _SEQUENCES if issubclass(cls, base)), None):
            items = value if cls in (list, tuple) else list(base.__iter__(value))
            return len(items), self.each(items[:: len(items) // _OBJECTS + 1], depth), self.flat(items)
        if cls in (set, frozenset):
            members = list(islice(value, _SAMPLE))
            tuples = self.each((each for each in members if type(each) is tuple), depth)
            return len(value), frozenset(each for each in members if type(each) in ATOMS), frozenset(tuples)
        return self.describe_code(value, depth) or self.describe_data(value, depth) or self.describe_other(value, depth)

    def each(self, values: Iterable[Any], depth: int) -> tuple[Hashable, ...]:
        """Describes as many of the first values as the allowance of objects leaves room for."""
        sample = list(islice(values, self.objects_left))
        self.objects_left -= len(sample) // 2  # set aside now, or each level would take the whole allowance again
        return tuple(self.describe(value, depth - 1) for value in sample)

    def flat(self, values: Collection[Any]) -> Hashable:
        """A hash of all of a long run of numbers or strings, of which `each` sees only a few. None for other values."""
        if len(values) <= _ITEMS and self.bytes_left > 0 and {int, float, str, bool}.issuperset(map(type, values)):
            self.bytes_left -= 100 * len(values)
            return hash(tuple(values))
        return None

    def describe_code(self, value: Any, depth: int) -> Hashable:
        """For a function, class or module; None for anything else."""
        cls = type(value)
        if cls is FunctionType:
            held = [value.__defaults__, value.__kwdefaults__]
            if "__class__" not in value.__code__.co_freevars:
                held += [cell.cell_contents for cell in value.__closure__ or ()]
            return of_code(value.__code__), self.each(held, depth)
        if cls in (staticmethod, classmethod, property):
            return self.each([value.fget if cls is property else value.__func__], depth)
        if is_a(value, ModuleType):
            return str(attributes(value).get("__name__"))
        if is_a(value, type):
            members = [each for name, each in vars(value).items() if _is_written_by_user(name, each)]
            return value.__name__, self.each(members, depth) if is_from_notebook(value) else None
        if cls.__name__ in ("_tuplegetter", "member_descriptor"):  # a named tuple's field, or a slot
            return cls.__name__
        wrapped = attributes(value).get("__wrapped__")
        return None if wrapped is None else self.each([wrapped], depth)

    def describe_data(self, value: Any, depth: int) -> Hashable:
        """For the arrays and tables of NumPy, pandas and PyTorch; None for anything else."""
        numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
        cls = type(value)
        if numpy is None:
            return None
        if is_a(value, numpy.generic):
            return cls.__name__, bytes(value.tobytes())
        # Every process sees a write to shared memory, so no worker is behind and no write is lost.
        if cls is numpy.ndarray and shares_memory(value):
            return id(value)
        if cls is numpy.ndarray:
            is_contiguous = value.flags.c_contiguous or value.flags.f_contiguous
            if value.nbytes <= self.bytes_left and is_contiguous and not value.dtype.hasobject:
                self.bytes_left -= value.nbytes
                layout = value.shape, value.strides, value.dtype.str
                return layout, xxhash.xxh3_64_intdigest(value.ravel("K").view("u1").data)
            sample = value.flat[:: value.size // _SAMPLE + 1]
            return value.shape, self.each(sample, depth) if value.dtype.hasobject else sample.tobytes()
        if pandas is not None and cls is pandas.DataFrame:
            columns = tuple(self.describe(column, depth) for _, column in islice(value.items(), _COLUMNS))
            return value.shape, _some_labels(value.columns), columns
        if pandas is not None and cls is pandas.Series:
            is_numeric = isinstance(value.dtype, numpy.dtype) and not value.dtype.hasobject
            if is_numeric and value.nbytes <= self.bytes_left:
                return _some_labels(value.index), self.describe(value.to_numpy().copy(), depth)
            return len(value), _some_labels(value.index), repr(value.iloc[:: len(value) // _OBJECTS + 1].tolist())
        if self.inside_libraries and torch is not None and is_a(value, torch.Tensor):
            return id(value), None if value.is_shared() else value._version  # private: it counts changes in place
        return None

    def describe_other(self, value: Any, depth: int) -> Hashable:
        """For any other object: by its repr if that is its value, by its attributes if it is a record, or by its id.

        A record is an instance of one of the user's classes, a scikit-learn estimator or a namespace.
        """
        cls = type(value)
        if cls.__module__.partition(".")[0] in _SHOWN_BY_REPR:
            return repr(value)
        is_record = is_users_own(value) or any(base.__name__ in _RECORD_CLASSES for base in cls.__mro__)
        if is_record and not own_name(value):
            return cls.__name__, self.describe(_state_of(value, self.inside_libraries), depth)
        if self.inside_libraries and not is_process_wide(value):
            return id(value), self.describe(_state_of(value, with_private_containers=True), depth)
        self.opaque.add(cls)
        return id(value)


def _some_labels(index: Any) -> str:
    return repr(index[:: len(index) // _COLUMNS + 1].tolist())


def _state_of(value: object, with_private_containers: bool = False) -> dict[str, object]:
    """Its public attributes, and for the user's own classes its public slots.

    The others, like a `cached_property`, are often caches, which fill without changing any result. With
    `with_private_containers`, a private dict, list or set counts too, unless "cache" is in its name.
    """
    cls, state = type(value), attributes(value)
    if is_users_own(value):
        for slot in [
            each for base in cls.__mro__ for each in vars(base).values() if type(each) is MemberDescriptorType
        ]:
            state[slot.__name__] = _slot_value(slot, value)

    def is_state(name: str) -> bool:
        if type(class_attribute(cls, name)).__name__ == "cached_property":
            return False
        is_container = type(state[name]) in (dict, list, set) and "cache" not in name
        return not name.startswith("_") or (with_private_containers and is_container)

    return {name: each for name, each in state.items() if is_state(name)}


def _slot_value(slot: MemberDescriptorType, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:  # it has not been set
        return None


def _is_written_by_user(name: str, member: object) -> bool:
    """As opposed to what Python or a dataclass puts into a class."""
    is_method = type(member) is FunctionType and member.__code__.co_filename != "<string>"
    return is_method or not name.startswith(("__", "_abc_"))
