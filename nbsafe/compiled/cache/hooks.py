"""Puts a `CacheAttempt` between numba and each function that it compiles, to load that function or else save it.

numba calls `load_overload` on a function's cache before it compiles, and `save_overload` afterwards. So for the length
of one compilation, an attempt stands where that cache is. If any hook here does not fit, none is installed.

    CacheAttempt(...)   finds the dependencies, and decides whether the function is one for this cache
    load_overload       on a hit, asks for the callees and loads the code; on a miss, claims the key
    (numba compiles)    only on a miss. Each callee that it compiles has its own attempt, inside this one.
    save_overload       checks that the key still holds, writes the entry, and lets waiting processes go on
    finish              records what was frozen

Unmarked code gets an attempt too, though only to keep the record: portable code may call it later.

Anything that goes wrong in an attempt only costs time: numba compiles, and the reason is logged at the debug level.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from numba.core import caching, entrypoints, sigutils, types
from numba.core.ccallback import CFunc
from numba.core.compiler import Flags
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from nbsafe.compiled import kinds, numba_types, patching, settings
from nbsafe.compiled.cache import (
    callees,
    class_tokens,
    compilations,
    files,
    frozen_values,
    machine_code,
    symbols,
    tracebacks,
)
from nbsafe.compiled.cache.compilations import Compilation, NotCacheable
from nbsafe.compiled.cache.dependencies import Dependencies
from nbsafe.compiled.cache.extensions import is_nbsafes, is_numbas
from nbsafe.compiled.cache.files import CacheFile
from nbsafe.compiled.kinds import Kind
from nbsafe.compiled.patching import COMPILER_LOCK, after, instead, protected
from nbsafe.definitions import registry
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches

_INSPECTORS = (
    *("get_annotation_info", "get_metadata", "parallel_diagnostics"),
    *("inspect_asm", "inspect_cfg", "inspect_disasm_cfg", "inspect_llvm", "inspect_types"),
)


def install(patches: Patches) -> None:
    # numba will call an attempt as it calls these.
    patching.require_parameters(caching.Cache.load_overload, "self", "sig", "target_context")
    patching.require_parameters(caching.Cache.save_overload, "self", "sig", "data")
    for module in (symbols, class_tokens, tracebacks, callees):
        module.install(patches)
    _hook_compilers(patches)
    _hook_requests(patches)
    _hook_inspectors(patches)


def _hook_compilers(patches: Patches) -> None:
    """Wraps the methods that compile a numba function, a ufunc's kernel and a cfunc, and `f.recompile()`."""

    @instead(patches, Dispatcher, "compile")
    def compile_function(original: Any, self: Any, sig: Any) -> Any:
        with COMPILER_LOCK, _following(self, sig):
            return original(self, sig)

    @instead(patches, UFuncDispatcher, "_compile_core")
    def compile_kernel(original: Any, self: Any, sig: Any, flags: Any, locals: Any) -> Any:
        with COMPILER_LOCK, _attempting(lambda: CacheAttempt(self, self.py_func, sig, flags), self):
            return original(self, sig, flags, locals)

    @instead(patches, CFunc, "compile")
    def compile_cfunc(original: Any, self: Any) -> Any:
        with COMPILER_LOCK, _attempting(lambda: _attempt_for(self, kinds.signature_of(self)), self):
            return original(self)

    @instead(patches, Dispatcher, "recompile")
    def recompile(original: Any, self: Any) -> Any:
        with COMPILER_LOCK, compilations.recompiling(self):
            return original(self)


def _following(dispatcher: Any, signature: Any) -> contextlib.AbstractContextManager[None]:
    """What is to surround one call of `dispatcher.compile`: an attempt, only a record, or nothing."""
    try:
        arguments, _ = sigutils.normalize_signature(signature)
    except Exception:  # the signature is wrong, and numba is about to say so
        return contextlib.nullcontext()
    with protected("looking at a compilation"):
        if type(dispatcher) is not CPUDispatcher or not kinds.is_lazy(dispatcher):
            return contextlib.nullcontext()
        if tuple(arguments) in dispatcher.overloads:
            compilations.note_request(dispatcher, tuple(arguments))
            return contextlib.nullcontext()
        # The implementation of a library's overload gets no entry of its own. Its code is part of its caller's.
        callers = compilations.in_progress()
        for_numba = bool(callers) and callers[-1].for_numba
        is_part = compilations.is_implementation(dispatcher) and (callers or is_numbas(dispatcher.py_func))
        if is_part and (for_numba or not kinds.is_from_the_notebook(dispatcher.py_func)):
            return compilations.recording(Compilation(weakref.ref(dispatcher), tuple(arguments), for_numba=for_numba))
        return _attempting(lambda: _attempt_for(dispatcher, signature), dispatcher)
    return contextlib.nullcontext()


def _attempt_for(obj: Any, signature: Any) -> CacheAttempt | None:
    """Makes the attempt for a numba function or a cfunc; None if its options are wrong.

    It works out the flags as numba is about to, with those that are inherited from the caller being compiled.
    """
    function_compiler, flags = kinds.compiler_of(obj), Flags()
    try:
        function_compiler.targetdescr.options.parse_as_flags(flags, function_compiler.targetoptions)
    except (KeyError, ValueError):  # an option is wrong, and numba is about to say so
        return None
    return CacheAttempt(obj, kinds.function_of(obj), signature, function_compiler._customize_flags(flags))


@contextlib.contextmanager
def _attempting(make_attempt: Callable[[], CacheAttempt | None], owner: Any) -> Iterator[None]:
    """Puts an attempt in place of `owner`'s cache, for the length of the block."""
    attempt = None
    with surviving("preparing a compilation"):  # its callers will see that it has code of which there is no record
        attempt = make_attempt()
    if attempt is None:
        yield
        return
    slot = _cache_attribute(owner)
    before = getattr(owner, slot)
    try:
        setattr(owner, slot, attempt)
        with compilations.recording(attempt.compilation):
            yield
    finally:
        setattr(owner, slot, before)
        with protected("recording a compilation"):
            attempt.finish()


def _hook_requests(patches: Patches) -> None:
    """Records the two ways in which a caller can use a function without asking to compile it.

    One is to find a loop that a ufunc already has. The other is to call a function that is still being compiled.
    """

    def found_loop(found: Any, self: Any, ewise_types: Any) -> None:
        signature, _ = found
        if signature is not None and patching.is_compiling():
            compilations.note_request(kinds.dispatcher_of(self), tuple(signature.args))

    for ufunc_class in (DUFunc, GUFunc):
        after(patches, ufunc_class, "find_ewise_function")(found_loop)

    @after(patches, types.RecursiveCall, "__init__")
    def found_recursion(result: None, self: Any, dispatcher_type: Any) -> None:
        compilations.note_recursion(dispatcher_type.dispatcher)


def _hook_inspectors(patches: Patches) -> None:
    """Makes `f.inspect_types()`, `f.inspect_asm()` and the like work on a function that was loaded from the cache.

    Loaded code has no annotations or assembly to show. So each loaded signature is compiled, and stands in for the
    length of that call.
    """

    def inspect_function(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _loaded(self):
            return original(self, *args, **kwargs)
        with COMPILER_LOCK:
            running = dict(self.overloads)
            try:
                for each in _loaded(self):
                    with ConfigStack().enter(each.flags):  # so that it inherits what it did then
                        return_type = running[each.arguments].signature.return_type
                        self.overloads[each.arguments] = kinds.compiler_of(self).compile(each.arguments, return_type)
                return original(self, *args, **kwargs)
            finally:
                self.overloads.update(running)

    for name in _INSPECTORS:
        instead(patches, CPUDispatcher, name)(inspect_function)

    @instead(patches, CFunc, "inspect_llvm")
    def inspect_cfunc(original: Any, self: Any) -> Any:
        return self._compile_uncached().library.get_llvm_str() if _loaded(self) else original(self)


def _loaded(obj: Any) -> list[Compilation]:
    return [each for each in compilations.of(obj).values() if each.is_loaded]


# One attempt


class _CacheEntry(NamedTuple):
    """What a cache file holds: what to ask numba for before loading, and the bytes from `machine_code.dump`."""

    callees: list[callees.Callee]
    overloads: list[callees.Overload]
    code: bytes


class CacheAttempt:
    """Stands in for a compiler's cache during one compilation. It passes everything on to numba's own cache too."""

    def __init__(self, compiler: Any, function: FunctionType, signature: Any, flags: Any) -> None:
        self.numbas_cache = _numbas_cache_of(compiler)
        self._compiler, self._function = compiler, function
        self._result: Any = None
        self._file: CacheFile | None = None  # set once the key is known

        entrypoints.init_all()  # loads the extensions that installed libraries declare, as compiling would
        files.note_settings()
        arguments, return_type = sigutils.normalize_signature(signature)
        compilation = self.compilation = Compilation(weakref.ref(compiler), tuple(arguments), return_type, flags)
        dependencies = self._dependencies = _dependencies_of(compilation)
        numba_types.lay_out_deferred(dependencies.objects)
        compilation.dependency_ids = frozenset(dependencies.by_id)
        compilation.for_numba = isinstance(self.numbas_cache, caching.Cache)
        compilation.for_us = not compilation.for_numba and self._is_for_portable_code()
        if compilation.for_us:
            tracebacks.note_functions(dependencies.objects)

    def _is_for_portable_code(self) -> bool:
        """Whether this compilation belongs in nbsafe's cache. Unmarked code does only when portable code needs it."""
        if is_nbsafes(self._function):  # it reads or fills an instance
            return True
        if not registry.any_portable():
            return False
        is_callee = compilations.is_awaited(self._compiler) or compilations.is_implementation(self._compiler)
        if is_callee and compilations.is_compiling_for_us():
            return True  # loading its caller will ask for it
        if is_numbas(self._function):  # such as a jitclass's constructor and accessors
            return any(map(class_tokens.is_portable, self._dependencies.objects))
        return kinds.has_portable_code(self._function) or registry.is_portable(self._compiler)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Gives numba the compiled function, or None for it to compile."""
        self._result = self.numbas_cache.load_overload(sig, target_context)
        if self.compilation.for_us and settings.limit_bytes():
            with _optional("loading", self._function):
                self._result = self._load(target_context)
            self.compilation.is_loaded = self._result is not None
        if self._result is not None:
            self._release()
        return self._result

    def _load(self, context: Any) -> Any:
        """Gives the function from its entry, or None on a miss, after which this process may hold the key's lock.

        Raises NotCacheable if the function cannot be cached, or if its entry does not fit this process.
        """
        _require_no_doubt(self.compilation, self._dependencies)
        machine_code.start_runtime(context)  # even to compile, so that the kernel leaves it for the first workers
        file = self._file = CacheFile(files.key_of(self._dependencies, context))
        if compilations.is_recompiling(self._compiler):
            return None
        if (data := file.read()) is None:
            file.claim()
            data = file.read()  # another process may have finished meanwhile
        if not data:  # an empty file says that it cannot be cached, so that processes do not wait for one another
            return None
        entry: _CacheEntry = pickle.loads(data)
        callees.request_again(entry.callees, self.compilation, self._dependencies)
        callees.request_overloads_again(entry.overloads, self._dependencies)
        if kinds.kind_of(self._compiler) is not Kind.FUNCTION:
            context.refresh()  # numba goes on to generate a loop around a ufunc's kernel, which needs its whole library
        return machine_code.load(entry.code, self._function, self.compilation.arguments, context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Takes what numba has compiled."""
        self._result = data
        self.numbas_cache.save_overload(sig, data)
        if self._file is not None:
            with _optional("saving", self._function):
                self._save(self._file, data)
        self._release()

    def _save(self, file: CacheFile, result: Any) -> None:
        """Writes the entry. If the code cannot be cached, it writes an empty file, and raises NotCacheable.

        The dependencies are read again, because compiling runs the Python code of overloads, which may change them.
        """
        compilation, dependencies = self.compilation, _dependencies_of(self.compilation)
        try:
            if files.key_of(dependencies, result.target_context) != file.key:
                raise NotCacheable("something it reads changed while it compiled")
            _require_no_doubt(compilation, dependencies)
            tokens = files.tokens_in(dependencies)
            code = machine_code.dump(result, compilation.arguments, tokens)
            callees.note_linked(compilation, dependencies, machine_code.variables_of(result))
            called = callees.list_callees(compilation, dependencies, tokens)
            overloads = callees.list_overloads(compilation, dependencies, tokens)
        except NotCacheable:
            file.write(b"")
            raise
        file.write(pickle.dumps(_CacheEntry(called, overloads, code)))

    def finish(self) -> None:
        """Releases the lock, and records what the function froze. Called last, whether or not it compiled."""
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
        return getattr(self.numbas_cache, name)


def _cache_attribute(compiler: Any) -> str:
    """The name under which a compiler keeps numba's cache for its function."""
    return "cache" if isinstance(compiler, UFuncDispatcher) else "_cache"


def _numbas_cache_of(compiler: Any) -> Any:
    """numba's own cache for a compiler, even while an attempt stands in its place. Most have a `NullCache`."""
    cache = getattr(compiler, _cache_attribute(compiler))
    return cache.numbas_cache if isinstance(cache, CacheAttempt) else cache


def _dependencies_of(compilation: Compilation) -> Dependencies:
    """Reads all that a compilation depends on now, and has `frozen_values` note whatever of it has changed."""
    dependencies = Dependencies(
        compilation.compiler(), compilation.arguments, compilation.return_type, compilation.flags.values()
    )
    frozen_values.note_reads(dependencies)
    return dependencies


def _require_no_doubt(compilation: Compilation, dependencies: Dependencies) -> None:
    """Raises NotCacheable unless compiling now gives what a new process would get from the same dependencies."""
    if doubt := dependencies.doubt or files.doubt_about_settings(compilation.flags):
        raise NotCacheable(doubt)
    if patching.has_failed():
        raise NotCacheable("one of nbsafe's hooks into numba has failed")
    if frozen_values.was_altered(dependencies):
        raise NotCacheable("something it reads has changed since it was first compiled")
    if compilation.is_in_a_cycle:
        raise NotCacheable(callees.IN_A_CYCLE)
    for compiler in dependencies.compilers():
        if compilations.has_unrecorded_code(compiler, but=compilation):
            raise NotCacheable("a callee was compiled before nbsafe was loaded")
        if isinstance(_numbas_cache_of(compiler), caching.Cache):  # its code may be older than its source
            raise NotCacheable("a callee has `cache=True`")


@contextlib.contextmanager
def _optional(doing: str, function: FunctionType) -> Iterator[None]:
    """Goes on after any error in the block. A full disk, or code that cannot be cached, is no fault of nbsafe's."""
    with surviving(f"{doing} the compiled code of {function.__qualname__}"):
        try:
            yield
        except (NotCacheable, OSError) as reason:
            logging.getLogger("nbsafe").debug("%s is not cached: %s", function.__qualname__, reason)
