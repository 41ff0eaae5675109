"""The search: finds everything portable in a task and its arguments. It runs in the kernel, when a call is made.

It runs none of the objects' code. It follows the garbage collector's references, a whole level at a time, so that most
of the work is done in C.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from itertools import compress, islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_importable, is_notebook_function, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.snapshot.pickling import arrays, by_value

_DEAD_ENDS = ATOMS | {ModuleType, FrameType, CodeType, weakref.ref, *weakref.ProxyTypes}
_CONTAINERS = frozenset({tuple, list, set, frozenset, dict})
_TEXT = frozenset({str, bytes})
_HEAP_TYPE, _flags_of = 1 << 9, vars(type)["__flags__"].__get__
# Their objects lead to the whole process, and are pickled by name or address, if at all.
_MACHINERY = frozenset(
    {
        *("IPython", "asyncio", "concurrent", "distributed", "ipykernel", "llvmlite", "logging", "multiprocess"),
        *("multiprocessing", "nbsafe", "numba", "py4j", "socket", "threading", "tornado", "zmq"),
    }
)


class Findings:
    """What one search met."""

    def __init__(self, into_globals: bool = True) -> None:
        self.into_globals = into_globals  # the globals of unmarked functions were searched too
        self.definitions: list[Definition] = []
        self.functions: list[FunctionType] = []  # that go by value
        self.unmarked: list[FunctionType] = []  # all the notebook's functions that are no definitions, those included
        self.objects: dict[int, Any] = {}  # by id: all but numbers and strings
        self.texts: list[str | bytes] = []
        self.is_partial = False  # it passed over some objects

    @property
    def is_portable(self) -> bool:
        """Whether the search met a definition, or a function that nbsafe sends by value."""
        return bool(self.definitions or self.functions)


def search(
    objects: Iterable[object], limit: float = float("inf"), width: int | None = None, into_globals: bool = True
) -> Findings:
    """Search these objects and all that they hold.

    Callers that can do with less may stop at a `limit` on the number of objects, or look at only so many at each depth.
    """
    findings = Findings(into_globals)
    children: list[Any] = list(objects if width is None else islice(objects, width + 1))
    while children and len(findings.objects) + len(children) < limit:
        if width is not None and len(children) > width:
            children, findings.is_partial = children[:width], True
        # One round is one depth. It drops what leads nowhere and what has been seen, notes the definitions, and opens
        # the rest. A definition is not opened: finding what that reaches is the builder's work.
        kinds = set(map(type, children))
        if not kinds.isdisjoint(_TEXT):
            findings.texts += compress(children, map(_TEXT.__contains__, map(type, children)))
        kinds -= _DEAD_ENDS
        if not kinds:
            break
        found = list(compress(children, map(kinds.__contains__, map(type, children))))
        level = dict(zip(map(id, found), found, strict=True))
        for identity in list(filter(findings.objects.__contains__, level)):
            del level[identity]
        findings.objects.update(level)
        for identity, definition in registry.portable_among(level).items():
            findings.definitions.append(definition)
            del level[identity]
        children = _children(level, findings) if level else []
    return findings


def _children(level: dict[int, Any], findings: Findings) -> list[Any]:
    """Give what the objects of one level hold. The notebook's namespace is left out: it leads to everything."""
    kinds = set(map(type, level.values()))
    if dict in kinds:
        for origin in registry.origins.values():
            level.pop(id(origin.namespace), None)
    if kinds <= _CONTAINERS:
        return gc.get_referents(*level.values())
    special = {kind for kind in kinds - _CONTAINERS if _is_special(kind)}
    classes = [kind for kind in kinds if _flags_of(kind) & _HEAP_TYPE]  # any other is written in C
    if not special:
        return [*classes, *gc.get_referents(*level.values())]
    children = [*classes, *gc.get_referents(*(obj for obj in level.values() if type(obj) not in special))]
    for obj in compress(level.values(), map(special.__contains__, map(type, level.values()))):
        children += _look_into(obj, findings)
    return children


def _is_special(kind: type) -> bool:
    """Whether the collector's references lead too far from such an object, or not far enough, as for an array."""
    if kind in (FunctionType, GeneratorType, BuiltinFunctionType) or issubclass(kind, type | ModuleType):
        return True
    is_machinery = str(kind.__module__).partition(".")[0] in _MACHINERY and not registry.is_portable(kind)
    return is_machinery or issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _look_into(obj: Any, findings: Findings) -> Iterable[object]:
    """Give what a pickle of a special object would hold.

    Of a class, that is its bases and attributes if it is from an unmarked cell, and otherwise nothing. Of an object
    from one of the `_MACHINERY` packages, only `__wrapped__` is followed.
    """
    if type(obj) is FunctionType:
        return _look_into_function(obj, findings)
    if type(obj) is BuiltinFunctionType:
        return [obj.__self__]
    if type(obj) is GeneratorType:  # what its items will be made from
        if obj.gi_frame is None:
            return ()
        names = obj.gi_frame.f_globals
        reads = usage_of(obj.gi_code).reads if registry.owner_of(names) else ()
        return [*obj.gi_frame.f_locals.values(), *map(names.get, reads)]
    if issubclass(type(obj), type):
        tag = own_variables(obj).get("__module__")
        if hasattr(tag, "definition"):  # the class of a jitclass's instances
            findings.definitions.append(tag.definition)  # type: ignore[union-attr]
        return [*obj.__bases__, *own_variables(obj).values()] if tag == "__main__" else ()
    if arrays.is_array(obj):
        elements = arrays.raw_bytes(obj).tolist() if obj.dtype.hasobject else []
        return [*own_variables(obj).values(), *elements] if type(obj).__dictoffset__ else elements
    return [own_variables(obj).get("__wrapped__")]


def _look_into_function(function: FunctionType, findings: Findings) -> Iterable[object]:
    """Give what a function holds, and note it if it is the notebook's. An importable one goes by name, and holds none.

    An unmarked function of the notebook's may call portable ones, so its globals count too.
    """
    held = [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]
    if not is_notebook_function(function):
        return () if is_importable(function) else held
    findings.unmarked.append(function)
    if by_value.goes_by_value(function):
        findings.functions.append(function)
    if not findings.into_globals:
        return held
    return [*held, *(function.__globals__.get(name) for name in usage_of(function.__code__).reads)]
