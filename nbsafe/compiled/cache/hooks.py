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
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates
from numba.np.ufunc import dufunc, gufunc, ufuncbuilder

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import class_tokens, compilations, recursion, symbols, tracebacks
from nbsafe.compiled.cache.compilations import Compilation, OverloadUse
from nbsafe.compiled.cache.extensions import is_numbas
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

if TYPE_CHECKING:
    from nbsafe.compiled.cache.attempts import Attempt

_INSPECTORS = "get_annotation_info get_metadata inspect_asm inspect_cfg inspect_disasm_cfg inspect_llvm inspect_types"


class _Recompiling(InheritedState):
    def __init__(self) -> None:
        self.dispatchers: list[Any] = []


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
        try:
            with compilations.recording(attempt.compilation):
                yield
        finally:
            setattr(owner, slot, before)
            with surviving("recording a compilation"):
                attempt.finish()


def _start(owner: Any, function: Any, signature: Any, flags: Callable[[], Any], numbas_cache: Any) -> Attempt | None:
    with surviving("preparing a compilation"):
        from nbsafe.compiled.cache.attempts import Attempt

        try:
            parsed = flags()
        except (KeyError, ValueError):  # an option is wrong, and numba is about to say so
            return None
        may_load = not any(each is owner for each in _Recompiling.here().dispatchers)
        return Attempt(owner, function, signature, parsed, numbas_cache, may_load=may_load)
    return None


def _flags_of(function_compiler: Any) -> Any:
    """With those that it inherits from the function whose compilation has called for it."""
    flags = compiler.Flags()
    function_compiler.targetdescr.options.parse_as_flags(flags, function_compiler.targetoptions)
    return function_compiler._customize_flags(flags)


def _watching(dispatcher: Any, signature: Any) -> contextlib.AbstractContextManager[None]:
    if type(dispatcher) is not registry.CPUDispatcher or not dispatcher._can_compile:
        return contextlib.nullcontext()
    arguments, callers = tuple(sigutils.normalize_signature(signature)[0]), compilations.in_progress()
    if arguments in dispatcher.overloads:
        compilations.note_request(dispatcher, arguments)
        return contextlib.nullcontext()
    # The implementation of a library's overload is part of its caller, which has been seen already.
    for_numba = bool(callers) and callers[-1].for_numba
    is_part = compilations.is_implementation(dispatcher) and (callers or is_numbas(dispatcher.py_func))
    if is_part and (for_numba or not kinds.is_from_the_notebook(dispatcher.py_func)):
        return compilations.recording(Compilation(weakref.ref(dispatcher), arguments, for_numba=for_numba))
    return _attempting(dispatcher, "_cache", dispatcher.py_func, signature, lambda: _flags_of(dispatcher._compiler))


def _hook_overloads(patches: Patches) -> None:
    get = templates._OverloadFunctionTemplate._get_impl

    @functools.wraps(get)
    def get_impl(self: Any, args: Any, kws: Any) -> Any:
        found = get(self, args, kws)
        if found[0] is not None and compilations.in_progress():
            with surviving("recording an overload"):
                if kinds.is_from_the_notebook(found[0].py_func) or kinds.is_from_the_notebook(self._overload_func):
                    use = OverloadUse(type(self), (*args, *kws.values()), tuple(kws), ConfigStack.top_or_none())
                    compilations.in_progress()[-1].overloads.append(use)
        return found

    patches.set_attribute(templates._OverloadFunctionTemplate, "_get_impl", get_impl)


def _hook_loop_lookup(patches: Patches, ufunc_class: Any) -> None:
    """A caller that finds a ufunc's loop already there does not ask to compile it."""
    find = ufunc_class.find_ewise_function

    @functools.wraps(find)
    def find_ewise_function(self: Any, ewise_types: Any) -> Any:
        signature, result = find(self, ewise_types)
        if signature is not None and global_compiler_lock.is_locked():
            compilations.note_request(self._dispatcher, tuple(signature.args))
        return signature, result

    patches.set_attribute(ufunc_class, "find_ewise_function", find_ewise_function)


def _hook_compilers(patches: Patches) -> None:
    compile_function, compile_kernel = Dispatcher.compile, ufuncbuilder.UFuncDispatcher._compile_core
    compile_cfunc, recompile = ccallback.CFunc.compile, Dispatcher.recompile

    @functools.wraps(compile_function)
    def function(self: Any, sig: Any) -> Any:
        with global_compiler_lock, _watching(self, sig):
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
        with global_compiler_lock:
            compilations.forget(self)
            _Recompiling.here().dispatchers.append(self)
            try:
                recompile(self)
            finally:
                _Recompiling.here().dispatchers.pop()

    patches.set_attribute(Dispatcher, "compile", function)
    patches.set_attribute(Dispatcher, "recompile", again)
    patches.set_attribute(ufuncbuilder.UFuncDispatcher, "_compile_core", kernel)
    patches.set_attribute(ccallback.CFunc, "compile", cfunc)


def _loaded(compiler: Any) -> list[Compilation]:
    return [each for each in compilations.of(compiler).values() if each.is_loaded]


def _hook_inspection(patches: Patches) -> None:
    """Loaded code has no annotations or assembly to show, so it is compiled for the occasion."""

    def compiling_first(inspect: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(inspect)
        def inspecting(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not _loaded(self):
                return inspect(self, *args, **kwargs)
            with global_compiler_lock:
                running = dict(self.overloads)
                try:
                    for each in _loaded(self):
                        with ConfigStack().enter(each.flags):  # so that it inherits what it did then
                            return_type = running[each.arguments].signature.return_type
                            self.overloads[each.arguments] = self._compiler.compile(each.arguments, return_type)
                    return inspect(self, *args, **kwargs)
                finally:
                    self.overloads.update(running)

        return inspecting

    for name in (*_INSPECTORS.split(), "parallel_diagnostics"):
        patches.set_attribute(registry.CPUDispatcher, name, compiling_first(getattr(Dispatcher, name)))

    show_cfunc = ccallback.CFunc.inspect_llvm

    @functools.wraps(show_cfunc)
    def inspect_llvm(self: Any) -> Any:
        return self._compile_uncached().library.get_llvm_str() if _loaded(self) else show_cfunc(self)

    patches.set_attribute(ccallback.CFunc, "inspect_llvm", inspect_llvm)


def install(patches: Patches) -> None:
    symbols.install(patches)
    class_tokens.install(patches)
    tracebacks.install(patches)
    recursion.install(patches)
    _hook_loop_lookup(patches, dufunc.DUFunc)
    _hook_loop_lookup(patches, gufunc.GUFunc)
    _hook_overloads(patches)
    _hook_inspection(patches)
    _hook_compilers(patches)
