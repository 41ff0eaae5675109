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

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import compiler as pipelines
from numba.core import errors, types
from numba.core.targetconfig import ConfigStack

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import class_tokens, compilations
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


def direct(compilation: Compilation, inputs: Inputs) -> dict[Compilation, Any]:
    """Its requests for the functions among `inputs`, including those that it made through an overload."""
    found: dict[Compilation, Any] = {}
    passed = {compilation}

    def visit(caller: Compilation) -> None:
        for callee, flags in caller.requests.items():
            if id(callee.compiler()) in inputs.nodes:
                found.setdefault(callee, flags)
            elif callee not in passed:
                passed.add(callee)
                visit(callee)

    visit(compilation)
    return found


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
        try:
            arguments = class_tokens.dumps([_flattened(each, inputs) for each in callee.arguments], link)
        except class_tokens.Unlinkable as held:
            raise Unsafe(f"it passes {held}, an object of this process") from None
        if _restored(arguments, compiler, inputs) != callee.arguments:
            raise Unsafe("it passes a type that would not be the same in another process")
        yield Callee(inputs.position_of(compiler), arguments, flags and plain_flags(flags), _lineage(callee, inputs))


def request_again(callees: list[Callee], caller: Compilation, inputs: Inputs) -> bool:
    """False at the first one that differs. Compiling the caller would have asked for all those before it too."""
    for callee in callees:
        compiler = inputs.objects[callee.position]
        arguments = _restored(callee.arguments, compiler, inputs)
        flags = None if callee.flags is None else flags_from(callee.flags)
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


def plain_flags(flags: Any) -> dict[str, object]:
    """All that a callee can inherit, in Python's own types."""
    plain = {name: value for name, value in flags.values().items() if isinstance(value, int | str)}
    return plain | {"fastmath": set(flags.fastmath.flags if flags.fastmath else ())}


def flags_from(plain: dict[str, object]) -> Any:
    flags = pipelines.Flags()
    for name, value in plain.items():
        setattr(flags, name, value)
    return flags


def _flattened(typ: Any, inputs: Inputs) -> tuple[str, object]:
    """The type of a default or of a function goes by that object's identity, which a pickle would lose."""
    if isinstance(typ, types.Omitted):
        return "default", None
    if isinstance(typ, types.Dispatcher | types.Function):
        function = typ.dispatcher if isinstance(typ, types.Dispatcher) else typ.typing_key
        return ("input", inputs.position_of(function)) if id(function) in inputs.nodes else ("function", function)
    return "type", typ


def _restored(pickled: bytes, compiler: Any, inputs: Inputs) -> Arguments:
    def restore(index: int, form: str, content: Any) -> Any:
        if form == "type":
            return content
        if form == "default":
            return types.Omitted(list(compiler._compiler.pysig.parameters.values())[index].default)
        function = inputs.objects[content] if form == "input" else content
        if kinds.kind_of(function) is Kind.FUNCTION:
            return types.Dispatcher(function)
        context = compiler.targetdescr.typing_context
        compiler.targetdescr.target_context.refresh()
        context.refresh()
        return context._get_global_type(function)

    return tuple(restore(index, *each) for index, each in enumerate(pickle.loads(pickled)))
