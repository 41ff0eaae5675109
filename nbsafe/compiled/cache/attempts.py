"""Answers one request to compile one function for one signature from the cache, or saves what numba then compiles.

Anything that goes wrong here only costs time: numba compiles, and the reason is logged at the debug level.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from numba.core import caching, entrypoints, sigutils

from nbsafe.compiled import kinds, numba_types, patching, settings
from nbsafe.compiled.cache import callees, class_tokens, compilations, frozen_values, keys, machine_code, tracebacks
from nbsafe.compiled.cache.compilations import Compilation, NotCacheable
from nbsafe.compiled.cache.dependencies import Dependencies
from nbsafe.compiled.cache.extensions import is_nbsafes, is_numbas
from nbsafe.compiled.cache.files import CacheFile
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.hooks.faults import surviving


class _CacheEntry(NamedTuple):
    numbas_files: str  # from `keys.state_of_numbas_cache`
    callees: list[callees.Callee]
    overloads: list[callees.Overload]
    code: bytes


# What an empty file means. Processes that find it compile side by side, and do not wait for one another.
_NEVER_CACHED = _CacheEntry("", [], [], b"")


class CacheAttempt:
    """Stands in for a compiler's cache during one compilation. It passes everything on to numba's own cache too."""

    def __init__(self, compiler: Any, function: FunctionType, signature: Any, flags: Any) -> None:
        cache = getattr(compiler, keys.cache_attribute(compiler))
        # A function that calls itself with other types finds the outer compilation's attempt in the place.
        self._numbas_cache: Any = cache._numbas_cache if isinstance(cache, CacheAttempt) else cache
        self._compiler, self._function = compiler, function
        self._result: Any = None
        self._file: CacheFile | None = None  # set once the key is known

        entrypoints.init_all()  # loads the extensions that installed libraries declare, as compiling would
        keys.note_settings()
        arguments, return_type = sigutils.normalize_signature(signature)
        compilation = self.compilation = Compilation(weakref.ref(compiler), tuple(arguments), return_type, flags)
        dependencies = self._dependencies = _dependencies_of(compilation)
        numba_types.lay_out_deferred(dependencies.objects)
        compilation.dependency_ids = frozenset(dependencies.by_id)
        compilation.is_overload = compilations.is_implementation(compiler)
        compilation.for_numba = isinstance(self._numbas_cache, caching.Cache)
        compilation.for_us = not compilation.for_numba and self._is_for_portable_code()
        if compilation.for_us:
            tracebacks.note_functions(dependencies.objects)

    def _is_for_portable_code(self) -> bool:
        """Unmarked code is left alone, unless portable code needs it."""
        if is_nbsafes(self._function):  # it reads or fills an instance
            return True
        if not registry.any_portable():
            return False
        is_callee = compilations.is_awaited(self._compiler) or self.compilation.is_overload
        if is_callee and compilations.is_compiling_for_us():
            return True  # loading its caller will ask for it
        if is_numbas(self._function):  # such as a jitclass's constructor and accessors
            return any(map(class_tokens.is_portable, self._dependencies.objects))
        return kinds.has_portable_code(self._function) or registry.is_portable(self._compiler)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Gives numba the compiled function, or None for it to compile."""
        self._result = self._numbas_cache.load_overload(sig, target_context)
        if self.compilation.for_us and settings.limit_bytes():
            with _optional("loading", self._function):
                self._result = self._load(target_context)
            self.compilation.is_loaded = self._result is not None
        if self._result is not None:
            self._release()
        return self._result

    def _load(self, context: Any) -> Any:
        _require_no_doubt(self.compilation, self._dependencies)
        machine_code.start_runtime(context)  # even to compile, so that the kernel leaves it for the first workers
        file = self._file = CacheFile(keys.key_of(self._dependencies, context))
        if compilations.is_recompiling(self._compiler):
            return None
        if (entry := _read(file, self._dependencies)) is None:
            file.claim()
            entry = _read(file, self._dependencies)  # another process may have finished meanwhile
        if entry is None or entry is _NEVER_CACHED:
            return None
        callees.request_again(entry.callees, self.compilation, self._dependencies)
        callees.request_overloads_again(entry.overloads, self._dependencies)
        if kinds.kind_of(self._compiler) is not Kind.FUNCTION:
            context.refresh()  # numba goes on to generate a loop around a ufunc's kernel, which needs its whole library
        return machine_code.load(entry.code, self._function, self.compilation.arguments, context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Takes what numba has compiled."""
        self._result = data
        self._numbas_cache.save_overload(sig, data)
        if self._file is not None:
            with _optional("saving", self._function):
                _save(self._file, self.compilation, self._function, data, _dependencies_of(self.compilation))
        self._release()

    def finish(self) -> None:
        """Called last, whether or not the function compiled."""
        self._release()
        if self._result is not None:
            freezes = not (self._result.objectmode or self._result.lifted)
            frozen_values.note_compilation(self.compilation, self._dependencies, freezes=freezes)
            if self.compilation.return_type is not None:
                compilations.note_declared(self._compiler, self._result.signature)

    def _release(self) -> None:
        """Lets other processes go on. It is called twice, so that an interrupt in one call leaves no lock held."""
        if self._file is not None:
            self._file.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numbas_cache, name)


def _dependencies_of(compilation: Compilation) -> Dependencies:
    dependencies = Dependencies(
        compilation.compiler(), compilation.arguments, compilation.return_type, compilation.flags.values()
    )
    frozen_values.note_reads(dependencies)
    return dependencies


def _require_no_doubt(compilation: Compilation, dependencies: Dependencies) -> None:
    """Raises NotCacheable unless compiling now gives what a new process would get from the same dependencies."""
    if doubt := dependencies.doubt or keys.doubt_about_settings(compilation.flags):
        raise NotCacheable(doubt)
    if patching.has_failed():
        raise NotCacheable("one of nbsafe's hooks into numba has failed")
    if frozen_values.was_altered(dependencies):
        raise NotCacheable("something it reads has changed since it was first compiled")
    if compilation.is_in_a_cycle:
        raise NotCacheable(callees.IN_A_CYCLE)
    if any(compilations.has_unrecorded_code(each, but=compilation) for each in dependencies.compilers()):
        raise NotCacheable("a callee was compiled before nbsafe was loaded")


def _read(file: CacheFile, dependencies: Dependencies) -> _CacheEntry | None:
    """None if the entry is missing, damaged or out of date."""
    data = file.read()
    if data is None:
        return None
    if not data:
        return _NEVER_CACHED
    entry: _CacheEntry = pickle.loads(data)
    return entry if entry.numbas_files == keys.state_of_numbas_cache(dependencies) else None


def _save(
    file: CacheFile, compilation: Compilation, function: FunctionType, result: Any, dependencies: Dependencies
) -> None:
    """Writes the entry, or else an empty file. `dependencies` must have been read after compiling."""
    try:
        if keys.key_of(dependencies, result.target_context) != file.key:
            raise NotCacheable("something it reads changed while it compiled")
        _require_no_doubt(compilation, dependencies)
        tokens = keys.tokens_in(dependencies)
        code = machine_code.dump(result, compilation.arguments, tokens)
        callees.note_linked(compilation, dependencies, machine_code.variables_of(result))
        called = callees.list_callees(compilation, dependencies, tokens)
        overloads = callees.list_overloads(compilation, dependencies, tokens)
    except NotCacheable as reason:
        _explain(function, reason)
        file.write(b"")
        return
    for callee in callees.needed_for_loading(compilation, dependencies):
        _save_earlier(callee)
    file.write(pickle.dumps(_CacheEntry(keys.state_of_numbas_cache(dependencies), called, overloads, code)))


def _save_earlier(compilation: Compilation) -> None:
    """Saves a callee that has no entry yet, as when it was compiled before any portable code called it."""
    result = compilation.result()
    if result is None or compilation.is_loaded or compilation.for_numba or compilation.return_type is not None:
        return
    dependencies = _dependencies_of(compilation)
    file = CacheFile(keys.key_of(dependencies, result.target_context))
    if _read(file, dependencies) is None:
        _save(file, compilation, dependencies.objects[0].py_func, result, dependencies)


@contextlib.contextmanager
def _optional(doing: str, function: FunctionType) -> Iterator[None]:
    """Goes on after any error in the block. A full disk, or code that cannot be cached, is no fault of nbsafe's."""
    with surviving(f"{doing} the compiled code of {function.__qualname__}"):
        try:
            yield
        except (NotCacheable, OSError) as reason:
            _explain(function, reason)


def _explain(function: FunctionType, reason: Exception) -> None:
    logging.getLogger("nbsafe").debug("%s is not cached: %s", function.__qualname__, reason)
