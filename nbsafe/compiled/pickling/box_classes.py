"""Makes `type(instance)` stand for its jitclass, in any process.

An instance of a jitclass is not of that class. numba makes a second class for it, called a box, in a module of its own:

    type(Particle())    # <class 'numba.experimental.jitclass.boxing.Particle'>

No pickler can find that by name, and `dask_serialize.register(Particle)` does not apply to it. So the instances of a
portable jitclass get a subclass of the box, which has the jitclass's module and name, and pickles by way of it.
"""

from __future__ import annotations

import copyreg
from typing import Any

from numba.experimental.jitclass import boxing

from nbsafe.compiled import kinds, numba_types, patching
from nbsafe.compiled.pickling import reducers
from nbsafe.definitions import registry
from nbsafe.entry_points import entry_point
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState


class _Boxes(InheritedState):
    def __init__(self) -> None:
        self.in_use: dict[type, type] = {}  # by numba's own box: the subclass, or else that box itself


class BoxType(type):
    """Passes a box off as a subclass of its jitclass, for libraries that dispatch on `__mro__`, as Dask does."""

    def __getattribute__(cls, name: str) -> Any:
        if name == "__module__":  # the jitclass's changes when its cell is run again
            return super().__getattribute__("_jitclass_").__module__
        if name == "__mro__":
            *bases, _object = super().__getattribute__(name)
            return (*bases, super().__getattribute__("_jitclass_"), object)
        return super().__getattribute__(name)


def install(patches: Patches) -> None:
    """Hooks `_specialize_box`, where numba gets a jitclass's box, and gives each box a reducer for its instances."""
    boxes = _Boxes.here().in_use

    @patching.after(patches, boxing, "_specialize_box")
    def choose_box(plain: type, /, *args: object, **kwargs: object) -> type:
        if plain not in boxes:
            boxes[plain] = plain  # even after a fault, the class must be the same each time
            boxes[plain] = _portable_box(plain) or plain
            patches.set_item(copyreg.dispatch_table, boxes[plain], reducers.reduce_instance)
        return boxes[plain]

    for box in {*boxing._cache_specialized_box.values(), *boxes.values()}:  # made before `%load_ext` or `%reload_ext`
        patches.set_item(copyreg.dispatch_table, box, reducers.reduce_instance)
    patches.set_item(copyreg.dispatch_table, BoxType, lambda box: (_box_of, (box._jitclass_,)))


def _portable_box(plain: Any) -> type | None:
    """Makes the subclass of numba's box `plain`; None if its jitclass is not portable."""
    class_type = plain._numba_type_.class_type
    if not (registry.any_portable() and kinds.is_portable_jitclass(class_type)):
        return None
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
    return numba_types.box_of(jitclass.class_type)
