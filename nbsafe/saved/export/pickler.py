"""Pickles values for a reader that has neither nbsafe nor the notebook, but has the exported module's code.

Each of the notebook's functions and classes goes as a persistent id: the expression by which the module knows it.
"""

from __future__ import annotations

import copyreg
import importlib
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from nbsafe.compiled import inspection
from nbsafe.compiled.kinds import Kind, kind_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.definitions.tag import ModuleTag
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import reduce_wrapper
from nbsafe.saved.writer.module import NotWritable
from nbsafe.saved.writer.needs import ModuleNeeds

_PROTOCOL = 5
_FUNCTION_STATE = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_FROM_A_FILE = "came from a saved file; run the cell that defines it, and make this again"


class ExportPickler(pickle.Pickler):
    def __init__(self, file: Any, needs: ModuleNeeds, name_of: Callable[[object], str]) -> None:
        super().__init__(file, _PROTOCOL)
        self._needs, self._name_of = needs, name_of
        self._instances: dict[int, object] = {}  # of jitclasses, by address
        self.packages: set[str] = set()  # that a reader must have

    def persistent_id(self, obj: object) -> str | None:
        return self._name_of(obj) if self._needs.is_code(obj) else None

    def reducer_override(self, obj: Any) -> Any:
        if registry.is_portable(obj):
            raise NotWritable(f"`{getattr(obj, '__qualname__', type(obj).__name__)}` {_FROM_A_FILE}")
        if type(obj) is FunctionType and not is_importable(obj):
            return self._reduce_closure(obj)
        if isinstance(obj, FunctionType | type):
            self._require_importable(obj.__module__, obj.__qualname__)
            return NotImplemented
        reduced: Any = reduce_wrapper(obj) or self._reduce_special(obj) or self._reduce_numba_object(obj)
        if reduced is None:
            reducer = copyreg.dispatch_table.get(type(obj))
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(_PROTOCOL)
        if not isinstance(reduced, str):
            return reduced
        module = getattr(obj, "__module__", None) or pickle.whichmodule(obj, reduced)
        self._require_importable(module, reduced)
        return NotImplemented

    def _reduce_closure(self, function: FunctionType) -> Any:
        """Its code is in the module, inside a maker. Its variables are cells, which two closures may share."""
        name = function.__qualname__
        if source := self._needs.function_source(function):
            state = {attribute: getattr(function, attribute) for attribute in _FUNCTION_STATE}
            return helpers._closure, (source, function.__closure__ or ()), state, None, None, helpers._set_attributes
        if function.__globals__ is self._needs.namespace:
            raise NotWritable(f"the source of `{name}` is not in any cell ({function.__code__.co_filename})")
        if not function.__module__:  # made by `exec`, as SymPy's `lambdify` does
            raise NotWritable(f"`{name}` is generated code; make it in a `%%portable --setup` cell")
        if function.__module__ == "__main__":
            raise NotWritable(f"`{name}` {_FROM_A_FILE}")
        self._require_importable(function.__module__, name)
        return NotImplemented

    def _reduce_special(self, obj: Any) -> tuple[Any, ...] | None:
        """Reduce what pickle refuses, and what nbsafe has taught it to send in a way that needs nbsafe."""
        if type(obj) is object:
            return object, ()
        if type(obj) is ModuleTag:
            return str, (str(obj),)
        if type(obj) is CellType:
            try:
                state = {"cell_contents": obj.cell_contents}
            except ValueError:  # it is empty
                state = None
            return helpers._new_cell, (), state, None, None, helpers._set_attributes
        if isinstance(obj, ModuleType):
            self._require_importable(obj.__name__, obj.__name__)
            return importlib.import_module, (obj.__name__,)
        return None

    def _reduce_numba_object(self, obj: Any) -> tuple[Any, ...] | None:
        """Reduce one of numba's objects that is no definition to calls that need only numba."""
        numba: Any = sys.modules.get("numba")
        match kind_of(obj) if numba else None:
            case Kind.INSTANCE:
                return self._reduce_jitclass_instance(obj, numba.typeof(obj).struct)
            case Kind.LIST | Kind.DICT if not obj._typed:
                return type(obj), ()
            case Kind.LIST:
                return type(obj).empty_list, (numba.typeof(obj).item_type,), list(obj), None, None, helpers._append_each
            case Kind.DICT:
                kind = numba.typeof(obj)
                return type(obj).empty, (kind.key_type, kind.value_type), None, None, iter(list(obj.items()))
            case Kind.TYPE if isinstance(obj, numba.types.ClassType):
                return getattr, (inspection.defining_object(obj), "class_type")
            case Kind.FUNCTION if is_importable(obj):
                return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
            case Kind.FUNCTION:
                # numba's own pickle holds bytecode, which only this version of Python could read.
                signatures = None if obj._can_compile else obj.nopython_signatures
                return helpers._jitted, (obj.py_func, signatures, {**obj.targetoptions, "locals": obj.locals})
        return None

    def _reduce_jitclass_instance(self, instance: Any, field_names: Any) -> tuple[Any, ...]:
        from numba.experimental.jitclass._box import box_get_dataptr

        # Each read of a field makes a new wrapper, so pickle's memo cannot tell that two are one instance.
        first = self._instances.setdefault(box_get_dataptr(instance), instance)
        if first is not instance:
            return operator.getitem, ([first], 0)
        jitclass, fields = inspection.defining_object(instance), {name: getattr(instance, name) for name in field_names}
        return helpers._empty_instance, (jitclass,), fields, None, None, helpers._set_attributes

    def _require_importable(self, module: object, name: str) -> None:
        package = str(module).partition(".")[0]
        if package == "__main__" and "<locals>" in name:
            raise NotWritable(f"`{name}` was made inside a function; define it at the top level of a portable cell")
        if package == "__main__":
            raise NotWritable(f"`{name}` is not portable; run `%portable add {name}`, and export again")
        if str(module).startswith("nbsafe.cells."):
            raise NotWritable(f"`{name}` {_FROM_A_FILE}")
        if package == "nbsafe":
            raise NotWritable(f"it holds `{name}`, which needs nbsafe")
        if "<locals>" in name:
            raise NotWritable(f"it holds `{name.rpartition('.')[2]}`, which {package} made as it ran")
        self.packages.add(package)
