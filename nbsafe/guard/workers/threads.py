"""Which libraries had started threads of their own when the kernel forked. A fork copies none of those threads."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

_THREADS = "/proc/self/task"
_POLARS_WORKER = re.compile(r"polars-\d+")  # importing polars starts others, which no query waits for
_GOMP_CODE = re.compile(r"(?m)^(\w+)-(\w+) r-xp .* (/.*/libgomp[^/]*)$")
_LONGEST_SPIN = 0.5  # seconds; OpenMP's threads spin for a moment after their work, and cannot be placed until then


class Threads(NamedTuple):
    """Cheap to take at every fork. What the threads belong to is looked up only when a task needs it."""

    ids: frozenset[str]  # on Linux: those that Python did not start
    jax_had_started: bool

    @classmethod
    def now(cls) -> Threads:
        ids: set[str] = set()
        with contextlib.suppress(OSError):
            ids = set(os.listdir(_THREADS)) - {str(each.native_id) for each in threading.enumerate()}
        return cls(frozenset(ids), bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)))

    def polars_had_started(self) -> bool:
        return any(_POLARS_WORKER.match(_read(f"{_THREADS}/{each}/comm")) for each in self.ids)

    def openmp_had_started(self, files: Collection[str]) -> bool:
        """For these copies of GNU OpenMP. Its threads have no names, but they wait inside its code."""
        code = [range(int(start, 16), int(end, 16)) for start, end, file in _openmp_code() if file in files]
        deadline = time.monotonic() + _LONGEST_SPIN
        while code:
            places = [place for each in self.ids for place in _read(f"{_THREADS}/{each}/syscall").split()[-1:]]
            if any(place.startswith("0x") and int(place, 16) in span for place in places for span in code):
                return True
            if "running" not in places or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        return False


def openmp_files_of(package: str) -> list[str]:
    """The loaded copies of GNU OpenMP that this package may run on: the one that its wheel brings, or else any."""
    files = [file for _, _, file in _openmp_code()]
    folders = (f"/{package}/", f"/{'scikit_learn' if package == 'sklearn' else package}.libs/")
    return [file for file in files if any(folder in file for folder in folders)] or files


def _openmp_code() -> list[tuple[str, str, str]]:
    return _GOMP_CODE.findall(_read("/proc/self/maps"))


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:  # the thread has ended, or this is not Linux
        return ""
