"""The pickler for the notebook's values: cloudpickle's, but for what a worker has or makes for itself.

It runs in the kernel, both to pickle a value (`values.py`) and to see what one holds (`states.py`). It takes notes on
what else must travel: the definitions that the value refers to, and the globals that its functions read.

It differs from cloudpickle for these objects. `_reducer_for` chooses by type:

    a portable definition                  a position in the notes; the snapshot holds the definition itself
    a lambda or unmarked function          its bytecode, with the notebook's namespace as its globals
    a marker such as `dataclasses.MISSING` its name, since a copy is no use
    `os.environ`, the global generators    the worker's own
    a lock or queue of `multiprocessing`   its address, by which a worker that got it as it started finds its own
    an array or tensor on shared memory    a reference to that memory, for workers on this machine
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable, is_instance, is_notebook_function, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.tag import ModuleTag
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import arrays, functions, loading, reducers, references, sentinels
from nbsafe.snapshot.pickling.reducers import Reduced
from nbsafe.snapshot.records import LOCAL, PLAIN

_STARTUP_ONLY_MODULES = frozenset({"synchronize", "queues", "sharedctypes", "connection"})  # of `multiprocessing`
_NAMESPACE = OnLoad(loading.find_namespace)
_ANY_CELL = "<a notebook cell>"  # a cell's real file name holds the kernel's process id, and so is not repeatable


class Notes:
    """What reducing a value has shown that it depends on."""

    def __init__(self, session: str, delivery: str) -> None:
        self.session, self.delivery = session, delivery
        self.needs: dict[Any, int] = {}  # definitions, groups and inputs; the pickle refers to each by its position
        self.usages: list[Usage] = []  # the names used by those of the notebook's functions that it holds by value
        self.leaves: dict[int, object] = {}  # by id: objects that only the library's own pickler can send
        self.startup_leaves: dict[int, object] = {}  # the same, and only while a process starts

    def position_of(self, need: object) -> int:
        """Note that the pickle needs a definition, group or input, and return the number by which it refers to that."""
        return self.needs.setdefault(need, len(self.needs))

    @property
    def definitions(self) -> list[Definition]:
        return [need for need in self.needs if isinstance(need, Definition)]

    def taken(self) -> current.pickling:
        """Note, within a block, each definition that any pickler meets. A value's reducer may run one of its own."""
        return current.pickling(notes=self)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Use it inside `notes.taken()`, which is how its reducers know where the pickle is going."""

    def __init__(self, file: Any, buffer_callback: Any = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._reducers: dict[type, Callable[[Any], Reduced] | None] = {}  # as a value may hold a million objects

    def reducer_override(self, obj: Any) -> Any:
        """Pickle calls this for each object but numbers, strings and built-in containers."""
        kind = type(obj)
        if kind not in self._reducers:
            self._reducers[kind] = _reducer_for(kind)
        reducer = self._reducers[kind]
        if reduced := references.reduce_reference(obj) or (reducer and reducer(obj)):
            return reduced
        return super().reducer_override(obj) if kind is FunctionType or issubclass(kind, type) else NotImplemented

    def reduce(self, obj: Any) -> Any:
        """Return what pickle would be given for this object, without pickling any of that."""
        reduced = self.reducer_override(obj)
        if reduced is not NotImplemented or is_instance(obj, FunctionType | type):
            return reduced
        reducer = self.dispatch_table.get(type(obj))
        return reducer(obj) if reducer else obj.__reduce_ex__(5)


def _reducer_for(kind: Any) -> Callable[[Any], Reduced] | None:
    """Return the reducer that gets the first look at the objects of a type. None leaves them to cloudpickle."""
    is_local = current.purpose().notes.delivery in LOCAL
    package, _, module = str(kind.__module__).partition(".")
    logger = getattr(sys.modules.get("logging"), "Logger", None)
    if kind in _BY_EXACT_TYPE:
        return _BY_EXACT_TYPE[kind]
    if issubclass(kind, type):
        return reducers.reduce_imported
    if package in ("multiprocessing", "multiprocess") and module in _STARTUP_ONLY_MODULES:
        return _reduce_startup_only
    if hasattr(kind, "_b_needsfree_"):  # of ctypes; a `RawValue` or `RawArray` has a `_wrapper`
        return lambda obj: _reduce_startup_only(obj) if "_wrapper" in own_variables(obj) else None
    if arrays.is_tensor_type(kind):
        return _reduce_local_tensor if is_local else arrays.reduce_tensor
    if arrays.is_array_type(kind):
        return _reduce_local_array if is_local else None
    if kind is type(os.environ) and is_local:
        return reducers.reduce_environment
    if kind.__name__ in reducers.GENERATOR_MODULES:
        return reducers.reduce_global_generator
    if logger and kind is not logger and kind.__reduce__ is logger.__reduce__:
        return reducers.reduce_logger
    if _defines(kind, "__getattr__") and not _defines(kind, "__setstate__") and kind not in ValuePickler.dispatch_table:
        return lambda obj: reducers.reduce_imported(obj) or reducers.reduce_with_getattr(obj)
    if is_notebook_function(getattr(kind, "__getstate__", None)) and kind not in ValuePickler.dispatch_table:
        return reducers.reduce_unharmed
    return reducers.reduce_imported if kind.__eq__ is object.__eq__ and is_importable(kind) else None


def _defines(kind: type, name: str) -> bool:
    """Whether the class or one of its bases has this attribute. `hasattr` would find what its metaclass has."""
    return any(name in vars(base) for base in kind.__mro__)


def _reduce_function(function: FunctionType) -> Reduced:
    """Reduce one of the notebook's functions by value, and note the globals that must travel with it."""
    notes, owner = current.purpose().notes, registry.owner_of(function.__globals__)
    if owner is None or owner.session != notes.session:
        return reducers.reduce_imported(function)
    notes.usages.append(usage_of(function.__code__))
    return functions.reduce_function(function, _NAMESPACE, _ANY_CELL if notes.delivery == PLAIN else "")


def _reduce_startup_only(obj: object) -> Reduced:
    """Reduce a lock, queue or pipe of `multiprocessing` to its address.

    Such an object can be pickled only while a process starts. A worker that got it then, or inherited it, finds its
    own by that address. Any other gets a placeholder.
    """
    notes = current.purpose().notes
    notes.startup_leaves[id(obj)] = obj
    return loading.find_leaf, (0 if notes.delivery == PLAIN else id(obj), type(obj).__name__)


def _reduce_local_array(array: Any) -> Reduced:
    """Keep shared memory shared: through its file if it has one, or else with a worker that has inherited it."""
    if not arrays.shares_memory(array):
        return None
    return arrays.reduce_mapped_file(array) or (loading.inherited_or, (id(array), array.copy("K")))


def _reduce_local_tensor(tensor: Any) -> Reduced:
    """Leave a tensor in shared memory or on a GPU to the library's pickler, in which torch passes it without a copy."""
    if not arrays.is_shared_tensor(tensor):
        return arrays.reduce_tensor(tensor)
    current.purpose().notes.leaves[id(tensor)] = tensor
    # torch counts changes in place. With that count in the pickle, a change to the tensor is a change to the value.
    problem = f"a tensor, version {getattr(tensor, '_version', 0)}, was not sent"
    return loading.find_leaf, (id(tensor), "Tensor", problem)


_BY_EXACT_TYPE: dict[Any, Callable[[Any], Reduced]] = {
    FunctionType: _reduce_function,
    CellType: functions.reduce_cell,
    ModuleType: reducers.reduce_module,
    ModuleTag: lambda tag: (str, (str(tag),)),  # as text: the definition that it names goes by a link
    reducers.ANNOTATED: reducers.reduce_annotated,
    sentinels.NAMED: sentinels.reduce_named,
    **dict.fromkeys(functions.TYPE_PARAMETERS, functions.reduce_type_parameter),
}
