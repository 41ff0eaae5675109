"""Pickles values for a reader that has neither nbsafe nor the notebook, but has the exported module's code."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import importlib
import pickle
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.tag import ModuleTag
from nbsafe.notebook.magics.export import copied
from nbsafe.notebook.magics.export.functions import FunctionSource, source_of

PROTOCOL = 5
SHAREABLE = (list, dict, set, object, functools.partial)  # those that can be source, and whose identity can matter
FROM_A_FILE = "came from a saved file; run the cell that defines it, and make this again"
_FUNCTION_STATE = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_CACHED_FUNCTION = type(functools.cache(print))


class NotExportable(Exception):
    """Its message is for the report."""


class Maker(NamedTuple):
    """Stands for the source of a closure, as opposed to its variables."""

    function: FunctionType
    source: FunctionSource


class Contents(NamedTuple):
    value: object
    code: list[Any]  # what the module must have before it reads the value
    shareable: dict[int, object]
    packages: set[str]
    digest: bytes
    problem: str


class Values:
    """Knows which objects stand in the module itself, and what each value holds."""

    def __init__(self, namespace: dict[str, Any], global_names: dict[int, str]) -> None:
        self.namespace = namespace
        self.global_names = global_names  # by id: what an import or a set-up cell binds, and a copy cannot replace
        self._contents: dict[int, Contents] = {}
        self._makers: dict[int, Maker] = {}

    def maker_of(self, function: FunctionType) -> Maker:
        code = function.__code__
        if id(function) not in self._makers:
            if (source := source_of(function)) is None:
                raise NotExportable(f"the source of `{function.__qualname__}` is not in any cell ({code.co_filename})")
            self._makers[id(function)] = Maker(function, source)
        return self._makers[id(function)]

    def is_notebooks_function(self, obj: object) -> bool:
        return type(obj) is FunctionType and obj.__globals__ is self.namespace

    def is_code(self, obj: Any) -> bool:
        kind = type(obj)
        if kind in ATOMS:
            return False
        if kind is Maker or id(obj) in self.global_names or registry.is_portable(obj):
            return True
        if kind is FunctionType and obj.__globals__ is vars(copied):
            return True
        return self.is_notebooks_function(obj) and self.maker_of(obj).source.is_plain

    def contents(self, value: object) -> Contents:
        if id(value) not in self._contents:
            self._contents[id(value)] = self._look_inside(value)
        return self._contents[id(value)]

    def are_equal(self, first: object, second: object) -> bool:
        if first is second or type(first) is not type(second):
            return first is second
        ours, theirs = self.contents(first), self.contents(second)
        return not ours.problem and not theirs.problem and ours.digest == theirs.digest

    def _look_inside(self, value: object) -> Contents:
        code: dict[int, object] = {}
        digest = _Digest()
        pickler = Pickler(digest, self, lambda obj: str(id(code.setdefault(id(obj), obj))))
        try:
            pickler.dump(value)
        except Exception as error:
            problem = str(error) if isinstance(error, NotExportable) else f"{type(error).__name__}: {error}"
            return Contents(value, [], {}, set(), b"", problem)
        shareable = {key: obj for key, (_, obj) in pickler.memo.copy().items() if type(obj) in SHAREABLE}
        return Contents(value, list(code.values()), shareable, pickler.packages, digest.hash.digest(), "")


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, piece: Any) -> None:
        self.hash.update(piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece)


class Pickler(pickle.Pickler):
    """`refer` gives the expression by which the module knows a piece of its code."""

    def __init__(self, file: Any, values: Values, refer: Callable[[object], str]) -> None:
        super().__init__(file, PROTOCOL)
        self._values, self._refer = values, refer
        self._instances: dict[int, object] = {}  # of jitclasses, by address
        self.packages: set[str] = set()

    def persistent_id(self, obj: object) -> str | None:
        return self._refer(obj) if self._values.is_code(obj) else None

    def reducer_override(self, obj: Any) -> Any:
        if self._values.is_notebooks_function(obj):
            state = {name: getattr(obj, name) for name in _FUNCTION_STATE}
            arguments = self._values.maker_of(obj), obj.__closure__ or ()
            return copied._closure, arguments, state, None, None, copied._set_attributes
        if type(obj) is FunctionType and obj.__globals__.get("__name__") == "__main__":  # some other notebook's
            raise NotExportable(f"`{obj.__qualname__}` {FROM_A_FILE}")
        if type(obj) is FunctionType and not obj.__module__:  # made by `exec`, as SymPy's `lambdify` does
            raise NotExportable(f"`{obj.__name__}` is generated code; make it in a `%%portable --setup` cell")
        if isinstance(obj, FunctionType | type):
            self._require_importable(obj.__module__, obj.__qualname__)
            return NotImplemented
        reduced = self._reduce_special(obj) or copyreg.dispatch_table.get(type(obj), _reduce)(obj)
        if not isinstance(reduced, str):
            return reduced
        module = getattr(obj, "__module__", None) or pickle.whichmodule(obj, reduced)  # type: ignore[attr-defined]
        self._require_importable(module, reduced)
        return NotImplemented

    def _reduce_special(self, obj: Any) -> tuple[Any, ...] | None:
        """What pickle refuses or would only name, and what nbsafe has taught it to send in nbsafe's own way."""
        kind = type(obj)
        if kind is object:
            return object, ()
        if kind is ModuleTag:
            return str, (str(obj),)
        if kind is CellType:
            return copied._new_cell, (), _state_of(obj), None, None, copied._set_attributes
        if kind in (staticmethod, classmethod):
            return kind, (obj.__func__,)
        if kind is property:
            return kind, (obj.fget, obj.fset, obj.fdel, obj.__doc__)
        if kind is _CACHED_FUNCTION and self._values.is_notebooks_function(obj.__wrapped__):
            return copied._cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, ModuleType):
            self._require_importable(obj.__name__, obj.__name__)
            return importlib.import_module, (obj.__name__,)
        if inspection.describe(obj) is None:
            return None
        from nbsafe.notebook.magics.export.numba_objects import reduce_numba_object

        return reduce_numba_object(obj, self._instances)

    def _require_importable(self, module: object, name: str) -> None:
        package = str(module).partition(".")[0]
        if package == "__main__" and "<locals>" in name:
            raise NotExportable(f"`{name}` was made inside a function; define it at the top level of a portable cell")
        if package == "__main__":
            raise NotExportable(f"`{name}` is not portable; run `%portable add {name}`, and export again")
        if package == "nbsafe":
            raise NotExportable(f"it holds `{name}`, which needs nbsafe")
        if "<locals>" in name:
            raise NotExportable(f"it holds `{name.rpartition('.')[2]}`, which {package} made as it ran")
        self.packages.add(package)


def _reduce(obj: object) -> Any:
    return obj.__reduce_ex__(PROTOCOL)


def _state_of(cell: CellType) -> dict[str, object] | None:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:  # it is empty
        return None
