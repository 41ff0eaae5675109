"""Finds the open files and connections inside an object, however deep a library keeps them. It runs in the kernel.

NB313 warns when forked workers share one. The help for it, and for NB103, traces it back to the line that opened it.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import socket
import stat
from collections.abc import Iterator
from types import MethodDescriptorType
from typing import Any

from nbsafe.definitions.parts import own_variables
from nbsafe.guard.objects import CONTAINERS, class_attribute, is_a, notebook, reachable_from
from nbsafe.guard.rules.kinds import HANDLES, Kind, kind_of

_STANDARD_STREAMS = (0, 1, 2)
# By class, in requests and SciPy: the attribute which says that its data no longer comes through its handle.
_IS_IN_MEMORY = {"Response": "_content_consumed", "netcdf_file": "use_mmap"}


def open_handles_in(obj: object, seen: dict[int, object]) -> Iterator[tuple[object, Kind]]:
    """Yields each that workers could not share, with its kind. Objects in `seen` are passed over."""
    return ((each, kind) for each in reachable_from(obj, seen, _held_by) if (kind := _kind_of_handle(each)))


def is_handle(name: str) -> bool:
    """Whether the variable holds a connection, a file or a C library, or a part of one, such as a cursor."""
    value = notebook().get(name)
    if (kind := kind_of(value)) is Kind.OTHER and type(value) not in CONTAINERS:  # such as an xarray dataset
        return any(open_handles_in(value, {}))
    return kind in (*HANDLES, Kind.ARCHIVE)


def _held_by(obj: Any) -> list[Any]:
    """Where the search goes on from this object."""
    if type(obj).__name__ == "CachingFileManager":  # private: xarray keeps the files of all datasets in one cache
        return [obj._cache.get(obj._key)]
    if is_a(obj, io.TextIOWrapper) and obj.line_buffering and not obj.closed and not obj.readable():
        return []  # each line is flushed as it is written
    if (flag := _IS_IN_MEMORY.get(type(obj).__name__)) and own_variables(obj).get(flag):
        return []
    return gc.get_referents(obj)


def _kind_of_handle(obj: Any) -> Kind | None:
    """Whether it is a file to read, a file to write or a connection, if it is open and workers cannot share it."""
    cls = type(obj)
    with contextlib.suppress(Exception):  # it is closed or not connected, and each library has its own error for that
        if cls.__name__ == "Dataset" and str(cls.__module__).startswith("netCDF4"):
            # HDF5, which holds the newer format, gives the position with each read.
            return Kind.FILE if obj.isopen() and obj.disk_format == "NETCDF3" else None
        if is_a(obj, socket.socket):
            return Kind.NETWORK if obj.type == socket.SOCK_STREAM and obj.getpeername() is not None else None
        if cls in (io.BufferedWriter, io.BufferedRandom):
            is_kept = type(obj.raw) is io.FileIO and obj.name != os.devnull
            return Kind.OUTPUT_FILE if is_kept and obj.fileno() not in _STANDARD_STREAMS else None
        if cls is io.FileIO and obj.readable() and obj.fileno() not in _STANDARD_STREAMS:
            return Kind.FILE if stat.S_ISREG(os.fstat(obj.fileno()).st_mode) else None
        if type(class_attribute(cls, "fileno")) is MethodDescriptorType and kind_of(obj) is Kind.DATABASE:
            return Kind.NETWORK if stat.S_ISSOCK(os.fstat(obj.fileno()).st_mode) else None  # a driver in C
    return None
