"""The hooks that put a `CacheAttempt` between numba and each function that it compiles, and record what it asks for.

numba calls `load_overload` on a function's cache before it compiles, and `save_overload` afterwards. So for the length
of one compilation, an attempt stands where that cache is. If any hook here does not fit, none is installed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import caching, compiler, sigutils, types
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from nbsafe.compiled import kinds, patching
from nbsafe.compiled.cache import callees, class_tokens, compilations, symbols, tracebacks
from nbsafe.compiled.cache.attempts import CacheAttempt
from nbsafe.compiled.cache.compilations import Compilation
from nbsafe.compiled.cache.extensions import is_numbas
from nbsafe.compiled.cache.keys import cache_attribute
from nbsafe.compiled.patching import COMPILER_LOCK, after, instead, protected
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
    """Works out the flags as numba is about to, with those that are inherited from the caller being compiled."""
    function_compiler, flags = kinds.compiler_of(obj), compiler.Flags()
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
    slot = cache_attribute(owner)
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
    """Records the two ways in which a caller can use a function without asking to compile it."""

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
    """Loaded code has no annotations or assembly for `f.inspect_types()` to show, so it is compiled for that."""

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


def _loaded(compiler: Any) -> list[Compilation]:
    return [each for each in compilations.of(compiler).values() if each.is_loaded]
