"""Which item each of a pool's workers is running, in a file that it shares with the kernel.

A worker that is killed says nothing, and a busy one reads nothing. So each maps a file of three numbers: its task, the
item in that task, and a task that the kernel wants stopped. Setting a number costs a worker no system call.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from typing import Any, NamedTuple

from nbsafe.hooks.state import ProcessState
from nbsafe.tasks.chunks import STOPPED_TASK

_NUMBERS = struct.Struct("3q")
_SUFFIX = ".position"


class Position(NamedTuple):
    task: int  # -1 between tasks
    item: int
    stopped_task: int


class _Mapped(ProcessState):
    def __init__(self) -> None:
        self.folder = ""
        self.numbers: Any = None


def of_this_worker(folder: str) -> Any:
    """In a worker: give the three numbers, to be read and set like a list. None if there is no room for the file."""
    mapped = _Mapped.here()
    if mapped.folder != folder:
        mapped.folder, mapped.numbers = folder, None
        with contextlib.suppress(OSError), open(_path(folder, os.getpid()), "w+b", buffering=0) as file:
            file.write(_NUMBERS.pack(-1, 0, 0))
            mapped.numbers = memoryview(mmap.mmap(file.fileno(), _NUMBERS.size)).cast("q")
    return mapped.numbers


def read(folder: str, pid: int) -> Position | None:
    with contextlib.suppress(OSError, struct.error), open(_path(folder, pid), "rb") as file:
        return Position(*_NUMBERS.unpack(file.read()))
    return None


def read_all(folder: str) -> dict[int, Position]:
    """Give every worker's position, by its process id."""
    with contextlib.suppress(OSError):
        pids = [int(name.removesuffix(_SUFFIX)) for name in os.listdir(folder) if name.endswith(_SUFFIX)]
        return {pid: position for pid in pids if (position := read(folder, pid))}
    return {}


def ask_to_stop(folder: str, pid: int, task: int) -> None:
    """Have a worker start no further item of this task."""
    with contextlib.suppress(OSError), open(_path(folder, pid), "r+b") as file:
        file.seek(STOPPED_TASK * struct.calcsize("q"))
        file.write(struct.pack("q", task))


def remove(folder: str, pid: int) -> None:
    with contextlib.suppress(OSError):  # Windows refuses for as long as the worker lives
        os.unlink(_path(folder, pid))


def _path(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{pid}{_SUFFIX}")
