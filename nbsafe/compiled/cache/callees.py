"""Makes loading a function do to its callees what compiling it would have done.

    @vectorize
    def power(x): return x ** 30
    @njit
    def outer(x): return power(x)

Compiling `outer(1.0)` gives `power` a loop for floats, so `power(10)` is then a float. An entry therefore lists what
its compilation asked for. Loading asks for the same, in order and under the same flags, and mostly finds it cached too.
The entry holds copies of its callees' code, so it is used only if this process's callees have the same flags as those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import errors, types
from numba.core.targetconfig import ConfigStack

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import argument_types, compilations
from nbsafe.compiled.cache.bytecode import digest
from nbsafe.compiled.cache.compilations import Arguments, Compilation
from nbsafe.compiled.cache.descriptions import Describer
from nbsafe.compiled.cache.inputs import Inputs
from nbsafe.compiled.cache.machine_code import Unsafe
from nbsafe.compiled.kinds import Kind


class Callee(NamedTuple):
    position: int  # among the inputs, whose order the key vouches for
    arguments: bytes
    flags: dict[str, object] | None  # to ask under; None if it must be there already
    lineage: str  # a digest of its flags, and of the signatures and flags of all that it calls


def _walk(caller: Compilation, inputs: Inputs, passed: dict[Compilation, None]) -> Iterator[tuple[Compilation, Any]]:
    passed[caller] = None
    for callee, flags in caller.requests.items():
        if id(callee.compiler()) in inputs.nodes:
            yield callee, flags
        elif callee not in passed:
            yield from _walk(callee, inputs, passed)


def direct(compilation: Compilation, inputs: Inputs) -> dict[Compilation, Any]:
    """Its requests for the functions among `inputs`, including those that it made through an overload."""
    found: dict[Compilation, Any] = {}
    for callee, flags in _walk(compilation, inputs, {}):
        found.setdefault(callee, flags)
    return found


def with_its_overloads(compilation: Compilation, inputs: Inputs) -> list[Compilation]:
    """Itself, and those of the implementations that stand between it and its callees."""
    passed: dict[Compilation, None] = {}
    list(_walk(compilation, inputs, passed))
    return list(passed)


def _beneath(root: Compilation, inputs: Inputs, stops: Callable[[Compilation], bool]) -> list[Compilation]:
    """`root` and all that it calls."""
    found = [root]
    for each in found:
        found += [] if stops(each) else [callee for callee in direct(each, inputs) if callee not in found]
    return found


def note_linked(compilation: Compilation, inputs: Inputs, symbols: set[str]) -> None:
    """Adds the callees that only its symbols show. numba keeps a stencil's or an intrinsic's code, and asks once."""
    known = _beneath(compilation, inputs, lambda _: False)
    for compiler in inputs.compilers():
        for other in compilations.of(compiler).values():
            if other not in known and (result := other.result()) is not None and result.fndesc.env_name in symbols:
                compilation.requests[other] = None


def listed(compilation: Compilation, inputs: Inputs, link: Callable[[Any], str]) -> Iterator[Callee]:
    for callee, flags in direct(compilation, inputs).items():
        if any(each.compiler() is compilation.compiler() for each in _beneath(callee, inputs, lambda _: False)):
            raise Unsafe("it calls itself through another function, or with other types")
        compiler = callee.compiler()
        arguments = argument_types.dumps(callee.arguments, compiler, inputs, link)
        plain = None if flags is None else compilations.plain_flags(flags)
        yield Callee(inputs.position_of(compiler), arguments, plain, _lineage(callee, inputs))


def request_again(callees: list[Callee], caller: Compilation, inputs: Inputs) -> bool:
    """False at the first one that differs. Compiling the caller would have asked for all those before it too."""
    for callee in callees:
        compiler = inputs.objects[callee.position]
        arguments = argument_types.loads(callee.arguments, compiler, inputs)
        flags = None if callee.flags is None else compilations.flags_from(callee.flags)
        if flags is not None and arguments not in compilations.of(compiler):
            try:
                with ConfigStack().enter(flags):
                    _compile(compiler, arguments, inputs)
            except errors.NumbaError:  # compiling the caller will report it
                return False
        present = compilations.of(compiler).get(arguments)
        if present is None or _lineage(present, inputs) != callee.lineage:
            return False
        caller.requests.setdefault(present, flags)
    return True


def _compile(compiler: Any, arguments: Arguments, inputs: Inputs) -> None:
    if kinds.kind_of(compiler) is Kind.FUNCTION and compiler._can_compile:
        compiler.compile(arguments)
    for ufunc in inputs.objects:
        if kinds.kind_of(ufunc) in (Kind.UFUNC, Kind.GUFUNC) and ufunc._dispatcher is compiler and not ufunc._frozen:
            ufunc._compile_for_argtys(
                tuple(each.dtype if isinstance(each, types.Array) else each for each in arguments)
            )


def _lineage(root: Compilation, inputs: Inputs) -> str:
    """numba's own cache does not compile a function's callees, so what lies beneath one that uses it is left out."""
    describer = Describer(lambda obj: inputs.position_of(obj) if id(obj) in inputs.nodes else None)
    outlines = {
        digest(describer.describe((each.compiler(), each.arguments, each.flags and each.flags.values())))
        for each in _beneath(root, inputs, lambda each: each.for_numba)
    }
    return digest(sorted(outlines))
