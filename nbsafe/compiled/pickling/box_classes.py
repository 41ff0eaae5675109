"""The Python class of a jitclass's instances, which numba calls a box and makes in a module of its own."""

from __future__ import annotations

import copyreg
from typing import Any

from numba.experimental.jitclass import boxing

from nbsafe.compiled import kinds
from nbsafe.compiled.pickling import reducers
from nbsafe.definitions import registry
from nbsafe.entry_points import entry_point
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class _Boxes(InheritedState):
    def __init__(self) -> None:
        self.by_plain: dict[type, type] = {}  # what stands in for each of numba's own


class BoxType(type):
    """Passes a box class off as a subclass of its jitclass, for libraries that dispatch on `__mro__`, as Dask does."""

    def __getattribute__(cls, name: str) -> Any:
        if name == "__module__":  # which changes when the cell is run again
            return super().__getattribute__("_jitclass_").__module__
        if name == "__mro__":
            return (*super().__getattribute__(name)[:-1], super().__getattribute__("_jitclass_"), object)
        return super().__getattribute__(name)


def _portable_box(plain: Any) -> type:
    class_type = plain._numba_type_.class_type
    if not (registry.any_portable() and kinds.is_portable_jitclass(class_type)):
        return plain  # type: ignore[no-any-return]
    jitclass = kinds.jitclass_of(class_type)
    members = {
        "__slots__": (),
        "__doc__": plain.__doc__,
        "__module__": jitclass.__module__,
        "__qualname__": jitclass.__qualname__,
        "_jitclass_": jitclass,
    }
    return BoxType(plain.__name__, (plain,), members)


@entry_point
def _box_of(jitclass: Any) -> Any:
    return boxing._specialize_box(jitclass.class_type.instance_type)


def install(patches: Patches) -> None:
    specialize, boxes = boxing._specialize_box, _Boxes.here().by_plain

    def specialize_box(typ: Any) -> Any:
        plain = specialize(typ)
        if plain not in boxes:
            boxes[plain] = plain
            with surviving(f"naming the instances of {plain.__name__}"):
                boxes[plain] = _portable_box(plain)
            patches.set_item(copyreg.dispatch_table, boxes[plain], reducers.reduce_instance)
        return boxes[plain]

    for box in {*boxing._cache_specialized_box.values(), *boxes.values()}:
        patches.set_item(copyreg.dispatch_table, box, reducers.reduce_instance)
    patches.set_attribute(boxing, "_specialize_box", specialize_box)
    patches.set_item(copyreg.dispatch_table, BoxType, lambda box: (_box_of, (box._jitclass_,)))
