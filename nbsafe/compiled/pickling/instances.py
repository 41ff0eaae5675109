"""Pickling what lives in numba's memory: jitclass instances, structrefs and typed containers, linked in any way.

Python sees these through wrappers that are made afresh on each access, so pickle's memo cannot tell that two are one.
Each therefore gets a stand-in, found by its address, which the memo keeps alive. And a linked list is deeper than
pickle can recurse. So an object is first saved empty, and its contents later, from a queue that the pickler drains.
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
from nbsafe.compiled.pickling import struct_fields, type_reducers, typed_containers
from nbsafe.entry_points import entry_point
from nbsafe.hooks.state import InheritedState

T = TypeVar("T")
_NATIVE = (Kind.INSTANCE, Kind.STRUCTREF, *kinds.CONTAINERS)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class _Instances(InheritedState):
    def __init__(self) -> None:
        self.stand_ins: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self.saving = threading.local()  # .queue is that of the step which this thread's pickler has just saved
        self.callbacks: dict[int, object] = {}  # a field that holds a function does not keep it alive


def _stand_in(key: object, make: Callable[[Any], T], obj: object) -> T:
    stand_ins = _Instances.here().stand_ins
    found: T = stand_ins.get(key) or stand_ins.setdefault(key, make(obj))
    return found


def reduce_native(obj: Any) -> tuple[Any, ...]:
    queue = _Queue()
    return _finish, (queue.add(obj), _Steps(queue, 1))


class _Queue:
    def __init__(self) -> None:
        self.waiting: deque[_Shell] = deque()
        self._seen: set[_Shell] = set()

    def add(self, obj: Any) -> _Shell:
        shell = _stand_in(_address(obj), _Shell, obj)
        if shell not in self._seen:
            self._seen.add(shell)
            self.waiting.append(shell)
        return shell

    def replace(self, value: Any) -> object:
        """`value`, with stand-ins for whatever in it may be shared."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray):
            key = (value.ctypes.data, value.shape, value.strides, value.dtype)
            return _stand_in(key, _Array, value)
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))([self.replace(item) for item in value])
        return self.add(value) if kinds.kind_of(value) in _NATIVE else value


def _address(obj: Any) -> int:
    match kinds.kind_of(obj):
        case Kind.INSTANCE:
            return int(_box.box_get_dataptr(obj))
        case Kind.STRUCTREF:
            return int(obj._meminfo.data)
    return int(obj._opaque.data)


def _access(typ: Any) -> Any:
    return struct_fields if isinstance(typ, types.ClassInstanceType | types.StructRef) else typed_containers


class _Shell:
    """Unpickles to the object, still empty."""

    is_lasting = True  # for `pickling.states`, as are the `parts`

    def __init__(self, obj: Any) -> None:
        self.contents = _Contents(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        obj = self.contents.obj
        # Naming a structref's class brings along the registrations that box it.
        proxy_class: Any = type(obj) if kinds.kind_of(obj) is Kind.STRUCTREF else None
        return _allocate, _plan(obj._numba_type_, proxy_class)

    def parts(self) -> list[object]:
        """A wrapper comes before the contents, as only a wrapper's reducer starts a queue."""
        return [self.__reduce__(), self.contents.obj, self.contents]


class _Contents:
    """Unpickles to a list of its values. A pickler that has met it before does not look inside again."""

    is_lasting = True

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        queue = _Instances.here().saving.queue()
        return list, ([queue.replace(_access(self.obj._numba_type_).read(self.obj))],)

    def parts(self) -> list[object]:
        return [_Queue().replace(_access(self.obj._numba_type_).read(self.obj))]


class _Step:
    """Saves the next object in the queue, whichever that is by the time the pickler gets here."""

    def __init__(self, queue: _Queue) -> None:
        self._queue = queue

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._queue.waiting:
            return tuple, ()
        shell = self._queue.waiting.popleft()
        return tuple, ((shell, _Resume(self._queue), shell.contents),)


class _Resume:
    """Comes just before the contents: saving the shell's class may have pickled other objects on this thread."""

    def __init__(self, queue: _Queue) -> None:
        self._queue = queue

    def __reduce__(self) -> tuple[Any, ...]:
        _Instances.here().saving.queue = weakref.ref(self._queue)
        return tuple, ()


class _Steps:
    """Some steps, then twice as many if need be: the pickle's depth grows with the logarithm of the object count."""

    is_lasting = False

    def __init__(self, queue: _Queue, count: int) -> None:
        self._queue, self._count = queue, count

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._queue.waiting:
            return tuple, ()
        return tuple, (([_Step(self._queue) for _ in range(self._count)], _Steps(self._queue, 2 * self._count)),)

    def parts(self) -> list[object]:
        return []


class _Array:
    is_lasting = True

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _writable, (self._array,)

    def parts(self) -> list[object]:
        return [self._array]


@entry_point
def _writable(array: Any) -> Any:
    """Compiled code writes without looking, and joblib sends large arrays as read-only memory maps."""
    return array if array.flags.writeable and array.flags.aligned else np.array(array, order="A")


@functools.cache
def _plan(typ: Any, proxy_class: type | None) -> tuple[object, ...]:
    for part in numba_types.parts_of(typ):
        if isinstance(part, types.RawPointer | types.CPointer | types.MemInfoPointer) or part == types.pyobject:
            raise pickle.PicklingError(f"cannot pickle {_title(typ)}: it holds a {part}, an address in this process")
    if isinstance(typ, types.ClassInstanceType) and not type_reducers.can_travel(typ.class_type):
        raise pickle.PicklingError(f"cannot pickle {_title(typ)}: its class is not from a %%portable cell or a module")
    if settings.limit_bytes():
        _access(typ).compile_ahead(typ)
    return typ, _layout(typ), proxy_class


def _title(typ: Any) -> str:
    return f"an instance of the jitclass {typ.classname}" if isinstance(typ, types.ClassInstanceType) else f"a {typ}"


@functools.cache
def _layout(typ: Any) -> str:
    return re.sub("#[0-9a-f]+", "", typ.name) if isinstance(typ, types.ClassInstanceType) else ""


@entry_point
def _allocate(typ: Any, layout: str, proxy_class: type | None) -> Any:
    compiled.install_for_good()
    if layout != _layout(typ):
        raise pickle.UnpicklingError(f"cannot load {_title(typ)}: its fields have changed since it was saved")
    return _access(typ).allocate(typ)


@entry_point
def _finish(root: Any, steps: Any) -> Any:
    if isinstance(root, _Shell):  # `copy.copy` calls this without copying the arguments
        return _shallow_copy(root.contents.obj)
    filling = []
    while steps:
        some, steps = steps
        filling += [(obj, contents.pop()) for obj, _, contents in filter(None, some) if contents]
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
    if isinstance(value, tuple | list):
        for item in value:
            _keep_functions(item)
    elif callable(value):
        _Instances.here().callbacks[id(value)] = value


def _shallow_copy(obj: Any) -> Any:
    if kinds.kind_of(obj) in kinds.CONTAINERS:  # another wrapper around the same items, as without nbsafe
        twin = object.__new__(type(obj))
        vars(twin).update(vars(obj))
        return twin
    twin = struct_fields.allocate(obj._numba_type_)
    struct_fields.write(twin, struct_fields.read(obj))
    return twin
