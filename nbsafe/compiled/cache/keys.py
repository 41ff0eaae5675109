"""The name under which a compilation is cached. It covers all that could make the machine code differ."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, config

from nbsafe.compiled.cache import class_tokens
from nbsafe.compiled.cache.bytecode import digest
from nbsafe.compiled.cache.extensions import compiler_changes
from nbsafe.compiled.cache.inputs import Inputs
from nbsafe.hooks.state import InheritedState

# These are read when the code runs, or concern other things. joblib gives its workers fewer threads than the kernel.
_IRRELEVANT = ("CACHE_", "COLOR_SCHEME", "CUDA", "DEBUG_CACHE", "NUM_THREADS", "THREADING_LAYER")
# These make the compiler print or record something, which loading would not.
_REPORTING = ("ANNOTATE", "DEBUG_ARRAY_OPT", "DUMP_", "HTML", "JIT_COVERAGE", "LLVM_PASS_T", "PARALLEL_DIAGNOSTICS")


class _Settings(InheritedState):
    def __init__(self) -> None:
        self.seen: set[str] = set()  # digests
        self.compilers: set[tuple[object, ...]] = set()  # each as its rewrites and other changes


def note_settings() -> None:
    """Called before each compilation, as numba keeps using the parts it compiled under earlier settings."""
    config.reload_config()
    _Settings.here().compilers.add(tuple(each.content for each in compiler_changes()))
    _Settings.here().seen.add(digest(sorted(_settings().items())))


def _settings() -> dict[str, object]:
    return {name: value for name, value in vars(config).items() if _is_relevant(name)}


@functools.cache
def _is_relevant(name: str) -> bool:
    return name.isupper() and not name.startswith("_") and not any(part in name for part in _IRRELEVANT)


def doubt_about_settings(flags: Any) -> str | None:
    if len(_Settings.here().seen) > 1:
        return "numba's settings have changed since it first compiled"
    if len(_Settings.here().compilers) > 1:
        return "numba's rewrites or pipeline have changed since it first compiled"
    if flags.debuginfo or any(value for name, value in _settings().items() if name.startswith(_REPORTING)):
        return "it is being debugged"
    return None


def tokens_in(inputs: Inputs) -> list[str]:
    return [class_tokens.token_of(obj) for obj in inputs.objects if class_tokens.needs_token(obj)]


def key_of(inputs: Inputs, context: Any) -> str:
    return digest(surroundings(context), inputs.digest(), tokens_in(inputs))


def surroundings(context: Any) -> str:
    """A digest of what all machine code depends on: the versions, the processor and numba's settings."""
    return digest(_versions(), context.codegen().magic_tuple(), list(_Settings.here().seen))


@functools.cache
def _versions() -> object:
    """The files tell two builds of one version apart. Our own decide the entry's format, and some are compiled."""
    libraries = [(each.__version__, _stamp(each.__file__)) for each in (numba, llvmlite, np)]
    has_blas = importlib.util.find_spec("scipy") is not None  # numba calls it if it is there, and else does without
    return (
        sys.version,
        libraries,
        has_blas,
        [_stamp(str(path)) for path in sorted(Path(__file__).parents[1].rglob("*.py"))],
    )


def borrowed_code(inputs: Inputs) -> str:
    """The state of numba's own cache, for the callees that use it.

    That cache misses changes in other files. When the user clears it to mend that, what was built on it must go too.
    """
    caches = [getattr(obj, "_cache", None) or getattr(obj, "cache", None) for obj in inputs.compilers()]
    return digest([_stamp(cache._cache_file._index_path) for cache in caches if isinstance(cache, caching.Cache)])


def _stamp(path: Any) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return path, status.st_mtime_ns, status.st_size
