"""Keeps `color is RED` true in a worker when a task gets, as an argument, an object that its globals hold too.

The library's pickler would make a copy. So the way down to each such object is pickled here, and the rest left to it.
"""

from __future__ import annotations

import gc
import io
import pickle
from collections.abc import Container
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_instance, own_variables
from nbsafe.graphs import reachable
from nbsafe.snapshot.pickling import arrays, by_value
from nbsafe.snapshot.records import lineage
from nbsafe.snapshot.sending.groups import Group
from nbsafe.snapshot.sending.search import Findings, search

_CODE = (type, FunctionType, ModuleType)


def shared_among(
    searches: list[Findings | None], given: list[Any], owners: dict[int, Group], nodes: Container[str]
) -> tuple[dict[int, Any], dict[int, tuple[str, int]]]:
    """By id: the objects that belong to a group among these nodes, and each one's group and label."""
    found = {id(each): each for each in given if id(each) in owners}
    for each in filter(None, searches):
        found.update({key: each.objects[key] for key in filter(owners.__contains__, each.objects)})
        found.update({id(text): text for text in compress(each.texts, map(owners.__contains__, map(id, each.texts)))})
    places = {}
    for key, obj in found.items():
        group = next((each for each in lineage(owners[key].key) if each in nodes), None)
        if group and not is_instance(obj, _CODE):  # cloudpickle knows a class again by itself
            places[key] = group, owners[key].label_of(obj)
    return {key: found[key] for key in places}, places


def around_shared(whole: object, shared: dict[int, Any]) -> tuple[list[object], list[object], bytes] | None:
    """The shared objects that it holds, the leaves, and a pickle that refers to both. None if it holds none."""
    file = io.BytesIO()
    pickler = _Pickler(file, search([whole]).objects, shared)
    try:
        pickler.dump(whole)
    except (pickle.PicklingError, AttributeError, TypeError):  # the library will say what is wrong
        return None
    return (list(pickler.met.values()), pickler.leaves, file.getvalue()) if pickler.met else None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, objects: dict[int, Any], shared: dict[int, Any]) -> None:
        super().__init__(file, 4)
        holders: dict[int, list[int]] = {}
        for identity, obj in objects.items():
            if identity not in shared and not is_instance(obj, _CODE):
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
        elif id(obj) in self._objects or is_instance(obj, (*_CODE, BuiltinFunctionType)) or registry.is_portable(obj):
            self._numbers[id(obj)] = len(self.leaves)
            self.leaves.append(obj)
        return self._numbers.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is MethodType and by_value.method_goes_by_function(obj):
            function = by_value.within_closure(obj.__func__)
            self._objects[id(function)] = function  # so it is a leaf
            return by_value.bind, (function, obj.__self__)
        return NotImplemented


def _children(obj: Any) -> list[Any]:
    if not arrays.is_array(obj):
        return gc.get_referents(obj)
    return [*own_variables(obj).values(), *(arrays.raw_bytes(obj).tolist() if obj.dtype.hasobject else ())]
