"""Remembers a value that a statement of an unmarked cell saw, without changing how the notebook behaves.

Most unmarked cells are never made portable, so a memento must cost the user nothing:

- It keeps nothing alive. It refers to the value weakly, or by its id where Python allows no weak reference.
- It runs none of the user's code. An instance is read through its `__dict__`, and never asked to pickle itself.
- It copies nothing large. Of a large value it keeps at most a digest, which shows later whether that has changed.

The copy is a pickle that never leaves the kernel. Functions, classes and whatever else cannot be copied stay outside
it, in a list of references.
"""

from __future__ import annotations

import enum
import functools
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable, is_instance, own_variables

LARGEST_COPY = 1024 * 1024
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built into the interpreter
_MOST_OBJECTS = 2000  # other than numbers, strings and built-in containers, which pickle copies by itself
# The objects of these packages and types are plain data, and pickling one has no side effect.
_DATA_PACKAGES = frozenset(
    {"array", "collections", "datetime", "decimal", "fractions", "numpy", "pandas", "pathlib", "pyarrow", "random"}
    | {"re", "uuid", "zoneinfo"}
)
_DATA_TYPES = (*ATOMS, slice, SimpleNamespace, functools.partial, MethodType, BuiltinFunctionType)

Reference = Callable[[], Any]  # gives the object, or ABSENT once it is gone


class Memento:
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


def _reference_to(obj: Any, *, may_stand_in: bool) -> Reference:
    """A way back to the object that does not keep any of the user's data alive."""
    if _costs_nothing_to_hold(obj):
        return lambda: obj
    if not type(obj).__weakrefoffset__:
        return lambda: ABSENT
    return weak_reference(obj, _bare_copy(obj) if may_stand_in else ABSENT)


def weak_reference(obj: object, fallback: object = ABSENT) -> Reference:
    weak = weakref.ref(obj)
    return lambda: fallback if (alive := weak()) is None else alive


def _costs_nothing_to_hold(obj: Any) -> bool:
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
        self._references: list[Reference] = []
        self._objects = 0
        try:
            _Pickler(self).dump(value)
        except _TooLarge:
            self.is_large = True
        except Exception:  # a library's object turned out not to be picklable, or the value is nested too deeply
            pass
        else:
            self.digest = self._hash.digest()
        if self.is_large or self.digest is None:
            self._data, self._references = bytearray(), []

    def write(self, piece: Any) -> None:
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
        if obj is _referred or obj is _new_instance or obj is _set_variables:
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
        if _is_plain_instance(obj):
            return _new_instance, (kind,), dict(own_variables(obj)), None, None, _set_variables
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
        objects = [reference() for reference in self._references]
        if not self._data or any(each is ABSENT for each in objects):
            return ABSENT
        return _Unpickler(self._data, objects).load()


class _Pickler(pickle.Pickler):
    def __init__(self, copy: _Copy) -> None:
        super().__init__(copy, protocol=5)
        self._copy = copy

    def reducer_override(self, obj: object) -> Any:
        return self._copy.reduce(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytearray, objects: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def find_class(self, module: str, name: str) -> Any:
        is_reference = (module, name) == (__name__, _referred.__name__)
        return self._objects.__getitem__ if is_reference else super().find_class(module, name)


def _is_plain_instance(obj: object) -> bool:
    """Whether all of its state is in its `__dict__`, and a copy could stand for it.

    An enum's member, a marker without attributes, and a library's callable, such as `numba.float64`, are known by
    their identity.
    """
    kind = type(obj)
    if is_instance(obj, type | enum.Enum | ModuleType) or not own_variables(obj):
        return False
    if callable(obj) and is_importable(kind):
        return False
    is_in_python = all(base is object or base.__flags__ & _HEAP_TYPE for base in kind.__mro__)
    return is_in_python and kind.__basicsize__ <= _Plain.__basicsize__


class _Plain:
    """An instance of a class that has slots, or state in C, is larger than one of these."""


def _writes_to_tensor(obj: Any) -> int:
    """torch counts the changes that are made to a tensor in place."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return obj._version if type(obj) is tensor and not obj.is_inference() else 0


def _referred(index: int) -> Any:
    """Names an object that stays outside the copy. `_Unpickler` puts a look-up in its place."""
    raise LookupError(index)


def _new_instance(kind: type) -> object:
    return object.__new__(kind)


def _set_variables(obj: object, variables: dict[str, object]) -> None:
    object.__getattribute__(obj, "__dict__").update(variables)
