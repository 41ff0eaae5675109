"""Taking numba's types apart and putting them together again, for both pickles and the compile cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from numba.core import types
from numba.core.datamodel import default_manager

from nbsafe.entry_points import entry_point


def parts_of(typ: Any) -> Iterator[Any]:
    """`typ` and every type inside it."""
    pending, seen = [typ], set()
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += part
        elif isinstance(part, types.Type) and part not in seen:
            seen.add(part)
            yield part
            if isinstance(part, types.ClassInstanceType):
                pending += part.struct.values()
            elif isinstance(part, types.DeferredType):
                pending.append(part._define)
            else:
                pending.append(part._fields if isinstance(part, types.StructRef) else part.key)


def lay_out_deferred(objects: Iterable[object]) -> None:
    """numba does this as it compiles `__init__`. Where that has not happened, LLVM aborts on asking a class's size."""
    for obj in objects:
        if isinstance(obj, types.DeferredType) and obj._define is not None:
            default_manager[obj]._define()


def reduce_structref_type(typ: Any) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(typ).items() if name not in ("name", "_code")}
    return _structref_type, (type(typ), state)


@entry_point
def _structref_type(cls: Any, state: dict[str, Any]) -> Any:
    """It is compared by its name, which holds the address of any jitclass among its fields."""
    typ = object.__new__(cls)
    vars(typ).update(state, name=f"numba.{state['_typename']}{state['_fields']}")
    return cls._intern(typ)
