"""How nbsafe reduces the objects in a value: as cloudpickle does, but for what a worker has or makes for itself."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import cloudpickle

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable, is_instance, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.tag import ModuleTag
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import arrays, loading, references
from nbsafe.snapshot.pickling.annotated import ANNOTATED, reduce_annotated
from nbsafe.snapshot.pickling.functions import reduce_cell, reduce_function
from nbsafe.snapshot.records import LOCAL, PLAIN

_STARTUP_ONLY_MODULES = frozenset({"synchronize", "queues", "sharedctypes", "connection"})
_GENERATORS = {"Random": "random", "RandomState": "numpy.random"}
_NAMESPACE = OnLoad(loading.find_namespace)
ANY_CELL = "<a notebook cell>"  # a cell's real file name holds the kernel's process id


class Notes:
    """What reducing a value shows that it depends on."""

    def __init__(self, session: str, delivery: str) -> None:
        self.session, self.delivery = session, delivery
        self.needs: dict[Any, int] = {}  # definitions, groups and inputs, with their positions
        self.usages: list[Usage] = []  # of the notebook's functions that it holds by value
        self.leaves: dict[int, object] = {}
        self.startup_leaves: dict[int, object] = {}

    def position_of(self, need: object) -> int:
        return self.needs.setdefault(need, len(self.needs))

    @property
    def definitions(self) -> list[Definition]:
        return [need for need in self.needs if isinstance(need, Definition)]

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """A value's own reducer may run a second pickler; a definition met there is noted here too."""
        thread = current.state.thread
        outer, thread.notes = thread.notes, self
        try:
            yield
        finally:
            thread.notes = outer


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    notes: Notes

    def reducer_override(self, obj: Any) -> Any:
        notes, kind = self.notes, type(obj)
        if reduced := references.reduce_reference(obj):
            return reduced
        if kind is FunctionType and (owner := registry.owner_of(obj.__globals__)) and owner.session == notes.session:
            notes.usages.append(usage_of(obj.__code__))
            return reduce_function(obj, _NAMESPACE, ANY_CELL if notes.delivery == PLAIN else "")
        if kind is FunctionType or issubclass(kind, type):
            return _reduce_imported(obj) or super().reducer_override(obj)
        if kind is CellType:
            return reduce_cell(obj)
        if kind is ANNOTATED:
            return reduce_annotated(obj)
        if kind is ModuleTag:
            return str, (str(obj),)
        if _travels_only_at_startup(obj):
            notes.startup_leaves[id(obj)] = obj
            return loading.find_leaf, (0 if notes.delivery == PLAIN else id(obj), kind.__name__)
        if kind.__name__ in _GENERATORS and _is_global_generator(obj):
            return loading.global_generator, (_GENERATORS[kind.__name__],)
        return self._reduce_array(obj) or _reduce_imported(obj) or _reduce_logger(obj) or NotImplemented

    def _reduce_array(self, obj: Any) -> tuple[Any, ...] | None:
        is_local = self.notes.delivery in LOCAL
        if is_local and arrays.is_array(obj) and arrays.shares_memory(obj):
            return arrays.reduce_mapped_file(obj) or (loading.inherited_or, (id(obj), obj.copy("K")))
        if not arrays.is_tensor(obj):
            return None
        if is_local and arrays.is_tensor_leaf(obj):
            self.notes.leaves[id(obj)] = obj
            return loading.find_leaf, (
                id(obj),
                "Tensor",
                f"a tensor, version {getattr(obj, '_version', 0)}, was not sent",
            )
        return arrays.reduce_tensor(obj)

    def reduce(self, obj: Any) -> Any:
        """What pickle would be given for this object."""
        reduced = self.reducer_override(obj)
        if reduced is not NotImplemented or is_instance(obj, FunctionType | type):
            return reduced
        reducer = self.dispatch_table.get(type(obj))
        return reducer(obj) if reducer else obj.__reduce_ex__(5)


def _travels_only_at_startup(obj: object) -> bool:
    package, _, module = str(type(obj).__module__).partition(".")
    if package in ("multiprocessing", "multiprocess"):
        return module in _STARTUP_ONLY_MODULES
    return hasattr(type(obj), "_b_needsfree_") and "_wrapper" in own_variables(obj)  # a RawValue or RawArray


def is_bare_marker(obj: object) -> bool:
    """A sentinel such as `dataclasses.MISSING`: it has nothing but its identity, so a copy is no use."""
    kind = type(obj)
    has_no_state = kind.__dictoffset__ != 0 and kind.__module__ != "builtins" and not own_variables(obj)
    return kind is object or (kind.__eq__ is object.__eq__ and has_no_state and not is_instance(obj, type))


def _is_global_generator(obj: object) -> bool:
    """Behind `from random import random`. With a copy, every worker would draw the same numbers and ignore `seed`."""
    module = sys.modules.get(_GENERATORS[type(obj).__name__])
    return module is not None and obj is module.shuffle.__self__


def _reduce_logger(obj: Any) -> tuple[Any, ...] | None:
    """A logger goes by its name. One of a package's own class, as Astropy's is, exists only once that is imported."""
    kind, logging = type(obj), sys.modules.get("logging")
    if logging is None or kind is logging.Logger or kind.__reduce__ is not logging.Logger.__reduce__:
        return None
    function, arguments = obj.__reduce__()
    return (operator.getitem, ((kind, OnLoad(function, *arguments)), 1)) if is_importable(kind) else None


def _reduce_imported(obj: Any) -> tuple[Any, ...] | None:
    """A marker, function or class that its module has under some name other than its own."""
    if is_instance(obj, FunctionType | type):
        module = None if is_importable(obj) else obj.__module__
    else:
        module = type(obj).__module__ if is_bare_marker(obj) and is_importable(type(obj)) else None
    if not isinstance(module, str) or module in ("__main__", "__mp_main__") or module.startswith("nbsafe.cells."):
        return None
    if (
        getattr(sys.modules.get(module), "__spec__", None) is None
        or module in cloudpickle.list_registry_pickle_by_value()
    ):
        return None
    name = next((name for name, value in list(vars(sys.modules[module]).items()) if value is obj), None)
    return None if name is None else (loading.import_name, (module, name))
