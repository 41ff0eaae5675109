"""Lets a recursive call reach a signature that was loaded, and notices compilations that depend on one another.

    @njit
    def halvings(x): return 0 if x < 1 else 1 + halvings(x / 2)

For an integer, this calls the code for a float through a symbol that numba fills in when it compiles that code. numba
also works the symbol's name out afresh, from the module's name and the types' names, which differ between processes.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from numba.core import base, funcdesc, types

from nbsafe.compiled.cache import compilations
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class _Symbols(InheritedState):
    def __init__(self) -> None:
        self.by_expected_name: dict[str, str] = {}


def announce(result: Any) -> None:
    descriptor, context = result.fndesc, result.target_context
    name = funcdesc.qualifying_prefix(descriptor.modname, descriptor.qualname)
    expected = context.mangler(name, result.signature.args, abi_tags=descriptor.abi_tags, uid=descriptor.uid)
    _Symbols.here().by_expected_name[expected] = descriptor.mangled_name
    result.library.codegen._rtlinker._defined.add(descriptor.mangled_name)


def _note_cycle(dispatcher: Any) -> None:
    """The function being typed has named one that is being compiled. Plain recursion is a cycle of one, and is safe."""
    cycle = list(itertools.dropwhile(lambda each: each.compiler() is not dispatcher, compilations.in_progress()))
    for each in cycle if len(cycle) > 1 else ():
        each.is_in_a_cycle = True


def install(patches: Patches) -> None:
    call, initialise = base.BaseContext.call_unresolved, types.RecursiveCall.__init__

    @functools.wraps(initialise)
    def __init__(self: Any, dispatcher_type: Any) -> None:
        initialise(self, dispatcher_type)
        _note_cycle(dispatcher_type.dispatcher)

    @functools.wraps(call)
    def call_unresolved(context: Any, builder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return call(context, builder, _Symbols.here().by_expected_name.get(name, name), *args, **kwargs)

    patches.set_attribute(base.BaseContext, "call_unresolved", call_unresolved)
    patches.set_attribute(types.RecursiveCall, "__init__", __init__)
