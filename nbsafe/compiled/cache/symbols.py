"""Keeps the names in machine code unique among all processes, and lets recursive calls find loaded code by name.

numba makes a function's symbol from its name, its argument types and a serial number, which starts at 1. So two workers
that each compiled a closure from one factory would choose the same symbol, and a process that loaded both would run one
of them twice. Here each process counts from a random number. That must cover all code, portable or not: numba's own
functions are compiled once in a process, and linked into every caller.
"""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from numba.core import base, bytecode, funcdesc

from nbsafe.compiled.cache.compilations import NotCacheable
from nbsafe.compiled.patching import instead
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

ENVIRONMENT = "_ZN08NumbaEnv"  # starts a symbol that every function has, and which stays even when it is inlined
_UNRESOLVED = ".numba.unresolved$"  # starts that of a recursive call, which numba fills in later
_LOW_SERIAL = re.compile(r"B\dv\d{1,8}B")  # a number from numba's own counter, as it is written in a symbol


class _Symbols(InheritedState):
    """This process's serial numbers, and the symbols of the functions that it has loaded.

    It takes the place of numba's counter, `FunctionIdentity._unique_ids`. A forked child counts from a new number.
    """

    def __init__(self) -> None:
        self.numbas_next = 1  # what numba's own counter will give, unless it has been used
        self.numba_has_counted = False
        self.loaded: dict[str, str] = {}  # the symbol of each loaded function, by the one that numba would expect
        self.after_fork()

    def after_fork(self) -> None:
        self._counter = itertools.count(2**62 + int.from_bytes(os.urandom(7), "big"))

    def __next__(self) -> int:
        return next(self._counter)


def install(patches: Patches) -> None:
    # If numba's own counter has moved, code with low numbers may exist, and `check_symbol` must look out for it.
    state, present = _Symbols.here(), next(bytecode.FunctionIdentity._unique_ids)
    state.numba_has_counted |= present != state.numbas_next
    state.numbas_next = present + 1
    patches.set_attribute(bytecode.FunctionIdentity, "_unique_ids", state)

    @instead(patches, base.BaseContext, "call_unresolved")
    def call_recursively(original: Any, self: Any, builder: Any, name: str, sig: Any, args: Any) -> Any:
        return original(self, builder, state.loaded.get(name, name), sig, args)


def check_symbol(name: str) -> None:
    """Raises NotCacheable if code that has this symbol could not be linked in another process."""
    if name.startswith(_UNRESOLVED):
        raise NotCacheable("it makes a recursive call that only compiling can link")
    if name.startswith(ENVIRONMENT) and _Symbols.here().numba_has_counted and _LOW_SERIAL.search(name):
        raise NotCacheable("it holds code that was compiled before nbsafe was loaded")


def note_loaded(result: Any) -> None:
    """Lets a recursive call that is compiled later reach this signature.

        @njit
        def halvings(x): return 0 if x < 1 else 1 + halvings(x / 2)

    For an integer, this calls the code for a float. numba works that symbol out afresh, from the names of the module
    and the types, which may have been others in the process that compiled it. And it fills the call in only for symbols
    that it has seen defined.
    """
    descriptor = result.fndesc
    name = funcdesc.qualifying_prefix(descriptor.modname, descriptor.qualname)
    mangle = result.target_context.mangler
    expected = mangle(name, result.signature.args, abi_tags=descriptor.abi_tags, uid=descriptor.uid)
    _Symbols.here().loaded[expected] = descriptor.mangled_name
    result.library.codegen._rtlinker._defined.add(descriptor.mangled_name)
