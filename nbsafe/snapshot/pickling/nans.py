"""Keeps `np.nan` and `math.nan` the objects that they are.

    LABELS = {np.nan: "missing"}
    pickle.loads(pickle.dumps(LABELS))[np.nan]  # KeyError

A NaN equals nothing, so a dict, `in` and `is` find one only by identity, and pickle makes each float anew. Only a
persistent id is asked about a float. That slows a pickler down, so it is used once a pickle has shown such a NaN.
"""

from __future__ import annotations

import importlib
import io
import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any

_LONGEST_FRAME = 256 * 1024  # bytes; a longer piece of a pickle is one string or buffer


def _homes() -> dict[str, float]:
    """Return the NaN of each module that has one and is imported."""
    found = {name: getattr(sys.modules.get(name), "nan", None) for name in ("math", "numpy")}
    return {name: nan for name, nan in found.items() if type(nan) is float}


def may_be_in(piece: bytes) -> bool:
    """Whether this piece of a pickle has the bytes of such a NaN."""
    patterns = {pickle.BINFLOAT + struct.pack(">d", nan) for nan in _homes().values()}
    return len(piece) <= _LONGEST_FRAME and any(pattern in piece for pattern in patterns)


def naming() -> Callable[[object], str | None]:
    """Return a pickler's `persistent_id`, which gives the module of such a NaN."""
    modules = {id(nan): name for name, nan in _homes().items()}
    return lambda obj: modules.get(id(obj)) if type(obj) is float else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, module: Any) -> object:
        return (sys.modules.get(module) or importlib.import_module(module)).nan


def loads(data: memoryview, *, buffers: Iterable[Any]) -> Any:
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()
