"""Makes the name under which a compilation is cached. It covers all that could make the machine code differ.

That is the function's dependencies, the tokens of their classes, and the *surroundings*: the versions of Python and the
libraries, the processor, and numba's settings.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, config
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from nbsafe.compiled.cache import class_tokens
from nbsafe.compiled.cache.dependencies import Dependencies
from nbsafe.compiled.cache.descriptions import digest, file_stamp
from nbsafe.compiled.cache.extensions import compiler_changes
from nbsafe.hooks.state import InheritedState

# Settings with one of these in their name are read when the code runs, or concern other things. They must stay out of
# the key: joblib, for one, gives its workers fewer threads than the kernel has.
_IRRELEVANT = ("CACHE_", "COLOR_SCHEME", "CUDA", "DEBUG_CACHE", "NUM_THREADS", "THREADING_LAYER")
# Those that start with one of these make the compiler print or record something, which loading would not.
_REPORTING = ("ANNOTATE", "DEBUG_ARRAY_OPT", "DUMP_", "HTML", "JIT_COVERAGE", "LLVM_PASS_T", "PARALLEL_DIAGNOSTICS")


def key_of(dependencies: Dependencies, context: Any) -> str:
    return digest(surroundings(context), dependencies.digest(), tokens_in(dependencies))


def tokens_in(dependencies: Dependencies) -> list[str]:
    return [class_tokens.token_of(obj) for obj in dependencies.objects if class_tokens.needs_token(obj)]


def surroundings(context: Any) -> str:
    """A digest of what all machine code depends on. `note_settings` must have been called."""
    return digest(_versions(), context.codegen().magic_tuple(), list(_SettingsSeen.here().digests))


@functools.cache
def _versions() -> object:
    libraries = [(each.__version__, file_stamp(each.__file__)) for each in (numba, llvmlite, np)]  # and which build
    has_blas = importlib.util.find_spec("scipy") is not None  # numba calls it if it is there, and else does without
    # These decide an entry's format, so that no entry of another release of nbsafe is ever found.
    own_files = [file_stamp(str(path)) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return sys.version, libraries, has_blas, own_files


# numba's settings


class _SettingsSeen(InheritedState):
    """Those under which this process has compiled."""

    def __init__(self) -> None:
        self.digests: set[str] = set()
        self.compiler_changes: set[tuple[object, ...]] = set()


def note_settings() -> None:
    """Called before each compilation, cached or not."""
    config.reload_config()  # as compiling is about to
    _SettingsSeen.here().digests.add(digest(sorted(_settings().items())))
    _SettingsSeen.here().compiler_changes.add(tuple(each.content for each in compiler_changes()))


def doubt_about_settings(flags: Any) -> str | None:
    """Why nothing can be cached under the present settings, or None.

    After a change, numba goes on linking in those of its own functions that it compiled under the earlier ones.
    """
    if len(_SettingsSeen.here().digests) > 1:
        return "numba's settings have changed since it first compiled"
    if len(_SettingsSeen.here().compiler_changes) > 1:
        return "numba's rewrites or pipeline have changed since it first compiled"
    if flags.debuginfo or any(value for name, value in _settings().items() if name.startswith(_REPORTING)):
        return "it is being debugged"
    return None


def _settings() -> dict[str, object]:
    return {name: value for name, value in vars(config).items() if _is_relevant(name)}


@functools.cache
def _is_relevant(name: str) -> bool:
    return name.isupper() and not name.startswith("_") and not any(part in name for part in _IRRELEVANT)


# numba's own cache


def cache_attribute(compiler: Any) -> str:
    """The name under which a compiler keeps numba's cache for its function."""
    return "cache" if isinstance(compiler, UFuncDispatcher) else "_cache"


def state_of_numbas_cache(dependencies: Dependencies) -> str:
    """A digest of the files of the callees that have `cache=True`.

    numba's cache misses changes in other files. When the user clears it to mend that, what was built on it must go too.
    This is kept in the entry and not in its key, because compiling those callees writes the files.
    """
    caches = [getattr(obj, cache_attribute(obj)) for obj in dependencies.compilers()]
    return digest([file_stamp(cache._cache_file._index_path) for cache in caches if isinstance(cache, caching.Cache)])
