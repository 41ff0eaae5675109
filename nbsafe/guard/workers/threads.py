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
from pathlib import Path

_POLARS_WORKER = re.compile(r"polars-\d+")  # importing polars starts others, which no query waits for
_GOMP_CODE = re.compile(r"(?m)^(\w+)-(\w+) r-xp .* (/.*/libgomp[^/]*)$")  # in `/proc/self/maps`
_LONGEST_SPIN = 0.5  # seconds; OpenMP's threads spin for a moment after their work, and cannot be placed until then


class KernelThreads:
    """The kernel's threads at this moment. What they belong to is looked up only when a task needs it."""

    def __init__(self) -> None:
        self._ids: set[str] = set()  # of those that Python did not start
        # Private: each public way to ask for JAX's backends starts them.
        self._started = {
            "jax": bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)),
            "numba": False,
        }
        with contextlib.suppress(OSError, KeyError, ValueError):  # not Linux; or numba has run no parallel code
            self._ids = set(os.listdir("/proc/self/task")) - {str(each.native_id) for each in threading.enumerate()}
            # On Linux numba's "omp" layer is GNU OpenMP, and numba ends a forked process that runs parallel code on it.
            self._started["numba"] = sys.modules["numba"].threading_layer() == "omp"

    def had_started(self, package: str) -> bool:
        """Whether JAX, numba or polars had started threads; or, for any other package, the GNU OpenMP that it runs on.

        OpenMP's threads have no names, but they wait inside its code. That is the copy which the package's wheel
        brings, or else any loaded copy. While a thread is still running, this waits a moment to see where it stops.
        """
        if package in self._started:
            return self._started[package]
        if package == "polars":
            return any(_POLARS_WORKER.match(_read(f"task/{each}/comm")) for each in self._ids)
        copies = {file: range(int(a, 16), int(b, 16)) for a, b, file in _GOMP_CODE.findall(_read("maps"))}
        folder = rf"/{'(sklearn|scikit_learn)' if package == 'sklearn' else package}(\.libs)?/"
        code = [span for file, span in copies.items() if re.search(folder, file)] or list(copies.values())
        deadline = time.monotonic() + _LONGEST_SPIN
        while True:
            # The last word is the address of a waiting thread's next instruction, or else "running".
            places = [place for each in self._ids for place in _read(f"task/{each}/syscall").split()[-1:]]
            is_waiting = any(place.startswith("0x") and int(place, 16) in span for place in places for span in code)
            if is_waiting or not code or "running" not in places or time.monotonic() > deadline:
                return is_waiting
            time.sleep(0.01)


def _read(name: str) -> str:
    try:
        return Path("/proc/self", name).read_text(encoding="utf-8", errors="replace")
    except OSError:  # the thread has ended, or this is not Linux
        return ""
