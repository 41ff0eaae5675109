"""Starts numba's threads for loaded code that needs them, as compiling it would have. Without them it crashes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from numba.core import codegen, typed_passes
from numba.np.ufunc import parallel

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches

_PARALLEL_LOOP = "numba_parallel_for"
_SYMBOLS = frozenset({_PARALLEL_LOOP, "get_num_threads", "get_thread_id", "get_parallel_chunksize"})


def start_for(symbols: Iterable[str], starters: Iterable[Callable[[], object]]) -> None:
    """numba's own starter goes with all `parallel=True` code, but compiling starts threads only for a parallel loop."""
    if _SYMBOLS.intersection(symbols):
        parallel._launch_threads()
    for start in starters:
        if start is not typed_passes._reload_parfors:
            start()


def install(patches: Patches) -> None:
    """For numba's own cache. A caller of a loaded parallel function may be in there without the note to start them."""
    load = codegen.CPUCodegen.unserialize_library

    @functools.wraps(load)
    def unserialize_library(self: Any, serialized: Any) -> Any:
        with surviving("looking for a parallel loop in cached code"):
            _, form, content = serialized
            if form == "object" and _PARALLEL_LOOP.encode() + b"\0" in content[0]:
                parallel._launch_threads()
        return load(self, serialized)

    patches.set_attribute(codegen.CPUCodegen, "unserialize_library", unserialize_library)
