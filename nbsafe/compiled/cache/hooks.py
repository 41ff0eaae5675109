"""Hooks that put an `Attempt` between numba and each function that it compiles."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from numba.core import ccallback, compiler, registry, sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.np.ufunc import ufuncbuilder

from nbsafe.compiled.cache import class_tokens, symbols, tracebacks
from nbsafe.compiled.cache.extensions import is_numbas
from nbsafe.runtime.faults import log_fault
from nbsafe.runtime.patches import Patches
from nbsafe.runtime.state import InheritedState

if TYPE_CHECKING:
    from nbsafe.compiled.cache.attempts import Attempt

_INSPECTORS = "get_annotation_info get_metadata inspect_asm inspect_cfg inspect_disasm_cfg inspect_llvm inspect_types"


class _Dispatchers(InheritedState):
    def __init__(self) -> None:
        self.loaded: weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()
        self.recompiling: list[Any] = []


@contextlib.contextmanager
def _attempting(owner: Any, slot: str, function: Any, signature: Any, flags: Callable[[], Any]) -> Iterator[None]:
    """Puts an attempt in `owner`'s slot for a cache, for the length of one compilation."""
    with global_compiler_lock:
        before = getattr(owner, slot)
        attempt = _start(owner, function, signature, flags, getattr(before, "numbas_cache", before))
        if attempt is None:
            yield
            return
        setattr(owner, slot, attempt)
        class_tokens.Linking.here().in_progress.append(
            class_tokens.Compiling(attempt.is_portable, attempt.uses_numbas_cache)
        )
        try:
            yield
        finally:
            class_tokens.Linking.here().in_progress.pop()
            setattr(owner, slot, before)
            if attempt.loaded:
                _Dispatchers.here().loaded.setdefault(owner, set()).add(tuple(attempt.arguments))
            try:
                attempt.finish()
            except Exception:
                log_fault("recording a compilation")


def _start(owner: Any, function: Any, signature: Any, flags: Callable[[], Any], numbas_cache: Any) -> Attempt | None:
    try:
        from nbsafe.compiled.cache.attempts import Attempt

        attempt = Attempt(owner, function, signature, flags(), numbas_cache)
    except Exception:
        log_fault("preparing a compilation")
        return None
    attempt.may_load = not any(each is owner for each in _Dispatchers.here().recompiling)
    return attempt


def _flags_of(function_compiler: Any) -> Any:
    """With those that it inherits from the function whose compilation has called for it."""
    flags = compiler.Flags()
    function_compiler.targetdescr.options.parse_as_flags(flags, function_compiler.targetoptions)
    return function_compiler._customize_flags(flags)


def _needs_no_attempt(dispatcher: Any, signature: Any) -> bool:
    if type(dispatcher) is not registry.CPUDispatcher or not dispatcher._can_compile:
        return True
    # An overload's implementation is part of its caller, which has been seen already.
    if dispatcher.targetoptions.get("no_cpython_wrapper") and (
        class_tokens.Linking.here().in_progress or is_numbas(dispatcher.py_func)
    ):
        return True
    return tuple(sigutils.normalize_signature(signature)[0]) in dispatcher.overloads


def _hook_compilers(patches: Patches) -> None:
    compile_function, compile_kernel = Dispatcher.compile, ufuncbuilder.UFuncDispatcher._compile_core
    compile_cfunc, recompile = ccallback.CFunc.compile, Dispatcher.recompile

    @functools.wraps(compile_function)
    def function(self: Any, sig: Any) -> Any:
        if _needs_no_attempt(self, sig):
            return compile_function(self, sig)
        with _attempting(self, "_cache", self.py_func, sig, lambda: _flags_of(self._compiler)):
            return compile_function(self, sig)

    @functools.wraps(compile_kernel)
    def kernel(self: Any, sig: Any, flags: Any, *args: Any, **kwargs: Any) -> Any:
        with _attempting(self, "cache", self.py_func, sig, lambda: flags):
            return compile_kernel(self, sig, flags, *args, **kwargs)

    @functools.wraps(compile_cfunc)
    def cfunc(self: Any) -> None:
        with _attempting(self, "_cache", self._pyfunc, self._sig, lambda: _flags_of(self._compiler)):
            compile_cfunc(self)

    @functools.wraps(recompile)
    def again(self: Any) -> None:
        from nbsafe.compiled.cache import history

        with global_compiler_lock:
            history.forget_compilations(self)
            _Dispatchers.here().loaded.pop(self, None)
            _Dispatchers.here().recompiling.append(self)
            try:
                recompile(self)
            finally:
                _Dispatchers.here().recompiling.pop()

    patches.set_attribute(Dispatcher, "compile", function)
    patches.set_attribute(Dispatcher, "recompile", again)
    patches.set_attribute(ufuncbuilder.UFuncDispatcher, "_compile_core", kernel)
    patches.set_attribute(ccallback.CFunc, "compile", cfunc)


def _hook_inspection(patches: Patches) -> None:
    """Loaded code has no annotations or assembly to show, so it is compiled for the occasion."""

    def compiling_first(inspect: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(inspect)
        def inspecting(self: Any, *args: Any, **kwargs: Any) -> Any:
            loaded = _Dispatchers.here().loaded.get(self)
            if not loaded:
                return inspect(self, *args, **kwargs)
            with global_compiler_lock:
                running = {arguments: self.overloads[arguments] for arguments in loaded}
                try:
                    for arguments, result in running.items():
                        self.overloads[arguments] = self._compiler.compile(arguments, result.signature.return_type)
                    return inspect(self, *args, **kwargs)
                finally:
                    self.overloads.update(running)

        return inspecting

    for name in (*_INSPECTORS.split(), "parallel_diagnostics"):
        patches.set_attribute(registry.CPUDispatcher, name, compiling_first(getattr(Dispatcher, name)))

    show_cfunc = ccallback.CFunc.inspect_llvm

    @functools.wraps(show_cfunc)
    def inspect_llvm(self: Any) -> Any:
        return (
            self._compile_uncached().library.get_llvm_str() if self in _Dispatchers.here().loaded else show_cfunc(self)
        )

    patches.set_attribute(ccallback.CFunc, "inspect_llvm", inspect_llvm)


def install(patches: Patches) -> None:
    symbols.install(patches)
    class_tokens.install(patches)
    tracebacks.install(patches)
    _hook_inspection(patches)
    _hook_compilers(patches)
