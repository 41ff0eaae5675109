"""Starts numba's runtime, which counts references, from the cache. Each new worker would compile it otherwise."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from numba.core.runtime import nrtdynmod, rtsys

from nbsafe.compiled.cache import keys
from nbsafe.compiled.cache.entries import Entry
from nbsafe.hooks.patches import Patches


def start(context: Any) -> None:
    """Call with numba's compiler lock. It does nothing in a process that has compiled or loaded code before."""
    patches = Patches()
    if hasattr(nrtdynmod, "create_nrt_module") and hasattr(nrtdynmod, "compile_nrt_functions"):
        patches.set_attribute(nrtdynmod, "compile_nrt_functions", _library)
    try:
        rtsys.initialize(context)
    finally:
        patches.undo()


def _library(context: Any) -> Any:
    entry = Entry(keys.surroundings(context), ".runtime")
    if data := entry.read():
        return context.codegen().unserialize_library(pickle.loads(data))
    module, library = nrtdynmod.create_nrt_module(context)
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    with contextlib.suppress(OSError):
        entry.write(pickle.dumps(library.serialize_using_object_code()))
    return library
