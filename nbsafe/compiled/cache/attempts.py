"""One request to compile one function for one signature, answered from the cache where that is safe."""

from __future__ import annotations

import logging
from types import FunctionType
from typing import Any

from numba.core import caching, entrypoints, sigutils, types
from numba.core.datamodel import default_manager

from nbsafe.compiled import kinds, settings
from nbsafe.compiled.cache import class_tokens, history, keys, machine_code, tracebacks
from nbsafe.compiled.cache.entries import Entry
from nbsafe.compiled.cache.extensions import is_nbsafes, is_numbas
from nbsafe.compiled.cache.inputs import Declared, Inputs
from nbsafe.compiled.kinds import Kind
from nbsafe.definitions import registry
from nbsafe.runtime.faults import log_fault

_log = logging.getLogger("nbsafe")


def _lay_out_deferred_types(taken: Inputs) -> None:
    """numba does this as it compiles `__init__`. If that was loaded instead, LLVM aborts on asking the class's size."""
    for obj in taken.objects:
        if isinstance(obj, types.DeferredType) and obj._define is not None:
            default_manager[obj]._define()


class Attempt:
    """Stands in for a dispatcher's cache while it compiles. numba calls `load_overload`, then `save_overload`."""

    def __init__(self, compiler: Any, function: FunctionType, signature: Any, flags: Any, numbas_cache: Any) -> None:
        self.compiler, self.function, self.flags = compiler, function, flags
        self.numbas_cache = numbas_cache
        self.arguments, self.return_type = sigutils.normalize_signature(signature)
        self.may_load = True
        self.loaded = False
        self._result: Any = None
        self._entry: Entry | None = None
        keys.note_settings()
        entrypoints.init_all()  # loads the extensions that libraries have declared
        self._inputs = self._take_inputs()
        history.note_reads(self._inputs)
        _lay_out_deferred_types(self._inputs)
        self.uses_numbas_cache = isinstance(numbas_cache, caching.Cache)
        self.is_portable = not self.uses_numbas_cache and self._is_portable()
        if self.is_portable:
            tracebacks.note_functions(self._inputs.objects)

    def _take_inputs(self) -> Inputs:
        return Inputs(self.compiler, tuple(self.arguments), self.return_type, self.flags.values())

    def _is_portable(self) -> bool:
        if is_nbsafes(self.function):
            return True
        if not registry.any_portable():
            return False
        if is_numbas(self.function):  # such as a jitclass's constructor and accessors
            return any(map(class_tokens.is_portable, self._inputs.objects))
        return kinds.has_portable_code(self.function) or registry.is_portable(self.compiler)

    def load_overload(self, signature: Any, context: Any) -> Any:
        result = self.numbas_cache.load_overload(signature, context)
        if self.is_portable and settings.limit_bytes():
            try:
                result = self._load(context)
            except Exception:
                log_fault(f"loading {self.function.__qualname__} from the compile cache")
            self.loaded = result is not None
        self._result = result
        return result

    def _load(self, context: Any) -> Any:
        doubt = self._doubt(self._inputs)
        if doubt is not None:
            _log.debug("%s is not cached: %s", self.function.__qualname__, doubt)
            return None
        self._key = keys.key_of(self._inputs, context)
        entry = self._entry = Entry(self._key)
        if not self.may_load:
            return None
        data = self._read(entry)
        if data is None:
            entry.claim()
            data = self._read(entry)
        if not data:
            return None
        if kinds.kind_of(self.compiler) is not Kind.FUNCTION:
            context.refresh()  # numba goes on to generate a loop around a ufunc's kernel
        return machine_code.load(data, self.function, context)

    def _read(self, entry: Entry) -> bytes | None:
        data = entry.read()
        if not data:
            return data
        borrowed, _, code = data.partition(b"\n")
        return code if borrowed.decode() == keys.borrowed_code(self._inputs) else None

    def _doubt(self, taken: Inputs) -> str | None:
        return taken.doubt or keys.doubt_about_settings(self.flags) or history.doubt_about(taken, self.flags)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._result = result
        self.numbas_cache.save_overload(signature, result)
        if self._entry is not None:
            try:
                self._entry.write(self._dump(result))
            except Exception:
                log_fault(f"saving {self.function.__qualname__} in the compile cache")

    def _dump(self, result: Any) -> bytes:
        try:
            now = self._take_inputs()
            history.note_reads(now)
            if keys.key_of(now, result.target_context) != self._key or now.doubt or history.was_altered(now):
                raise machine_code.Unsafe("something it reads changed while it compiled")
            code = machine_code.dump(result, set(keys.tokens_in(now)))
        except machine_code.Unsafe as reason:
            _log.debug("%s is not cached: %s", self.function.__qualname__, reason)
            return b""  # tells other processes not to wait for one another
        return keys.borrowed_code(now).encode() + b"\n" + code

    def finish(self) -> None:
        if self._entry is not None:
            self._entry.release()
        if self._result is not None:
            freezes = not (self._result.objectmode or self._result.lifted)
            history.note_compilation(self.compiler, self._inputs, self.flags, freezes=freezes)
            if self.return_type is not None:
                Declared.here().signatures.setdefault(self.compiler, []).append(self._result.signature)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.numbas_cache, name)
