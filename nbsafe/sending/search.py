"""A quick, bounded look through a task and its arguments for anything portable.

What it misses still travels, but with the values of the moment when the library pickles it.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType

from nbsafe.analysis.bytecode import usage_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_importable, is_notebook_function, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import by_value

_BUDGET = 400
_ITEMS = 50  # of each container
_DEAD_ENDS = ATOMS | {ModuleType, FrameType, CodeType, BuiltinFunctionType, *weakref.ProxyTypes}
_DATA_TYPES = frozenset({"ndarray", "memmap", "DataFrame", "Series", "Tensor", "Parameter", "Logger"})


class Findings:
    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self.functions: list[FunctionType] = []  # that go by value
        self.instances: list[object] = []  # of the notebook's classes
        self.is_complete = True


def search(objects: Iterable[object]) -> Findings:
    findings = Findings()
    pending = [obj for obj in objects if type(obj) not in _DEAD_ENDS]
    seen: set[int] = set()
    for obj in pending:
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if len(seen) > _BUDGET:
            findings.is_complete = False
            break
        pending += [child for child in _look_into(obj, findings) if type(child) not in _DEAD_ENDS]
    return findings


def _look_into(obj: object, findings: Findings) -> Iterable[object]:
    kind = type(obj)
    if kind in (tuple, list, set, frozenset, dict):
        assert isinstance(obj, tuple | list | set | frozenset | dict)
        if len(obj) <= _ITEMS:
            return gc.get_referents(obj)
        items = list(itertools.islice(obj.values() if isinstance(obj, dict) else obj, _ITEMS))
        findings.is_complete &= all(type(item) in ATOMS for item in items)
        return () if id(obj) in registry.namespace_owners else items
    if found := registry.locate(obj):
        findings.definitions.append(found[0])
        return ()
    if type(obj) is FunctionType:
        return _look_into_function(obj, findings)
    if type(obj) is GeneratorType:  # what its items will be made from
        names = obj.gi_frame.f_globals if obj.gi_frame else {}
        return (
            [names.get(name) for name in usage_of(obj.gi_code).reads] if id(names) in registry.namespace_owners else ()
        )
    if issubclass(kind, type):
        assert isinstance(obj, type)
        tag = own_variables(obj).get("__module__")
        if hasattr(tag, "definition"):  # the class of a jitclass's instances
            findings.definitions.append(tag.definition)  # type: ignore[union-attr]
        return [*obj.__bases__, *own_variables(obj).values()] if tag == "__main__" else ()
    if registry.is_portable(kind) or kind.__module__ == "__main__":
        findings.instances.append(obj)
    elif kind.__name__ in _DATA_TYPES or issubclass(kind, ModuleType):
        return ()
    elif str(kind.__module__).startswith(("numba.", "llvmlite.")):  # a compiler's state is vast, and does not travel
        return [kind, own_variables(obj).get("__wrapped__")]
    return [kind, *gc.get_referents(obj)[:_ITEMS]]


def _look_into_function(function: FunctionType, findings: Findings) -> Iterable[object]:
    held = [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]
    if not is_notebook_function(function):
        return () if is_importable(function) else held
    if by_value.goes_by_value(function):
        findings.functions.append(function)
    return [*held, *(function.__globals__.get(name) for name in usage_of(function.__code__).reads)]
