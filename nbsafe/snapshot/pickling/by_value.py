"""Teaches `multiprocessing`'s pickler the lambdas, local functions and local classes that portable code makes.

    def scaler(k): return lambda x: k * x    # in a portable cell
    pool.map(scaler(2), xs)                  # PicklingError: pickle can only name a function, and this has no name

These go by value, as with cloudpickle, but a function's globals stay those of the notebook (`functions.py`). It runs
in the kernel for tasks, and in workers for results.

`extend` installs `reduce_for_plain_pickler`, which sorts each object into one of these:

    a portable definition                       goes by its tag, or by `references.py`
    a function of the notebook's without one    goes as bytecode, with a snapshot of the globals that it reads
    a local class, or a library's closure       goes as a pickle of cloudpickle's, inside the outer pickle
    anything else                               is left to pickle, and fails where it would without nbsafe
"""

from __future__ import annotations

import enum
import functools
import importlib
import io
import pickle
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.parts import import_name_of, is_importable, is_instance, is_notebook_function, own_variables
from nbsafe.entry_points import entry_point
from nbsafe.hooks import upcalls
from nbsafe.hooks.patches import Patches
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import entry_points, references
from nbsafe.snapshot.pickling.functions import TYPE_PARAMETERS, reduce_cell, reduce_function, reduce_type_parameter
from nbsafe.snapshot.pickling.messages import announce_messages

_CACHED = type(functools.cache(len))
_SPECIAL = {FunctionType, CellType, MethodType, _CACHED, *TYPE_PARAMETERS}


def extend(patches: Patches, pickler_class: type) -> None:
    """Give a pickler class a `reducer_override`, from the first portable cell on. Before that it is no use.

    One that the class has already is asked about whatever this one leaves. The class's `dump` is also made to say that
    it is writing a message; see `messages.py`.
    """
    inherited = getattr(pickler_class, "reducer_override", None)
    has_own_way = any(base.__module__.partition(".")[0] in ("dill", "cloudpickle") for base in pickler_class.__mro__)

    def reducer_override(self: object, obj: object) -> Any:
        is_left = has_own_way and not _is_the_notebooks(obj)
        reduced = NotImplemented if is_left else reduce_for_plain_pickler(obj)
        return inherited(self, obj) if inherited and reduced is NotImplemented else reduced

    def install() -> None:
        # It is called for nearly every object, so the usual case is spared a frame.
        override = reducer_override if inherited or has_own_way else staticmethod(reduce_for_plain_pickler)
        patches.set_attribute(pickler_class, "reducer_override", override)
        announce_messages(patches, pickler_class, "dump")

    if registry.any_portable():
        install()
    else:
        patches.add(registry.Registry.here().first_portable_hooks, install)


def _is_the_notebooks(obj: Any) -> bool:
    """Whether nbsafe should have the first look at this object, in a pickler that is built on dill or cloudpickle.

    They can send other functions, and closures' cells, by themselves, and do so as if no cell were portable.
    """
    if type(obj) is FunctionType:
        return is_notebook_function(obj) or str(obj.__module__).startswith(PACKAGE + ".")
    return type(obj) is not CellType


def reduce_for_plain_pickler(obj: Any) -> Any:
    """A `reducer_override`: return how to pickle `obj`, or NotImplemented to leave it to pickle."""
    kind = type(obj)
    if type(kind) is type and kind not in _SPECIAL and not issubclass(kind, type):
        return NotImplemented  # an ordinary instance, as nearly every object is
    if kind is FunctionType or issubclass(kind, type):
        return references.reduce_reference(obj) or (_reduce_by_value(obj) if goes_by_value(obj) else NotImplemented)
    if kind is CellType:
        return reduce_cell(obj, within_closure)
    if kind is MethodType:
        return (bind, (within_closure(obj.__func__), obj.__self__)) if method_goes_by_function(obj) else NotImplemented
    if kind in TYPE_PARAMETERS:
        return reduce_type_parameter(obj) or NotImplemented
    if kind is _CACHED:
        return references.reduce_reference(obj) or NotImplemented  # it may have no usable name
    if issubclass(kind, enum.Enum) and registry.is_portable(obj):
        return getattr, (kind, obj.name)  # pickle would look it up by its value, which may not equal its own copy
    return NotImplemented


def method_goes_by_function(method: MethodType) -> bool:
    """Whether a bound method must go as its function and its object, because its name leads elsewhere.

    Pickle sends only the name, as `getattr(model, "fit")`. That is wrong for a lambda or a replaced method:

        class Model:
            fit = lambda self: 1    # its name is "<lambda>"
    """
    owner, function = method.__self__, method.__func__
    cls = owner if isinstance(owner, type) else type(owner)
    if not (registry.is_portable(cls) or registry.is_portable(function)):
        return False
    name = getattr(function, "__name__", "")
    found = next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)
    return getattr(found, "__func__", found) is not function


@entry_point
def bind(function: Any, owner: object) -> MethodType:
    """Make a bound method again from its function and its object."""
    return MethodType(function, owner)


def goes_by_value(obj: Any) -> bool:
    """Whether this function or class has no name to go by, and comes from portable code or from a library.

    What an unmarked cell made is left to fail as it does without nbsafe, and the guard explains that.
    """
    if not registry.any_portable() or is_importable(obj) or registry.is_portable(obj):
        return False
    if isinstance(obj, type):
        if obj.__module__ != "__main__":
            return False
        methods = [member for member in own_variables(obj).values() if type(member) is FunctionType]
        is_made_by_portable_code = "<locals>" in obj.__qualname__ or any(map(goes_by_value, methods))
    else:
        wraps_definition = str(obj.__module__).startswith(PACKAGE + ".")
        is_made_by_portable_code = (
            wraps_definition or not is_notebook_function(obj) or registry.is_portable_code(obj.__code__)
        )
    # In the kernel, whatever a portable cell has bound to a name counts too, as in `double = lambda x: 2 * x`.
    if kernels := registry.kernels():
        names = [(kernel.namespace, name) for kernel in kernels for name in list(kernel.portable_names)]
        return is_made_by_portable_code or any(namespace.get(name) is obj for namespace, name in names)
    # A forked worker shares the kernel's names, and by value a class that it inherited would come back as a copy.
    has_kernels_name = any(origin.namespace.get(obj.__qualname__) is obj for origin in registry.origins.values())
    return not (has_kernels_name and obj.__module__ == "__main__")


def _reduce_by_value(obj: Any) -> tuple[Any, ...]:
    """Reduce a function or class that has no name to go by.

    A function of the notebook's keeps the notebook's namespace. A class, or a library's local function, goes as a
    pickle of cloudpickle's inside the outer one. Within that, the notebook's functions keep their namespace too.
    """
    if is_notebook_function(obj):
        return reduce_function(obj, OnLoad(entry_points.restore_namespace, *upcalls.refer_to_namespace(obj)))
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """cloudpickle's pickler, but the notebook's functions keep their namespace and share their cells."""

        def reducer_override(self, inner: Any) -> Any:
            if type(inner) is CellType:
                return reduce_cell(inner)
            if is_notebook_function(inner) and not registry.is_portable(inner):
                return _reduce_by_value(inner)
            return references.reduce_reference(inner) or super().reducer_override(inner)

    file = io.BytesIO()
    Pickler(file).dump(obj)
    return pickle.loads, (file.getvalue(),)


def within_closure(contents: object) -> object:
    """Make what a closure holds picklable. Portable code needs it, even if it is a module or from an unmarked cell."""
    if is_instance(contents, ModuleType):
        return OnLoad(importlib.import_module, import_name_of(contents) or contents.__name__)
    if is_notebook_function(contents) and not registry.is_portable(contents) and not goes_by_value(contents):
        return _ByValue(contents)
    return contents


class _ByValue:
    """Pickles as the function that it holds, by value."""

    def __init__(self, function: object) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_by_value(self._function)
