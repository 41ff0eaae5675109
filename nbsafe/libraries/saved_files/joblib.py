"""`joblib.dump`, whose pickler would refuse the lambdas of a portable cell, as in a scikit-learn pipeline."""

from __future__ import annotations

from types import CellType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_notebook_function
from nbsafe.libraries.hooks import Hooks
from nbsafe.snapshot.pickling import by_value


def hook_dump(hooks: Hooks, numpy_pickle: Any) -> None:
    def reducer_override(pickler: object, obj: object) -> Any:
        """Only what would otherwise fail, so any file that could be written before has the same bytes."""
        is_nameless = is_notebook_function(obj) and "<" in obj.__qualname__  # type: ignore[attr-defined]
        if registry.any_portable() and (is_nameless or type(obj) is CellType):
            return by_value.reduce_for_plain_pickler(obj)
        return NotImplemented

    if not hasattr(numpy_pickle.NumpyPickler, "reducer_override"):
        hooks.patches.set_attribute(numpy_pickle.NumpyPickler, "reducer_override", reducer_override)
