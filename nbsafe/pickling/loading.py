"""Loads one value. The functions named here are called from inside its pickle."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.wire.errors import NotPortableError
from nbsafe.wire.payload import Payload, split
from nbsafe.wire.placeholder import Placeholder
from nbsafe.wire.records import Blob, Path


class Surroundings(NamedTuple):
    find_part: Callable[[int, Path], object]
    namespace: dict[str, Any]
    leaves: dict[int, object]


_local = threading.local()


def unpack(blob: Blob, surroundings: Surroundings) -> Any:
    if blob.problem:
        raise NotPortableError(blob.problem)
    data = blob.data.writable_copy() if isinstance(blob.data, Payload) else memoryview(bytearray(blob.data))
    stream, *buffers = split(data, blob.sizes)
    outer = getattr(_local, "surroundings", None)
    _local.surroundings = surroundings
    try:
        return pickle.loads(stream, buffers=buffers)
    finally:
        _local.surroundings = outer


def find_part(serial: int, path: Path) -> object:
    return _local.surroundings.find_part(serial, path)


def find_made_by_setup(serial: int, name: str) -> object:
    find_part(serial, ())
    return _local.surroundings.namespace[name]


def find_namespace() -> object:
    return _local.surroundings.namespace


def find_leaf(token: int, kind: str) -> object:
    problem = (
        f"a multiprocessing {kind} from the notebook can reach a worker only while that worker starts. "
        "Pass it through the pool's `initializer` and `initargs`, or get it from a `multiprocessing.Manager`."
    )
    return _local.surroundings.leaves.get(token, Placeholder(problem))


def import_name(module: str, name: str) -> object:
    found = importlib.import_module(module)
    return getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{module}.{name}")


def import_table(module: str, name: str, entries: dict[object, object]) -> object:
    table: Any = import_name(module, name)
    (dict.update if isinstance(table, dict) else type(table).update)(table, entries)  # the kernel has validated them
    return table


def global_generator(module: str) -> object:
    return importlib.import_module(module).shuffle.__self__


def import_if_possible(module: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(module)


def follow_directory(directory: str, earlier: tuple[str, ...]) -> None:
    """A worker that went somewhere by itself, in an initializer say, stays there."""
    with contextlib.suppress(FileNotFoundError):
        if os.getcwd() not in earlier:
            return
    os.chdir(directory)


def follow_import_path(path: tuple[str, ...]) -> None:
    sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
    importlib.invalidate_caches()
