"""Keeps `color is RED` true in a worker when a task gets, as an argument, an object that its globals hold too.

The library's pickler would make a copy. So the way down to each such object is pickled here, and the rest left to it.
"""

from __future__ import annotations

import functools
import gc
import io
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.analysis.graphs import reachable
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, own_variables
from nbsafe.pickling import arrays, by_value, entry_points
from nbsafe.sending.search import Findings
from nbsafe.wire.call import Call

_CODE = (type, FunctionType, ModuleType)


def is_shareable(obj: object) -> bool:
    """cloudpickle knows a class again by itself."""
    return not isinstance(obj, _CODE)


def around_shared(
    task: functools.partial[Any], found: Findings, shared: dict[int, Any], find: Callable[[list[Any]], Call]
) -> Call | None:
    """Unpickles to the task; None if it holds none. What `find` gives unpickles to the worker's own objects."""
    file = io.BytesIO()
    pickler = _Pickler(file, found.objects, shared)
    pickler.dump(task)
    if not pickler.met:
        return None
    return Call(entry_points.load_arguments, find(list(pickler.met.values())), pickler.leaves, file.getvalue())


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, objects: dict[int, Any], shared: dict[int, Any]) -> None:
        super().__init__(file, 4)
        holders: dict[int, list[int]] = {}
        for identity, obj in objects.items():
            if identity not in shared and not isinstance(obj, _CODE):
                for child in _children(obj):
                    if id(child) in objects or id(child) in shared:
                        holders.setdefault(id(child), []).append(identity)
        self._on_the_way = set(reachable(shared, lambda identity: holders.get(identity, ())))
        self._objects, self._shared = objects, shared
        self._numbers: dict[int, int] = {}
        self.met: dict[int, object] = {}
        self.leaves: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        if id(obj) in self._numbers:
            return self._numbers[id(obj)]
        if id(obj) in self._shared:
            self._numbers[id(obj)] = ~len(self.met)
            self.met[id(obj)] = obj
        elif type(obj) in ATOMS or id(obj) in self._on_the_way:
            return None
        elif id(obj) in self._objects or isinstance(obj, (*_CODE, BuiltinFunctionType)) or registry.is_portable(obj):
            self._numbers[id(obj)] = len(self.leaves)
            self.leaves.append(obj)
        return self._numbers.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is MethodType and by_value.method_goes_by_function(obj):
            return by_value.bind, (obj.__func__, obj.__self__)
        return NotImplemented


def _children(obj: Any) -> list[Any]:
    if not arrays.is_array(obj):
        return gc.get_referents(obj)
    return [*own_variables(obj).values(), *(arrays.raw_bytes(obj).tolist() if obj.dtype.hasobject else ())]
