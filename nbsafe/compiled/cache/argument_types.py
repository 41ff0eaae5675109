"""Writes the types that a function passes to another, so that they are the same types in another process.

The type of a default or of a function goes by that object's identity, which a plain pickle would lose.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.core.registry import cpu_target

from nbsafe.compiled import kinds
from nbsafe.compiled.cache import class_tokens
from nbsafe.compiled.cache.compilations import Arguments
from nbsafe.compiled.cache.inputs import Inputs
from nbsafe.compiled.cache.machine_code import Unsafe
from nbsafe.compiled.kinds import Kind


def dumps(arguments: Arguments, callee: Any, inputs: Inputs, link: Callable[[Any], str]) -> bytes:
    try:
        pickled = class_tokens.dumps([_flattened(each, inputs) for each in arguments], link)
    except class_tokens.Unlinkable as held:
        raise Unsafe(f"it passes {held}, an object of this process") from None
    if loads(pickled, callee, inputs) != arguments:
        raise Unsafe("it passes a type that would not be the same in another process")
    return pickled


def _flattened(typ: Any, inputs: Inputs) -> tuple[str, object]:
    if isinstance(typ, types.Omitted):
        return "default", None
    if isinstance(typ, types.Dispatcher | types.Function):
        function = typ.dispatcher if isinstance(typ, types.Dispatcher) else typ.typing_key
        return ("input", inputs.position_of(function)) if id(function) in inputs.nodes else ("function", function)
    return "type", typ


def loads(pickled: bytes, callee: Any, inputs: Inputs) -> Arguments:
    def restore(index: int, form: str, content: Any) -> Any:
        if form == "type":
            return content
        if form == "default":
            return omitted(callee, index)
        function = inputs.objects[content] if form == "input" else content
        if kinds.kind_of(function) is Kind.FUNCTION:
            return types.Dispatcher(function)
        cpu_target.target_context.refresh()
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context._get_global_type(function)

    return tuple(restore(index, *each) for index, each in enumerate(pickle.loads(pickled)))


def omitted(callee: Any, index: int) -> Any:
    """The type that a dispatcher's argument has when it is left out."""
    if kinds.kind_of(callee) is not Kind.FUNCTION:
        return None
    return types.Omitted(list(callee._compiler.pysig.parameters.values())[index].default)
