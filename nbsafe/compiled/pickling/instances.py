"""Pickles what lives in numba's memory: jitclass instances, structrefs and typed containers, linked in any way.

Two things keep this from being a reducer that lists an object's fields:

- Python sees these objects through wrappers, which numba makes afresh at each access: `node.next is node.next` is
  false. pickle's memo goes by identity, so it would save a shared object twice, and a ring for ever. Each object
  therefore gets one stand-in, found by its address, which the memo keeps alive.
- A linked list may be deeper than pickle can recurse. So an object is first saved empty. Its contents wait in a queue,
  and the pickler drains that through `_SaveRest`, whose reducers run only when it gets to them.

For a list `a -> b`, the pickle amounts to this, where each name is made once and then found in the memo:

    _finish(a := _allocate(...), steps=[(a, [b := _allocate(...)]), (b, [None])])

`_finish` fills the objects in the receiver. The stand-ins' `parts` and `is_lasting` are for the kernel's check for
changes, which reads a value without a real pickler: what each stands for, and whether it is the same object next time.
"""

from __future__ import annotations

import functools
import pickle
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba.core import types
from numba.experimental.jitclass import _box

from nbsafe import compiled
from nbsafe.compiled import kinds, numba_types, settings
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.pickling import struct_fields, typed_containers
from nbsafe.entry_points import entry_point
from nbsafe.hooks.state import InheritedState

T = TypeVar("T")
_NATIVE = (Kind.INSTANCE, Kind.STRUCTREF, *kinds.CONTAINERS)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class _Instances(InheritedState):
    def __init__(self) -> None:
        self.stand_ins: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self.saving = threading.local()  # `.queue` is a weak reference, set by `_Resume`
        self.callbacks: dict[int, object] = {}  # by id; see `_keep_functions`


def _stand_in(key: object, make: Callable[[Any], T], obj: object) -> T:
    """The one stand-in for what is at this place in memory, for as long as some pickler holds it."""
    stand_ins = _Instances.here().stand_ins
    found: T = stand_ins.get(key) or stand_ins.setdefault(key, make(obj))
    return found


# The sender


def reduce_native(obj: Any) -> tuple[Any, ...]:
    """Pickles an instance, a structref or a typed container, with every other such object that it leads to."""
    queue = _Backlog()
    return _finish, (queue.add(obj), _SaveRest(queue, 1))


class _Backlog:
    """The objects that have been saved empty, and whose contents are still to be saved."""

    def __init__(self) -> None:
        self.waiting: deque[_EmptyObject] = deque()
        self._seen: set[_EmptyObject] = set()

    def add(self, obj: Any) -> _EmptyObject:
        """Gives the stand-in for `obj`. The first time that this queue meets it, its contents are queued."""
        empty = _stand_in(_address(obj), _EmptyObject, obj)
        if empty not in self._seen:
            self._seen.add(empty)
            self.waiting.append(empty)
        return empty

    def replace(self, value: Any) -> object:
        """`value`, with stand-ins for whatever in it may be shared."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray):
            key = (value.ctypes.data, value.shape, value.strides, value.dtype)
            return _stand_in(key, _SharedArray, value)
        if isinstance(value, tuple | list):
            make = getattr(value, "_make", type(value))  # a named tuple's constructor takes its items apart
            return make([self.replace(item) for item in value])
        return self.add(value) if kinds.kind_of(value) in _NATIVE else value


def _address(obj: Any) -> int:
    """Where the object's data is in numba's memory. All the wrappers around one object give the same."""
    match kinds.kind_of(obj):
        case Kind.INSTANCE:
            return int(_box.box_get_dataptr(obj))
        case Kind.STRUCTREF:
            return int(obj._meminfo.data)
    return int(obj._opaque.data)


def _access(typ: Any) -> Any:
    """The module that has `allocate`, `read`, `write` and `compile_ahead` for objects of this type."""
    return struct_fields if isinstance(typ, types.ClassInstanceType | types.StructRef) else typed_containers


class _EmptyObject:
    """The stand-in for one object in numba's memory. It unpickles to a new object of that type, still empty."""

    is_lasting = True

    def __init__(self, obj: Any) -> None:
        self.contents = _NativeContents(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        obj = self.contents.obj
        # Naming a structref's class brings along the registrations that box it.
        proxy_class: Any = type(obj) if kinds.kind_of(obj) is Kind.STRUCTREF else None
        return _allocate, (obj._numba_type_, _prepare(obj._numba_type_), proxy_class)

    def parts(self) -> list[object]:
        """What the check for changes is to read. A wrapper comes before the contents, as its reducer starts a queue."""
        return [self.__reduce__(), self.contents.obj, self.contents]


class _NativeContents:
    """Unpickles to a list with one item: the object's values. A pickler that has met it before does not look again.

    `_finish` takes the item out. So an object that two values in one pickle share is filled only once.
    """

    is_lasting = True

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._read(_Instances.here().saving.queue()),)

    def parts(self) -> list[object]:
        return self._read(_Backlog())

    def _read(self, queue: _Backlog) -> list[object]:
        return [queue.replace(_access(self.obj._numba_type_).read(self.obj))]


class _SaveNext:
    """Saves the next object in the queue, whichever that is by the time the pickler gets here.

    It unpickles to one step for `_finish`, `(object, (), contents)`, or to `()` if the queue was empty.
    """

    def __init__(self, queue: _Backlog) -> None:
        self._queue = queue

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._queue.waiting:
            return tuple, ()
        empty = self._queue.waiting.popleft()
        return tuple, ((empty, _Resume(self._queue), empty.contents),)


class _Resume:
    """Tells the contents that come next which queue to add to.

    They may be shared between pickles, so they cannot hold it. And saving the empty object's class, just before, may
    have pickled other objects on this thread, with queues of their own.
    """

    def __init__(self, queue: _Backlog) -> None:
        self._queue = queue

    def __reduce__(self) -> tuple[Any, ...]:
        _Instances.here().saving.queue = weakref.ref(self._queue)
        return tuple, ()


class _SaveRest:
    """Unpickles to `(steps, rest)`, or to `()` once the queue is empty.

    Each `rest` has twice as many steps, so the pickle's depth grows only with the logarithm of the number of objects.
    """

    is_lasting = False

    def __init__(self, queue: _Backlog, count: int) -> None:
        self._queue, self._count = queue, count

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._queue.waiting:
            return tuple, ()
        steps = [_SaveNext(self._queue) for _ in range(self._count)]
        return tuple, ((steps, _SaveRest(self._queue, 2 * self._count)),)

    def parts(self) -> list[object]:
        return []


class _SharedArray:
    """Unpickles to an array that is a field or an item. Like the objects, it gets a new wrapper at each access."""

    is_lasting = True

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _writable, (self._array,)

    def parts(self) -> list[object]:
        return [self._array]


@functools.cache
def _prepare(typ: Any) -> str:
    """Checks that objects of this type can travel, and compiles what the receiver needs. Returns the layout."""
    for part in numba_types.parts_of(typ):
        if isinstance(part, types.RawPointer | types.CPointer | types.MemInfoPointer) or part == types.pyobject:
            raise pickle.PicklingError(f"cannot pickle {_title(typ)}: it holds a {part}, an address in this process")
    if isinstance(typ, types.ClassInstanceType) and not kinds.can_travel(typ.class_type):
        raise pickle.PicklingError(f"cannot pickle {_title(typ)}: its class is not from a %%portable cell or a module")
    if settings.limit_bytes():
        _access(typ).compile_ahead(typ)
    return _layout(typ)


def _title(typ: Any) -> str:
    return f"an instance of the jitclass {typ.classname}" if isinstance(typ, types.ClassInstanceType) else f"a {typ}"


@functools.cache
def _layout(typ: Any) -> str:
    """A jitclass's name and fields, without addresses; "" for any other type.

    A file may be opened where the class has other fields, so `_allocate` compares this with the receiver's.
    """
    return re.sub("#[0-9a-f]+", "", typ.name) if isinstance(typ, types.ClassInstanceType) else ""


# The receiver


@entry_point
def _writable(array: Any) -> Any:
    """Copies a read-only array, such as joblib's memory map of a large one. Compiled code writes without looking."""
    return array if array.flags.writeable and array.flags.aligned else np.array(array, order="A")


@entry_point
def _allocate(typ: Any, layout: str, proxy_class: type | None) -> Any:
    """Makes an empty object of this type. `proxy_class` is not used: unpickling it has done what was needed."""
    compiled.install_for_good()
    if layout != _layout(typ):
        raise pickle.UnpicklingError(f"cannot load {_title(typ)}: its fields have changed since it was saved")
    return _access(typ).allocate(typ)


@entry_point
def _finish(root: Any, steps: Any) -> Any:
    """Fills every object with its contents, and returns the one that was pickled."""
    if isinstance(root, _EmptyObject):  # `copy.copy` calls this without copying the arguments
        return _shallow_copy(root.contents.obj)
    # Flatten the nested `(steps, rest)` pairs that `_SaveRest` has made.
    filling = []
    while steps:
        some, steps = steps
        for obj, _, contents in filter(None, some):
            if contents:  # or else an earlier `_finish` in this pickle has filled it
                filling.append((obj, contents.pop()))
    # A Dict or Set hashes its keys, so they must be whole by then.
    for obj, values in sorted(filling, key=lambda pair: kinds.kind_of(pair[0]) in (Kind.DICT, Kind.SET)):
        if _holds_functions(obj._numba_type_):
            _keep_functions(values)
        _access(obj._numba_type_).write(obj, values)
    return root


@functools.cache
def _holds_functions(typ: Any) -> bool:
    return any(isinstance(part, types.FunctionType | types.Dispatcher) for part in numba_types.parts_of(typ))


def _keep_functions(value: object) -> None:
    """Keeps alive the functions among a field's values. The field holds only an address."""
    if isinstance(value, tuple | list):
        for item in value:
            _keep_functions(item)
    elif callable(value):
        _Instances.here().callbacks[id(value)] = value


def _shallow_copy(obj: Any) -> Any:
    """What `copy.copy` gives: for an instance or a structref, a new one whose fields hold the same values."""
    if kinds.kind_of(obj) in kinds.CONTAINERS:  # another wrapper around the same items, as without nbsafe
        twin = object.__new__(type(obj))
        vars(twin).update(vars(obj))
        return twin
    twin = struct_fields.allocate(obj._numba_type_)
    struct_fields.write(twin, struct_fields.read(obj))
    return twin
