"""Reducers for the objects that pickle would copy wrongly, or not at all.

`reducing.py` chooses among them by type. Each returns what `__reduce__` would, or None to leave the object to pickle.
They run in the kernel, and the entry points in a worker.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import operator
import os
import sys
from types import FunctionType, ModuleType
from typing import Annotated, Any

from nbsafe.definitions.parts import import_name_of, is_importable, is_instance, own_variables
from nbsafe.entry_points import entry_point
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading

Reduced = tuple[Any, ...] | None

ANNOTATED = type(Annotated[int, 0])
GENERATOR_MODULES = {"Random": "random", "RandomState": "numpy.random"}  # by the name of the class


def is_bare_marker(obj: object) -> bool:
    """Whether it has nothing but its identity, as `dataclasses.MISSING` does, so that a copy is no use."""
    kind = type(obj)
    has_no_state = kind.__dictoffset__ != 0 and kind.__module__ != "builtins" and not own_variables(obj)
    return kind is object or (kind.__eq__ is object.__eq__ and has_no_state and not is_instance(obj, type))


def reduce_imported(obj: Any) -> Reduced:
    """Reduce a marker, function or class that its module has under some name other than its own, to that name.

        dataclasses.MISSING          a copy would fail `field.default is MISSING`
        double = lambda x: 2 * x     in a module; pickle would look there for "<lambda>"

    None if no importable module has it, or if the user has asked cloudpickle to send that module by value.
    """
    if is_instance(obj, FunctionType | type):
        module = None if is_importable(obj) else obj.__module__
    else:
        module = type(obj).__module__ if is_bare_marker(obj) and is_importable(type(obj)) else None
    if not isinstance(module, str) or module in ("__main__", "__mp_main__") or module.startswith("nbsafe.cells."):
        return None
    can_be_imported = getattr(sys.modules.get(module), "__spec__", None) is not None
    if not can_be_imported or module in sys.modules["cloudpickle"].list_registry_pickle_by_value():
        return None
    name = next((name for name, value in list(vars(sys.modules[module]).items()) if value is obj), None)
    return None if name is None else (loading.import_name, (module, name))


def reduce_module(module: ModuleType) -> Reduced:
    """Reduce a module to the name under which it was imported, which may not be its own: `_pydecimal` says "decimal".

    That also spares a worker the import of cloudpickle. None if the user may have asked that to send it by value.
    """
    name, cloudpickle = import_name_of(module), sys.modules["cloudpickle"]
    may_go_by_value = name == vars(module).get("__name__") and cloudpickle.list_registry_pickle_by_value()
    return None if name is None or may_go_by_value else (importlib.import_module, (name,))


def reduce_environment(table: object) -> Reduced:
    """Reduce `os.environ` to the worker's own. A copy would put the user's secrets into a temporary file."""
    name = next((name for name in ("environ", "environb") if getattr(os, name, None) is table), None)
    return None if name is None else (loading.import_name, ("os", name))


def reduce_global_generator(generator: object) -> Reduced:
    """Reduce the generator behind `from random import random` to the worker's own.

    With a copy, every worker would draw the same numbers, and `random.seed` would not affect them.
    """
    name = GENERATOR_MODULES[type(generator).__name__]
    is_global = name in sys.modules and generator is sys.modules[name].shuffle.__self__
    return (loading.global_generator, (name,)) if is_global else None


def reduce_logger(logger: Any) -> Reduced:
    """Reduce a logger of a package's own class, as Astropy's is, so that a worker imports that package first.

    A logger goes by its name. Before the import, that name would make a plain `Logger`.
    """
    function, arguments = logger.__reduce__()
    if not is_importable(type(logger)):
        return None
    return operator.getitem, ((type(logger), OnLoad(function, *arguments)), 1)


def reduce_annotated(alias: Any) -> Reduced:
    """Reduce an `Annotated` type whose metadata cannot be pickled, but can be made again from its own `repr`.

    A portable class needs it in every worker if a field has such a type:

        Positive = Annotated[int, msgspec.Meta(gt=0)]
        pickle.dumps(Positive)  # TypeError: cannot pickle 'msgspec.Meta' object
    """
    return operator.getitem, (Annotated, (alias.__origin__, *map(_metadata_to_send, alias.__metadata__)))


def _metadata_to_send(item: object) -> object:
    """Return the item, or a call with literal arguments that has been seen to make an equal one."""
    try:
        if is_importable(type(item)):
            item.__reduce_ex__(5)
    except TypeError:
        with contextlib.suppress(Exception):  # then it goes as a placeholder
            call: Any = ast.parse(repr(item), mode="eval").body
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            make = functools.partial(type(item), *map(ast.literal_eval, call.args), **keywords)
            if make() == item:
                return OnLoad(make)
    return item


def reduce_with_getattr(obj: Any) -> Reduced:
    """Reduce an instance whose class has `__getattr__` and no `__setstate__`, so that loading it calls neither.

    An unpickler asks the new, empty instance for `__setstate__`. That fails for pint's registry, and for most wrappers:

        def __getattr__(self, name): return getattr(self.inner, name)  # RecursionError: there is no `inner` yet
    """
    reduced = obj.__reduce_ex__(5)
    if type(reduced) is tuple and 3 <= len(reduced) <= 5:
        padding = [None] * (5 - len(reduced))
        return *reduced, *padding, set_variables  # pickle calls the sixth item in place of `__setstate__`
    return reduced  # type: ignore[no-any-return]


def reduce_unharmed(obj: Any) -> Reduced:
    """Reduce an instance whose `__getstate__` may edit the instance itself, and undo that.

        def __getstate__(self):
            state = self.__dict__       # `.copy()` is missing
            del state["connection"]
            return state

    Without nbsafe a forked pool pickles no global, so the slip does no harm there. A method that closes something has
    meant its edit.
    """
    variables: Any = own_variables(obj)
    before, reduced = dict(variables), obj.__reduce_ex__(5)
    gives_variables = type(reduced) is tuple and len(reduced) > 2 and reduced[2] is variables
    if not gives_variables or "close" in type(obj).__getstate__.__code__.co_names:
        return reduced  # type: ignore[no-any-return]
    state = dict(variables)
    variables.update(before)
    for added in state.keys() - before.keys():
        del variables[added]
    return *reduced[:2], state, *reduced[3:]


@entry_point
def set_variables(obj: object, state: Any) -> None:
    """Set an instance's state as pickle does when there is no `__setstate__`."""
    variables, slots = state if isinstance(state, tuple) else (state, None)
    if variables:
        object.__getattribute__(obj, "__dict__").update(variables)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)
