"""Remembers a value that a statement of an unmarked cell saw, without changing how the notebook behaves.

Most unmarked cells are never made portable, so a memento must cost the user nothing:

- It keeps nothing alive. It refers to the value weakly, or by its id where Python allows no weak reference.
- It runs none of the user's code. An instance is read through its `__dict__` and slots, and never pickles itself.
- It copies nothing large. Of a large value it keeps at most a digest, which shows later whether that has changed.

The copy is a pickle that never leaves the kernel. Functions, classes and whatever else cannot be copied stay outside
it, in a list of references.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import io
import pickle
import struct
import sys
import weakref
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import xxhash

from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable, is_instance, own_variables

LARGEST_COPY = 1024 * 1024
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into the interpreter
_POINTER = struct.calcsize("P")
_BASES = (collections.OrderedDict, dict, list, set, tuple, frozenset, object)
_MOST_OBJECTS = 2000  # other than numbers, strings and built-in containers, which pickle copies by itself
# The objects of these packages and types are plain data, and pickling one has no side effect.
_DATA_PACKAGES = frozenset(
    {"array", "collections", "datetime", "decimal", "fractions", "numpy", "pandas", "pathlib", "pyarrow", "random"}
    | {"re", "uuid", "zoneinfo"}
)
_DATA_TYPES = (*ATOMS, slice, SimpleNamespace, functools.partial, MethodType, BuiltinFunctionType)

Getter = Callable[[], Any]  # gives the object, or ABSENT once it is gone


class Memento:
    """One value, as it was at one time.

    Without `copy` it only knows the object again. With `digest_if_large`, it reads all of a large value once, so that a
    change to it can be seen.
    """

    def __init__(self, value: object, *, copy: bool = True, digest_if_large: bool = False) -> None:
        self._identity = (id(value), id(type(value)))
        self._reference = _reference_to(value, may_stand_in=copy)
        self._digests_large = digest_if_large
        is_text = type(value) in (str, bytes)
        self.is_large = is_text and self._reference() is ABSENT
        self._copy: _Copy | None = None
        if copy and type(value) not in ATOMS and not is_instance(value, FunctionType | type | ModuleType):
            self._copy = _Copy(value, digest_if_large)
            self.is_large = self._copy.is_large

    @property
    def is_comparable(self) -> bool:
        """False if a change to the value would not be seen."""
        return self._copy is None or self._copy.digest is not None

    def is_of(self, value: object) -> bool:
        """Whether this is the very object. Where it could not be referred to, its address has to tell."""
        held = self._reference()
        if held is not ABSENT or type(value).__weakrefoffset__:
            return held is value
        return self._identity == (id(value), id(type(value)))

    def original(self, places: Iterable[object] = ()) -> Any:
        """The object, if it can be referred to or is among `places`; or else ABSENT."""
        held = self._reference()
        return held if held is not ABSENT else next(filter(self.is_of, places), ABSENT)

    def has_changed(self, original: object) -> bool:
        """Whether the object is known to differ from what it was."""
        if self._copy is None or self._copy.digest is None:
            return False
        return _Copy(original, self._digests_large).digest != self._copy.digest

    def recall(self, original: object) -> Any:
        """The value as it was: the original if that is unchanged, or else a copy. ABSENT if there is none."""
        if original is not ABSENT and not self.has_changed(original):
            return original
        return ABSENT if self._copy is None else self._copy.load()


def _reference_to(obj: Any, *, may_stand_in: bool) -> Getter:
    """A way back to the object that does not keep any of the user's data alive."""
    if _costs_nothing_to_hold(obj):
        return lambda: obj
    if not type(obj).__weakrefoffset__:
        return lambda: ABSENT
    return weak_reference(obj, _bare_copy(obj) if may_stand_in else ABSENT)


def weak_reference(obj: object, fallback: object = ABSENT) -> Getter:
    weak = weakref.ref(obj)
    return lambda: fallback if (alive := weak()) is None else alive


def _costs_nothing_to_hold(obj: Any) -> bool:
    """Whether the object is small and holds nothing, or lives as long as the process anyway."""
    kind = type(obj)
    if kind in (str, bytes):
        return len(obj) <= LARGEST_COPY
    if kind is BuiltinFunctionType:
        return obj.__self__ is None or is_instance(obj.__self__, ModuleType | type)
    if kind in ATOMS or kind in (object, CodeType):
        return True
    is_librarys = callable(obj) and kind.__module__ in ("builtins", "numpy") and not kind.__weakrefoffset__
    return is_librarys and is_importable(obj)  # such as `np.sin`, which cannot be referred to weakly


def _bare_copy(obj: Any) -> Any:
    """A stand-in for a function that holds nothing but code; ABSENT for any other object.

    Running a decorator's cell again frees the old decorator, which a worker needs for what that one decorated.
    """
    if type(obj) is not FunctionType or obj.__closure__ or vars(obj):
        return ABSENT
    keyword_defaults = obj.__kwdefaults__ or {}
    if not all(map(_costs_nothing_to_hold, [*(obj.__defaults__ or ()), *keyword_defaults.values()])):
        return ABSENT
    copy = FunctionType(obj.__code__, obj.__globals__, obj.__name__, obj.__defaults__)
    copy.__kwdefaults__ = dict(keyword_defaults) or None
    return copy


class _TooLarge(Exception):
    pass


class _Copy:
    """A value's pickle and its digest. Of a large value, there is the digest alone, or nothing."""

    def __init__(self, value: object, digests_large: bool) -> None:
        self.is_large = False
        self.digest: bytes | None = None
        self._digests_large, self._hash = digests_large, xxhash.xxh3_128()
        self._data = bytearray()
        self._references: list[Getter] = []
        self._root, self._objects = id(value), 0
        try:
            _CopyWriter(self).dump(value)
        except _TooLarge:
            self.is_large = True
        except Exception:  # such as a connection, or a value that is nested too deeply
            pass
        else:
            self.digest = self._hash.digest()
        if self.is_large or self.digest is None:
            self._data, self._references = bytearray(), []

    def write(self, piece: Any) -> None:
        """Takes the next piece of the pickle."""
        view = piece.raw() if type(piece) is pickle.PickleBuffer else piece
        if len(self._data) + len(view) > LARGEST_COPY:
            self._turn_out_large()
        self._hash.update(view)
        if not self.is_large:
            self._data += view

    def _turn_out_large(self) -> None:
        if not self._digests_large:
            raise _TooLarge
        self.is_large = True

    def reduce(self, obj: Any) -> Any:
        """Says how to pickle anything but a number, a string or a built-in container."""
        if obj is _referred or obj is _new_instance or obj is _set_state:
            return NotImplemented
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise _TooLarge
        kind = type(obj)
        is_array = is_instance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))
        if is_array and obj.nbytes > LARGEST_COPY:
            self._turn_out_large()
            self._digest_array(obj)
            return str, (f"{obj.shape} {obj.dtype}",)
        if kind in _DATA_TYPES or (str(kind.__module__).partition(".")[0] in _DATA_PACKAGES and not callable(obj)):
            return NotImplemented
        if reduced := _reduce_instance(obj):
            return reduced
        if self._objects == 1 and id(obj) == self._root and not _is_constant(obj) and not _is_tensor(obj):
            raise TypeError("the value has state that cannot be read")
        self._references.append(_reference_to(obj, may_stand_in=False))
        self._hash.update(f"{id(obj)} {_writes_to_tensor(obj)}".encode())
        return _referred, (len(self._references) - 1,)

    def _digest_array(self, array: Any) -> None:
        """A piece at a time, since a strided array has to be copied to be read."""
        if type(array).__name__ != "memmap":  # that would read a whole file
            rows = max(1, len(array) * LARGEST_COPY // array.nbytes)
            for start in range(0, len(array), rows):
                self._hash.update(array[start : start + rows].tobytes())

    def load(self) -> Any:
        """A new object with the old value. ABSENT if there is no copy, or if something that it refers to is gone."""
        objects = [reference() for reference in self._references]
        if not self._data or any(each is ABSENT for each in objects):
            return ABSENT
        try:
            return _CopyLoader(self._data, objects).load()
        except Exception:  # an instance could not be made past its class's own methods
            return ABSENT


class _CopyWriter(pickle.Pickler):
    def __init__(self, copy: _Copy) -> None:
        super().__init__(copy, protocol=5)
        self._copy = copy

    def reducer_override(self, obj: object) -> Any:
        return self._copy.reduce(obj)


class _CopyLoader(pickle.Unpickler):
    """Loads a copy, with the objects that stayed outside it back in their places."""

    def __init__(self, data: bytearray, objects: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def find_class(self, module: str, name: str) -> Any:
        is_reference = (module, name) == (__name__, _referred.__name__)
        return self._objects.__getitem__ if is_reference else super().find_class(module, name)


def _reduce_instance(obj: Any) -> tuple[Any, ...] | None:
    """Takes apart an instance of a class that is written in Python, past any methods that the class overrides.

    None if it has state in C, or if a copy could not stand for it.
    """
    kind = type(obj)
    base: Any = next(each for each in _BASES if issubclass(kind, each))
    slots = _slots_of(kind)
    has_state_in_c = kind.__basicsize__ > base.__basicsize__ + _POINTER * (len(slots) + 2)  # a dict and a weak list
    if has_state_in_c or _is_constant(obj) or not kind.__flags__ & _HEAP_TYPE:
        return None
    values = {}
    for index, slot in enumerate(slots):
        with contextlib.suppress(AttributeError):  # it is not set
            values[index] = slot.__get__(obj)
    items = [] if base is object else list(base.items(obj) if issubclass(base, dict) else base.__iter__(obj))
    own: Any = own_variables(obj)
    variables: dict[str, object] = dict(dict.items(own))  # it may be the object itself, after `self.__dict__ = self`
    return _new_instance, (kind, base, items), (variables, values), None, None, _set_state


def _slots_of(kind: type) -> list[Any]:
    members = [member for cls in kind.__mro__ if "__slots__" in vars(cls) for member in vars(cls).values()]
    return [member for member in members if type(member) is MemberDescriptorType]


def _is_constant(obj: object) -> bool:
    """Whether the object is known by its identity, so that it need not be copied or compared.

    Such are an enum's member, a marker without attributes, a type hint, and a library's callable like `numba.float64`.
    """
    kind = type(obj)
    if is_instance(obj, FunctionType | type | ModuleType | enum.Enum) or kind.__module__ in ("typing", "types"):
        return kind is not SimpleNamespace
    if callable(obj):
        return kind.__module__ == "builtins" or is_importable(kind)
    has_no_room = kind.__basicsize__ <= object.__basicsize__ + 2 * _POINTER and kind.__module__ != "builtins"
    return kind is object or (
        has_no_room and not (own_variables(obj) or _slots_of(kind) or is_instance(obj, _BASES[:-1]))
    )


def _writes_to_tensor(obj: Any) -> int:
    """torch counts the changes that are made to a tensor in place."""
    return obj._version if _is_tensor(obj) and not obj.is_inference() else 0


def _is_tensor(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)


def _referred(index: int) -> Any:
    """Names an object that stays outside the copy. `_CopyLoader` puts a look-up in its place."""
    raise LookupError(index)


def _new_instance(kind: type, base: Any, items: list[Any]) -> object:
    """Makes an instance with these items, without calling any method of its own class."""
    if base in (tuple, frozenset):
        return base.__new__(kind, items)
    obj = base.__new__(kind)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    elif base is not object:
        base.__init__(obj, items)
    return obj


def _set_state(obj: object, state: tuple[dict[str, object], dict[int, object]]) -> None:
    variables, values = state
    if variables:
        object.__getattribute__(obj, "__dict__").update(variables)
    for index, value in values.items():
        _slots_of(type(obj))[index].__set__(obj, value)
