"""What the names in a statement mean, and which globals the statement reads as it runs."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_instance, is_lazy_import, is_notebook_function, own_variables, slots_of
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.statements import DottedName
from nbsafe.snapshot.sending.origin import Origin

_LONG_REGISTRY = 256
_FIRST_ENTRIES = 8


class Names:
    """The notebook's globals as one statement sees them: the present ones, or those that it saw when it ran."""

    def __init__(self, origin: Origin, values: Mapping[str, object] | None = None) -> None:
        self.origin = origin
        self._values = origin.namespace if values is None else values

    def get(self, name: str) -> Any:
        return self._values.get(name, ABSENT)

    def resolve(self, name: DottedName, read_attribute: Callable[[Any, str], Any] = getattr) -> Any:
        """The object that a dotted name means, or None."""
        found: Any = self._values.get(name[0], getattr(builtins, name[0], None))
        try:
            if is_lazy_import(found):
                found = found.resolve()  # only a callee is resolved, and its statement is about to load it anyway
            for attribute in name[1:]:
                found = read_attribute(found, attribute)
        except Exception:  # the statement is about to raise it too
            return None
        return found

    def original_name(self, name: DottedName) -> str:
        """The last part of a name, as its library spells it: `njit` for `fast`, after `import njit as fast`."""
        if len(name) == 1 and name[0] in self.origin.imports.names:
            _, attribute = self.origin.imports.names[name[0]]
            return attribute
        return name[-1]

    def package_of(self, name: DottedName) -> str:
        return package_of(self.resolve(name))

    def is_imported(self, name: str) -> bool:
        return self.origin.is_imported(name, self.get(name))


def package_of(callee: object) -> str:
    """The top-level package that a function or class comes from."""
    while is_instance(callee, functools.partial):
        callee = callee.func
    return str(getattr(callee, "__module__", "")).partition(".")[0]


def callees_among(values: Mapping[str, object], called: Iterable[str]) -> list[object]:
    """What a statement that reads these values may call: those that it names in a call, and its bases' hooks."""
    callees = [values[name] for name in called if name in values]
    for base in values.values():
        if is_instance(base, type):
            for cls, hook in itertools.product(base.__mro__, ("__init_subclass__", "__class_getitem__")):
                callees.append(_unwrapped(own_variables(cls).get(hook)))
            callees.append(type(base))
    return callees


def globals_read_by(callees: Iterable[object], look_up: Callable[[str], object]) -> dict[str, object]:
    """The globals that calling these may read, directly or through other functions of the notebook.

    A decorator such as `@register("a")` reads `MODELS`, though the statement does not name it. None of the objects'
    own code is run to find out.
    """
    found: dict[str, object] = {}
    pending = list(callees)
    for callee in pending:  # the list grows as it is read
        for function in _functions_behind(callee):
            for name in usage_of(function.__code__).reads:
                if name not in found and (value := look_up(name)) is not ABSENT:
                    found[name] = _shortened(value)
                    if callable(value):
                        pending.append(value)
    return found


def _functions_behind(callee: object) -> list[Any]:
    """The notebook's functions that make up an object: itself, what it wraps, and its class's methods."""
    cls = callee if is_instance(callee, type) else type(callee)
    classes = [each for each in cls.__mro__ if each.__module__ == "__main__" or registry.is_portable(each)]
    functions = [callee, own_variables(callee).get("__wrapped__")]
    functions += [_unwrapped(member) for each in classes for member in own_variables(each).values()]
    if definition := registry.definition_of(callee):
        functions += definition.parts.values()
    elif is_notebook_function(callee):  # it may be a decorator's wrapper, with another function in its closure
        functions += [value for _, value in slots_of(callee)]
    return list(filter(is_notebook_function, functions))


def _unwrapped(member: Any) -> object:
    return member.__func__ if is_instance(member, staticmethod | classmethod) else member


def _shortened(value: Any) -> object:
    """The start of a long table of functions or classes; any other value as it is.

    A decorator that fills such a table reads it for each entry, and keeping all of it each time would take quadratic
    time. The table's present value reaches workers in any case.
    """
    if type(value) is list and len(value) > _LONG_REGISTRY and callable(value[-1]):
        return value[:_FIRST_ENTRIES]
    if type(value) is dict and len(value) > _LONG_REGISTRY and callable(next(reversed(value.values()))):
        return dict(itertools.islice(value.items(), _FIRST_ENTRIES))
    return value
