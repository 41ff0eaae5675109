"""Keeps a record of each compilation in this process, and of the others that it asked for.

numba compiles a callee once for each signature, with flags that it takes from the first caller. So what a function does
depends on the compilations before it, and compiling it changes those that come after. `hooks` writes this record, and
the rest of the cache reads it.

A *compiler* here is whatever compiles one function: a numba function, the dispatcher of a ufunc's kernel, or a cfunc.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba.core.compiler import Flags
from numba.core.targetconfig import ConfigStack

from nbsafe.hooks.state import InheritedState

Arguments = tuple[Any, ...]  # numba's types


class NotCacheable(Exception):
    """This code might fail, or do something else, in another process. The message completes "f is not cached:"."""


class OverloadUse(NamedTuple):
    """A compilation's use of an `@overload` or `@register_jitable` that the notebook wrote."""

    template: Any  # the class that numba made for the decorator
    arguments: Arguments
    keywords: tuple[str, ...]  # the names of the last arguments
    flags: Any


@dataclass(eq=False)
class Compilation:
    """The record of one function being compiled, or loaded from a cache, for one signature."""

    compiler: weakref.ref[Any]
    arguments: Arguments
    return_type: Any = None  # if it was declared
    flags: Any = None  # None for the implementation of a library's overload, which counts as part of its callers
    dependency_ids: frozenset[int] = frozenset()
    for_us: bool = False  # its result may go into nbsafe's cache
    for_numba: bool = False  # its result may go into numba's own
    is_loaded: bool = False  # from nbsafe's cache
    is_in_a_cycle: bool = False  # it was typed together with another that was still in progress
    # Its callees, in order, each with the flags that were there to inherit. None if it only used code that was there.
    requests: dict[Compilation, Any] = field(default_factory=dict)
    overloads: list[OverloadUse] = field(default_factory=list)

    def result(self) -> Any:
        """What numba made, if it still has that."""
        return next((each for each in _results(self.compiler()) if tuple(each.signature.args) == self.arguments), None)


def _results(compiler: Any) -> list[Any]:
    return list(getattr(compiler, "overloads", {}).values())  # a cfunc has no such table


class _Compilations(InheritedState):
    """This process's record: what has finished, by compiler, and what is in progress. Guarded by the compiler lock."""

    def __init__(self) -> None:
        self.finished: weakref.WeakKeyDictionary[Any, dict[Arguments, Compilation]] = weakref.WeakKeyDictionary()
        self.declared: weakref.WeakKeyDictionary[Any, list[object]] = weakref.WeakKeyDictionary()
        self.in_progress: list[Compilation] = []
        self.recompiling: list[Any] = []


# Reading the record


def of(compiler: Any) -> dict[Arguments, Compilation]:
    """A compiler's finished compilations, by their argument types."""
    return _Compilations.here().finished.get(compiler, {})


def in_progress() -> list[Compilation]:
    """The compilations under way, outermost first. They nest, as numba compiles a callee to type its caller."""
    return _Compilations.here().in_progress


def declared_signatures(compiler: Any) -> list[object]:
    """The signatures for which a compiler was told the return type, as by `njit("f8(f8)")`, and did not infer it."""
    return _Compilations.here().declared.get(compiler, [])


def is_recompiling(compiler: Any) -> bool:
    return any(each is compiler for each in _Compilations.here().recompiling)


def is_compiling_for_us() -> bool:
    """Whether the code that numba is generating may end up in nbsafe's cache."""
    return any(each.for_us for each in in_progress()) and not in_progress()[-1].for_numba


def is_awaited(compiler: Any) -> bool:
    """Whether `compiler` is among the dependencies of a compilation in progress."""
    return any(id(compiler) in each.dependency_ids for each in in_progress())


def is_implementation(compiler: Any) -> bool:
    """Whether numba made this dispatcher for an overload, as opposed to a function that someone calls by name.

    `overload` compiles with `no_cpython_wrapper`. A user may set that too, but then a caller names the function, so it
    is among that caller's dependencies.
    """
    return bool(getattr(compiler, "targetoptions", {}).get("no_cpython_wrapper")) and not is_awaited(compiler)


def has_unrecorded_code(compiler: Any, *, but: Compilation) -> bool:
    """Whether `compiler` has code that the record lacks, as from before `%load_ext`. What that froze is unknown.

    `but` is the compilation that is asking, which has not been added to the record yet.
    """
    recorded = {arguments for arguments, each in of(compiler).items() if each.flags is not None}
    if but.compiler() is compiler:
        recorded.add(but.arguments)
    return any(tuple(each.signature.args) not in recorded for each in _results(compiler))


# Writing it


@contextlib.contextmanager
def recording(compilation: Compilation) -> Iterator[None]:
    """Counts the compilation as in progress during the block, and as finished if the block succeeds."""
    state = _Compilations.here()
    caller = state.in_progress[-1] if state.in_progress else None
    try:
        state.in_progress.append(compilation)
        yield
    except BaseException:
        if caller is not None:  # it may go on with other types, and what has been compiled so far stays
            caller.overloads += compilation.overloads
            for callee, flags in compilation.requests.items():
                caller.requests.setdefault(callee, flags)
        raise
    finally:
        state.in_progress[:] = [each for each in state.in_progress if each is not compilation]
    # Most implementations of numba's own overloads lead to nothing of the notebook's, and need no record.
    if compilation.flags is not None or compilation.requests or compilation.overloads:
        compiler = compilation.compiler()
        state.finished.setdefault(compiler, {}).setdefault(compilation.arguments, compilation)
        note_request(compiler, compilation.arguments)


@contextlib.contextmanager
def recompiling(compiler: Any) -> Iterator[None]:
    """Surrounds `f.recompile()`, which asks for new code. It forgets `f`'s record, and no entry is loaded for `f`."""
    state = _Compilations.here()
    state.finished.pop(compiler, None)
    state.recompiling.append(compiler)
    try:
        yield
    finally:
        state.recompiling.pop()


def note_request(compiler: Any, arguments: Arguments) -> None:
    """Records that the compilation in progress has asked for this one, which is finished."""
    if in_progress() and (callee := of(compiler).get(arguments)) is not None:
        in_progress()[-1].requests.setdefault(callee, ConfigStack.top_or_none())


def note_declared(compiler: Any, signature: object) -> None:
    _Compilations.here().declared.setdefault(compiler, []).append(signature)


def note_recursion(dispatcher: Any) -> None:
    """Records that the function being typed calls one that is still being compiled.

    If that is another function, or the same one for other types, each one's code depends on which was asked for first.
    """
    cycle = list(itertools.dropwhile(lambda each: each.compiler() is not dispatcher, in_progress()))
    if len(cycle) > 1:
        for each in cycle:
            each.is_in_a_cycle = True


# Flags, in a form that any pickler can carry


def plain_flags(flags: Any) -> dict[str, object]:
    """Those of numba's flags that a callee can inherit, in Python's own types. `flags_from` turns them back."""
    plain = {name: value for name, value in flags.values().items() if isinstance(value, int | str)}
    return plain | {"fastmath": sorted(flags.fastmath.flags if flags.fastmath else ())}


def flags_from(plain: dict[str, Any]) -> Any:
    flags = Flags()
    for name, value in plain.items():
        setattr(flags, name, set(value) if name == "fastmath" else value)
    return flags
