"""Takes numba's types apart and puts them together again, in any process, for both pickles and the compile cache.

Three kinds need care. A jitclass's type has the address of its class in its name. A structref's type is compared by
its name, which lists its fields. A deferred type is a forward reference, with which a class can hold its own kind:

    Link = deferred_type()
    @jitclass([("next", optional(Link))])
    class Node: ...
    Link.define(Node.class_type.instance_type)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from numba.core import types
from numba.core.datamodel import default_manager
from numba.experimental.jitclass import boxing

from nbsafe.compiled import kinds
from nbsafe.entry_points import entry_point


def meaning_of(deferred: Any) -> Any:
    """The type that a deferred type stands for; None until it has been defined."""
    return deferred._define


def fields_of(typ: Any) -> dict[str, Any]:
    """The type of each field of a jitclass instance or a structref, in order."""
    return dict(typ.field_dict if isinstance(typ, types.StructRef) else typ.struct)


def attributes_of(typ: Any) -> dict[str, Any]:
    """A type's attributes, without the number that it was given in this process."""
    return {name: value for name, value in vars(typ).items() if name != "_code"}


def box_of(class_type: Any) -> Any:
    """The Python class of a jitclass's instances. The first call makes it, and compiles a getter for each field."""
    return boxing._specialize_box(class_type.instance_type)


def omitted(dispatcher: Any, position: int) -> Any:
    """The type of an argument that a caller leaves out. It goes by the default's identity, so a copy will not do."""
    return types.Omitted(kinds.parameters_of(dispatcher)[position].default)


def parts_of(typ: Any) -> Iterator[Any]:
    """`typ` and every type inside it, each once."""
    pending, seen = [typ], set()
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += part
        elif isinstance(part, types.Type) and part not in seen:
            seen.add(part)
            yield part
            if isinstance(part, types.ClassInstanceType | types.StructRef):
                pending += fields_of(part).values()
            elif isinstance(part, types.DeferredType):
                pending.append(meaning_of(part))
            else:
                pending.append(part.key)  # what it is compared by, such as an array's item type


def lay_out_deferred(objects: Iterable[object]) -> None:
    """Tells LLVM the layout of each deferred type among `objects`.

    numba does this as it compiles the class's `__init__`. A worker may load that from the cache, or never call it, and
    LLVM then aborts the process when it is asked for the class's size.
    """
    for obj in objects:
        if isinstance(obj, types.DeferredType) and meaning_of(obj) is not None:
            default_manager[obj]._define()


def reduce_structref_type(typ: Any) -> tuple[Any, ...]:
    """Pickles a structref's type without its name, which holds the address of any jitclass among its fields.

    The type is compared by that name, so a copy that kept it would not equal the receiver's own.
    """
    state = attributes_of(typ)
    del state["name"]
    return _structref_type, (type(typ), state)


@entry_point
def _structref_type(cls: Any, state: dict[str, Any]) -> Any:
    """Names the type as `StructRef.__init__` does. That is not called, since a subclass's may take other arguments."""
    typ = object.__new__(cls)
    vars(typ).update(state, name=f"numba.{state['_typename']}{state['_fields']}")
    return cls._intern(typ)
