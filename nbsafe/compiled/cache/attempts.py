"""One request to compile one function for one signature, answered from the cache where that is safe."""

from __future__ import annotations

import contextlib
import logging
import pickle
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from numba.core import caching, entrypoints, sigutils

from nbsafe.compiled import kinds, numba_types, settings
from nbsafe.compiled.cache import (
    callees,
    class_tokens,
    compilations,
    frozen_values,
    keys,
    machine_code,
    overloads,
    tracebacks,
)
from nbsafe.compiled.cache.compilations import Compilation
from nbsafe.compiled.cache.entries import Entry
from nbsafe.compiled.cache.extensions import is_nbsafes, is_numbas
from nbsafe.compiled.cache.inputs import Declared, Inputs
from nbsafe.compiled.cache.machine_code import Unsafe
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.hooks.faults import surviving


class _Content(NamedTuple):
    """Of an entry."""

    borrowed_code: str
    callees: list[callees.Callee]
    overloads: list[overloads.Overload]
    code: bytes


class Attempt:
    """Stands in for a dispatcher's cache while it compiles. numba calls `load_overload`, then `save_overload`."""

    def __init__(
        self, compiler: Any, function: FunctionType, signature: Any, flags: Any, numbas_cache: Any, *, may_load: bool
    ) -> None:
        self.numbas_cache = numbas_cache
        self._compiler, self._function, self._may_load = compiler, function, may_load
        self._result: Any = None
        self._entry: Entry | None = None
        entrypoints.init_all()  # loads the extensions that libraries have declared
        keys.note_settings()
        arguments, return_type = sigutils.normalize_signature(signature)
        compilation = self.compilation = Compilation(weakref.ref(compiler), tuple(arguments), return_type, flags)
        inputs = self._inputs = _inputs_of(compilation)
        numba_types.lay_out_deferred(inputs.objects)
        compilation.reaches = frozenset(inputs.nodes)
        compilation.is_overload = compilations.is_implementation(compiler)
        compilation.for_numba = isinstance(numbas_cache, caching.Cache)
        compilation.for_us = not compilation.for_numba and self._is_for_portable_code()
        if compilation.for_us:
            tracebacks.note_functions(inputs.objects)

    def _is_for_portable_code(self) -> bool:
        if is_nbsafes(self._function):
            return True
        if not registry.any_portable():
            return False
        is_callee = compilations.is_awaited(self._compiler) or self.compilation.is_overload
        if is_callee and class_tokens.is_compiling_for_us():
            return True  # loading its caller will ask for it
        if is_numbas(self._function):  # such as a jitclass's constructor and accessors
            return any(map(class_tokens.is_portable, self._inputs.objects))
        return kinds.has_portable_code(self._function) or registry.is_portable(self._compiler)

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._result = self.numbas_cache.load_overload(signature, context)
        if self.compilation.for_us and settings.limit_bytes():
            with _optional("loading", self._function):
                self._result = self._load(context)
            self.compilation.is_loaded = self._result is not None
        return self._result

    def _load(self, context: Any) -> Any:
        _require_no_doubt(self.compilation, self._inputs)
        entry = self._entry = Entry(keys.key_of(self._inputs, context))
        if not self._may_load:
            return None
        if (content := _read(entry, self._inputs)) is None:
            entry.claim()
            content = _read(entry, self._inputs)
        if content is None or not content.code:
            return None
        if not callees.request_again(content.callees, self.compilation, self._inputs):
            raise Unsafe("a callee has other flags here than in the process that compiled it")
        if not overloads.request_again(content.overloads, self._inputs):
            raise Unsafe("an overload that it uses no longer compiles")
        if kinds.kind_of(self._compiler) is not Kind.FUNCTION:
            context.refresh()  # numba goes on to generate a loop around a ufunc's kernel
        return machine_code.load(content.code, self._function, self.compilation.arguments, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._result = result
        self.numbas_cache.save_overload(signature, result)
        if self._entry is not None:
            with _optional("saving", self._function):
                _save(self._entry, self.compilation, self._function, result, _inputs_of(self.compilation))

    def finish(self) -> None:
        if self._entry is not None:
            self._entry.release()
        if self._result is not None:
            freezes = not (self._result.objectmode or self._result.lifted)
            frozen_values.note_compilation(self.compilation, self._inputs, freezes=freezes)
            if self.compilation.return_type is not None:
                Declared.here().signatures.setdefault(self._compiler, []).append(self._result.signature)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.numbas_cache, name)


@contextlib.contextmanager
def _optional(doing: str, function: FunctionType) -> Iterator[None]:
    """Without the cache numba compiles, which only costs time."""
    with surviving(f"{doing} the compiled code of {function.__qualname__}"):
        try:
            yield
        except (Unsafe, OSError) as reason:
            _explain(function, reason)


def _inputs_of(compilation: Compilation) -> Inputs:
    inputs = Inputs(compilation.compiler(), compilation.arguments, compilation.return_type, compilation.flags.values())
    frozen_values.note_reads(inputs)
    return inputs


def _require_no_doubt(compilation: Compilation, inputs: Inputs) -> None:
    """Compiling now must give what a new process would get from the same inputs."""
    if doubt := inputs.doubt or keys.doubt_about_settings(compilation.flags):
        raise Unsafe(doubt)
    if frozen_values.was_altered(inputs):
        raise Unsafe("something it reads has changed since it was first compiled")
    if compilation.is_in_a_cycle:
        raise Unsafe("it calls itself through another function, or with other types")
    if any(compilations.has_unrecorded_code(each, but=compilation) for each in inputs.compilers()):
        raise Unsafe("a callee was compiled before nbsafe was loaded")


def _read(entry: Entry, inputs: Inputs) -> _Content | None:
    """One without code tells processes that it cannot be cached, so that they do not wait for one another."""
    if not (data := entry.read()):
        return None if data is None else _Content("", [], [], b"")
    content: _Content = pickle.loads(data)
    return content if content.borrowed_code == keys.borrowed_code(inputs) else None


def _save(entry: Entry, compilation: Compilation, function: FunctionType, result: Any, inputs: Inputs) -> None:
    try:
        if keys.key_of(inputs, result.target_context) != entry.key:
            raise Unsafe("something it reads changed while it compiled")
        _require_no_doubt(compilation, inputs)
        link = machine_code.linker(tokens := set(keys.tokens_in(inputs)))
        code = machine_code.dump(result, compilation.arguments, tokens)
        callees.note_linked(compilation, inputs, machine_code.variables_of(result))
        called = list(callees.listed(compilation, inputs, link))
        parts = callees.with_its_overloads(compilation, inputs)
        content = _Content(keys.borrowed_code(inputs), called, list(overloads.listed(parts, inputs, link)), code)
    except Unsafe as reason:
        _explain(function, reason)
        entry.write(b"")
        return
    for callee in [*callees.direct(compilation, inputs), *(each for each in parts[1:] if each.is_overload)]:
        _save_earlier(callee)
    entry.write(pickle.dumps(content))


def _save_earlier(compilation: Compilation) -> None:
    """A callee that was compiled before any portable code called it, or under another key, has no entry yet."""
    result = compilation.result()
    if result is None or compilation.is_loaded or compilation.for_numba or compilation.return_type is not None:
        return
    inputs = _inputs_of(compilation)
    entry = Entry(keys.key_of(inputs, result.target_context))
    if _read(entry, inputs) is None:
        _save(entry, compilation, inputs.objects[0].py_func, result, inputs)


def _explain(function: FunctionType, reason: Exception) -> None:
    logging.getLogger("nbsafe").debug("%s is not cached: %s", function.__qualname__, reason)
