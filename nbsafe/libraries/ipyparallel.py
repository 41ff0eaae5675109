"""ipyparallel: an engine has a namespace of its own, and the notebook's code runs in that, marked or not.

After `view.scatter("data", data)`, a function that reads `data` must get each engine's part, not the kernel's whole.
So whatever ipyparallel can send by itself goes its way. Only what an engine could not have loaded goes as portable.
It runs in the kernel.
"""

from __future__ import annotations

import contextlib
import importlib
import operator
import pickle
import sys
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from nbsafe.compiled.kinds import kind_of
from nbsafe.definitions import registry
from nbsafe.definitions.module_names import notebook_behind, unmarked_name
from nbsafe.definitions.tag import ModuleTag, is_redirected, reducing_tags
from nbsafe.libraries.hooks import Hooks, Proceed, Stop, setting
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling.references import for_workers, is_packing

KERNELS_GLOBALS = "ipyparallel's engines may read the kernel's globals in place of their own"


# The classes that ipyparallel is taking apart, which it calls canning.
_being_canned: ContextVar[tuple[type, ...]] = ContextVar("nbsafe_being_canned", default=())


def hook_serializer(hooks: Hooks, package: Any) -> None:
    """ipyparallel cans a function or class only if its module is `__main__`, and binds that to the engine's globals."""
    canning, serialize = (sys.modules[f"{package.__name__}.{name}"] for name in ("canning", "serialize"))

    @hooks.around(canning.CannedFunction, "__init__", risk=KERNELS_GLOBALS)
    def can_function(proceed: Proceed, /, self: Any, *args: Any, **named: Any) -> None:
        proceed(self, *args, **named)
        self.module = unmarked_name(self.module)

    @hooks.around(canning, "can_class", risk=KERNELS_GLOBALS)
    def can_class(proceed: Proceed, /, cls: type) -> Any:
        return _can_class(canning.CannedClass, serialize.pickle, cls) if _is_marked(cls) else proceed(cls)

    hooks.patches.set_item(canning.can_map, type, canning.can_class)

    @hooks.around(serialize, "serialize_object", risk=KERNELS_GLOBALS)
    def serialize_object(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
        # cloudpickle brings the kernel's globals along, just as a portable object does.
        reducer = {"pickle": _prefer_engines_own, "dill": _reduce_for_dill}.get(serialize.pickle.__name__)
        with for_workers(), reducing_tags(reducer):
            return proceed(*args, **named)

    hooks.when_imported("dill._dill", _hook_dill)


def _is_marked(obj: object) -> bool:
    return registry.is_portable(obj) and notebook_behind(getattr(obj, "__module__", None)) is not None


def _can_class(canned_class: Any, pickler: Any, cls: type) -> Any:
    """A class that ipyparallel cannot take apart, such as a dataclass or one that calls `super()`, is left whole."""
    if cls in (outer := _being_canned.get()):
        raise Stop(RecursionError())  # it holds itself, and ipyparallel would never end. An outer call catches this
    if not vars(cls).get("__slots__"):  # which would pickle, and fail to load
        with contextlib.suppress(Exception), setting(_being_canned, (*outer, cls)):
            canned = canned_class(cls)
            canned._canned_dict["__module__"] = unmarked_name(cls.__module__)
            pickler.dumps(canned)
            return canned
    return cls


def _prefer_engines_own(tag: ModuleTag) -> tuple[Any, ...]:
    """An instance takes the class that the engine has under that name, as it would unmarked, if there is one.

    The engine makes the choice with the standard library alone, so it needs nbsafe only if it has no such class.
    """
    if is_packing() or notebook_behind(tag) is None:
        return tag.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    choices = pickle.dumps(tag, pickle.HIGHEST_PROTOCOL), pickle.dumps("__main__")
    found = OnLoad(getattr, OnLoad(importlib.import_module, "__main__"), tag.definition.name, None)
    is_engines_own = OnLoad(operator.eq, OnLoad(getattr, found, "__module__", None), "__main__")
    return pickle.loads, (OnLoad(operator.getitem, choices, is_engines_own),)


def _dill_copies(obj: object) -> bool:
    return isinstance(obj, FunctionType | type) and _is_marked(obj) and kind_of(obj) is None and not is_packing()


def _reduce_for_dill(tag: ModuleTag) -> tuple[Any, ...]:
    if _dill_copies(tag.definition.parts[tag.path]):
        return str, (unmarked_name(tag),)
    return _prefer_engines_own(tag)


def _hook_dill(hooks: Hooks, dill: Any) -> None:
    """After `use_dill()`. dill sends by value what it cannot find by name, and binds it to the engine's globals."""

    @hooks.around(dill, "_locate_function", risk=KERNELS_GLOBALS)
    def is_found_by_name(proceed: Proceed, /, obj: object, *args: Any, **named: Any) -> Any:
        return not (is_redirected() and _dill_copies(obj)) and proceed(obj, *args, **named)
