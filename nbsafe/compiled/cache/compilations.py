"""A record of each compilation in this process, and of the others that it asked for.

numba compiles a callee once for each signature, with flags that it takes from the first caller. So what a function does
depends on the compilations before it, and compiling it changes those that come after.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba.core.compiler import Flags
from numba.core.targetconfig import ConfigStack

from nbsafe.hooks.state import InheritedState

Arguments = tuple[Any, ...]  # numba's types


class OverloadUse(NamedTuple):
    template: Any
    arguments: Arguments
    keywords: tuple[str, ...]  # the names of the last arguments
    flags: Any


@dataclass(eq=False)
class Compilation:
    """Of one function, for one signature. Loading counts too."""

    compiler: weakref.ref[Any]  # a dispatcher, a ufunc's dispatcher or a cfunc
    arguments: Arguments
    return_type: Any = None  # if it was declared
    flags: Any = None  # None for the implementation of a library's overload, which counts as part of its callers
    reaches: frozenset[int] = frozenset()  # the ids of its inputs
    for_us: bool = False  # its result may go into nbsafe's cache
    for_numba: bool = False  # its result may go into numba's
    is_overload: bool = False  # the implementation of one that the notebook wrote
    is_loaded: bool = False  # from nbsafe's cache
    is_in_a_cycle: bool = False  # it was typed together with another that was still in progress
    # In order, each with the flags that were there to inherit. None if only its code was used, without asking.
    requests: dict[Compilation, Any] = field(default_factory=dict)
    overloads: list[OverloadUse] = field(default_factory=list)  # those that the notebook wrote

    def result(self) -> Any:
        """What numba made, if it still has that."""
        overloads = getattr(self.compiler(), "overloads", {})
        return next((each for each in overloads.values() if tuple(each.signature.args) == self.arguments), None)


class _Compilations(InheritedState):
    """Guarded by numba's compiler lock."""

    def __init__(self) -> None:
        self.finished: weakref.WeakKeyDictionary[Any, dict[Arguments, Compilation]] = weakref.WeakKeyDictionary()
        self.in_progress: list[Compilation] = []


def in_progress() -> list[Compilation]:
    """The outermost comes first."""
    return _Compilations.here().in_progress


def of(compiler: Any) -> dict[Arguments, Compilation]:
    return _Compilations.here().finished.get(compiler, {})


def forget(compiler: Any) -> None:
    _Compilations.here().finished.pop(compiler, None)


@contextlib.contextmanager
def recording(compilation: Compilation) -> Iterator[None]:
    state = _Compilations.here()
    state.in_progress.append(compilation)
    try:
        yield
    except BaseException:
        for caller in state.in_progress[-2:-1]:  # it may go on with other types, and what was compiled so far stays
            caller.overloads += compilation.overloads
            for callee, flags in compilation.requests.items():
                caller.requests.setdefault(callee, flags)
        raise
    finally:
        state.in_progress.pop()
    if compilation.flags is not None or compilation.requests or compilation.overloads:  # most lead nowhere
        compiler = compilation.compiler()
        state.finished.setdefault(compiler, {}).setdefault(compilation.arguments, compilation)
        note_request(compiler, compilation.arguments)


def note_request(compiler: Any, arguments: Arguments) -> None:
    """The compilation in progress has asked for this one, which is finished."""
    if in_progress() and (callee := of(compiler).get(arguments)) is not None:
        in_progress()[-1].requests.setdefault(callee, ConfigStack.top_or_none())


def plain_flags(flags: Any) -> dict[str, object]:
    """All that a callee can inherit, in Python's own types."""
    plain = {name: value for name, value in flags.values().items() if isinstance(value, int | str)}
    return plain | {"fastmath": sorted(flags.fastmath.flags if flags.fastmath else ())}


def flags_from(plain: dict[str, Any]) -> Any:
    flags = Flags()
    for name, value in plain.items():
        setattr(flags, name, set(value) if name == "fastmath" else value)
    return flags


def is_awaited(compiler: Any) -> bool:
    """Whether it is among the inputs of a compilation in progress."""
    return any(id(compiler) in each.reaches for each in in_progress())


def is_implementation(compiler: Any) -> bool:
    """Whether numba made this dispatcher for an overload, as opposed to a function that someone names."""
    return bool(getattr(compiler, "targetoptions", {}).get("no_cpython_wrapper")) and not is_awaited(compiler)


def has_unrecorded_code(compiler: Any, *, but: Compilation) -> bool:
    recorded = {arguments for arguments, each in of(compiler).items() if each.flags is not None}
    recorded |= {but.arguments} if but.compiler() is compiler else set()
    return any(tuple(each.signature.args) not in recorded for each in getattr(compiler, "overloads", {}).values())
