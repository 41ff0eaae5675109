"""Finds out which libraries had started threads of their own when the kernel forked.

A fork copies none of those threads. polars and OpenMP do not say whether theirs are running, so this reads Linux's
`/proc`, and finds nothing on other systems.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from typing import NamedTuple

_THREADS = "/proc/self/task"
_POLARS_WORKER = re.compile(r"polars-\d+")  # importing polars starts others, which no query waits for
_GOMP_CODE = re.compile(r"(?m)^(\w+)-(\w+) r-xp .* (/.*/libgomp[^/]*)$")  # in `/proc/self/maps`
_LONGEST_SPIN = 0.5  # seconds; OpenMP's threads spin for a moment after their work, and cannot be placed until then


class KernelThreads(NamedTuple):
    """The kernel's threads at one moment. What they belong to is looked up only when a task needs it."""

    ids: frozenset[str]  # of those that Python did not start
    jax_had_started: bool
    numba_had_started_openmp: bool

    @classmethod
    def now(cls) -> KernelThreads:
        ids: set[str] = set()
        with contextlib.suppress(OSError):
            ids = set(os.listdir(_THREADS)) - {str(each.native_id) for each in threading.enumerate()}
        # Private: each public way to ask for JAX's backends starts them.
        jax_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
        return cls(frozenset(ids), bool(jax_backends), _numba_has_started_openmp())

    def polars_had_started(self) -> bool:
        """Whether one of these threads belongs to polars' pool, as its name shows."""
        return any(_POLARS_WORKER.match(_read(f"{_THREADS}/{each}/comm")) for each in self.ids)

    def openmp_had_started(self, package: str) -> bool:
        """Whether one of these threads belongs to the GNU OpenMP that this package runs on.

        Its threads have no names, but they wait inside its code. While any thread is still running, this waits for up
        to `_LONGEST_SPIN` to see where it stops.
        """
        code = _openmp_code(package)
        deadline = time.monotonic() + _LONGEST_SPIN
        while code:
            # The last word is the address of a waiting thread's next instruction, or else "running".
            places = [place for each in self.ids for place in _read(f"{_THREADS}/{each}/syscall").split()[-1:]]
            if any(place.startswith("0x") and int(place, 16) in span for place in places for span in code):
                return True
            if "running" not in places or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        return False


def _numba_has_started_openmp() -> bool:
    """On Linux numba's "omp" layer is GNU OpenMP, and numba ends a forked process that runs parallel code on it."""
    if sys.platform == "linux" and "numba" in sys.modules:
        with contextlib.suppress(ValueError, AttributeError):  # no parallel code has run yet
            return bool(sys.modules["numba"].threading_layer() == "omp")
    return False


def _openmp_code(package: str) -> list[range]:
    """The addresses of the copy of GNU OpenMP that the package's wheel brings, or else of every loaded copy."""
    copies = {file: range(int(a, 16), int(b, 16)) for a, b, file in _GOMP_CODE.findall(_read("/proc/self/maps"))}
    folders = (f"/{package}/", f"/{'scikit_learn' if package == 'sklearn' else package}.libs/")
    own = [span for file, span in copies.items() if any(folder in file for folder in folders)]
    return own or list(copies.values())


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:  # the thread has ended, or this is not Linux
        return ""
