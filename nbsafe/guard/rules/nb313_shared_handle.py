"""NB313: forked workers share an open file or connection.

## What it does
Finds, at any depth in what a forked task inherits, a file that is open for reading, a buffered file that it may write,
or a connected socket. It leaves alone the standard streams, log handlers and multiprocessing's own channels.

## Why is this bad?
Nothing is pickled, so nothing fails. But a fork does not copy an open file: all the workers move one position in it,
and read each other's records. On one connection they get each other's answers. And a worker ends without flushing its
buffers, so the rows that it wrote are lost.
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
from typing import Any, Literal

from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.diagnostics.output import Policy
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import attributes, class_attribute, is_a, is_process_wide, is_users_own, reachable_from
from nbsafe.guard.rules import kinds
from nbsafe.guard.rules.nb103_unsendable_object import advice_for
from nbsafe.guard.walk.findings import Visit
from nbsafe.guard.walk.paths import ObjectPath

Use = Literal["read", "write", "talk"]

_WORDS: dict[Use, tuple[kinds.ObjectKind, str]] = {
    "read": (kinds.FILE, "they all move one position in the file, so each may read what another asked for"),
    "write": (kinds.OUTPUT_FILE, "each keeps what it writes in a buffer of its own, and ends without flushing that"),
    "talk": (kinds.NETWORK, "they all talk over one connection, so each may get the answer to another's request"),
}
_STANDARD_STREAMS = (0, 1, 2)


def check(call: CheckedCall) -> Iterator[Problem]:
    """Searches each library's object that the task inherits, and reports at most one handle in each.

    The walk does not enter such objects, so the garbage collector is asked what they hold. The user's own objects are
    skipped, because the walk has listed their attributes.
    """
    if not call.is_forked:
        return
    seen: dict[int, object] = {}
    for visit in call.found.instances:
        if visit.way in ("inherited", "kept", "replayed", "imported") and not is_users_own(visit.obj):
            for each in reachable_from(visit.obj, seen, _held_by):
                if (use := _use_of(each)) and _is_inherited(call, visit) and _goes_wrong(call, each, use):
                    yield _problem(call, visit.path, use)
                    break


def _held_by(obj: object) -> list[Any]:
    """Where the search goes on from this object."""
    if type(obj).__name__ == "CachingFileManager":  # private: xarray keeps the files of all datasets in one cache
        held = attributes(obj)
        return [held["_cache"].get(held["_key"])] if {"_cache", "_key"} <= held.keys() else []
    if is_a(obj, io.TextIOWrapper) and obj.line_buffering and not obj.closed and not obj.readable():
        return []  # each line is flushed as it is written
    return gc.get_referents(obj)


def _use_of(obj: Any) -> Use | None:
    """What the workers would do together with this object, if it is an open handle that they cannot share."""
    cls = type(obj)
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # it is closed, or not connected
        if cls.__name__ == "Dataset" and str(cls.__module__).startswith("netCDF4"):
            # HDF5, which holds the newer format, gives the position with each read.
            return "read" if obj.isopen() and obj.disk_format == "NETCDF3" else None
        if is_a(obj, socket.socket):
            return "talk" if obj.type == socket.SOCK_STREAM and obj.getpeername() is not None else None
        if cls in (io.BufferedWriter, io.BufferedRandom):
            return "write" if type(obj.raw) is io.FileIO and obj.fileno() not in _STANDARD_STREAMS else None
        if cls is io.FileIO:
            is_file = obj.fileno() not in _STANDARD_STREAMS and stat.S_ISREG(os.fstat(obj.fileno()).st_mode)
            return "read" if is_file and obj.readable() else None
    if type(class_attribute(cls, "fileno")) is MethodDescriptorType and kinds.kind_of(obj) is kinds.DATABASE:
        with contextlib.suppress(Exception):  # a driver in C, such as psycopg2, whose own error says that it is closed
            return "talk" if stat.S_ISSOCK(os.fstat(obj.fileno()).st_mode) else None
    return None


def _is_inherited(call: CheckedCall, visit: Visit) -> bool:
    """Whether workers use the kernel's own, rather than one that they open for themselves."""
    if any(is_process_wide(step.obj) for step in visit.path.upwards() if step.parent):
        return False
    initializer = call.pool.initializer
    if visit.path.step == "attribute" and visit.path.key in initializer.mentions:
        return False
    variable = visit.path.nearest_global()
    return variable is None or (variable.key not in initializer.assigns and call.pool.is_inherited(str(variable.key)))


def _goes_wrong(call: CheckedCall, handle: object, use: Use) -> bool:
    """Whether sharing the handle does harm: not if the task sees to the matter itself, or only one worker uses it.

    A `Process` may have a socket, or a file to read, to itself. So this records the handle, and is true only when a
    second process of the same cell gets it.
    """
    is_one_process = call.route.call == "Process.start"
    if use == "write":
        constants = [each for outer in call.found.codes for code in nested_code(outer) for each in code.co_consts]
        keywords = {word for each in constants if type(each) is tuple for word in each}  # `print(..., flush=True)`
        return "flush" not in call.found.names | keywords and not (is_one_process and "close" in call.found.names)
    if "pread" in call.found.names:  # it gives the position with each read
        return False
    if is_one_process:  # handing a file or a socket to one process is sound, and common
        return not Policy.here().is_new(("NB313", "given to a process", id(handle)))
    return call.route.workers != 1


def _problem(call: CheckedCall, path: ObjectPath, use: Use) -> Problem:
    kind, note = _WORDS[use]
    parts = call.namer.parts(path)
    is_the_handle = kinds.kind_of(path.obj) is not None
    what = f"`{parts[-1]}`, {kind.noun}" if is_the_handle else f"{kind.noun}, inside `{parts[-1]}`"
    advice, cautions = advice_for(call, path, kind)
    return Problem("NB313", (parts[-1],), f"forked workers share {what}", parts, (note, *cautions), advice)
