"""The search: finds everything portable in a task and its arguments. It runs in the kernel, when a call is made.

It runs none of the objects' code. It follows the garbage collector's references, a whole level at a time, so that most
of the work is done in C.
"""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Container, Iterable
from itertools import compress, islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_importable, is_notebook_function, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.snapshot.pickling import arrays, by_value
from nbsafe.snapshot.records import GLOBAL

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

    def __init__(self) -> None:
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
    objects: Iterable[object],
    limit: float = math.inf,
    width: int | None = None,
    into_globals: bool = True,
    unopened: Container[int] = (),
) -> Findings:
    """Search these objects and all that they hold.

    Callers that can do with less may stop at a `limit` on the number of objects, or look at only so many at each depth.
    An unmarked function may call portable ones, so its globals are searched too, unless `into_globals` is false.
    An object whose id is in `unopened` is listed, and what it holds is not.
    """
    findings = Findings()
    children: list[Any] = list(objects if width is None else islice(objects, width + 1))
    while children and len(findings.objects) + len(children) < limit:
        if width is not None and len(children) > width:
            children, findings.is_partial = children[:width], True
        # One round is one depth. It drops what leads nowhere and what has been seen, notes the definitions, and opens
        # the rest. A definition is not opened: finding what that reaches is the builder's work.
        kinds = set(map(type, children))
        findings.texts += _of_kinds(children, kinds & _TEXT)
        found = _of_kinds(children, kinds - _DEAD_ENDS)
        if not found:
            break
        level = dict(zip(map(id, found), found, strict=True))
        for identity in list(filter(findings.objects.__contains__, level)):
            del level[identity]
        findings.objects.update(level)
        for identity, definition in registry.portable_among(level).items():
            findings.definitions.append(definition)
            del level[identity]
        for origin in registry.origins.values():
            level.pop(id(origin.namespace), None)  # it leads to everything
        found = [each for key, each in level.items() if key not in unopened] if unopened else list(level.values())
        if limit < math.inf:  # even listing a million items would take too long
            found = [each for each in found if type(each) not in _CONTAINERS or len(each) < limit]
        kinds = set(map(type, found))
        special = set(filter(_is_special, kinds - _CONTAINERS))
        children = [kind for kind in kinds if _flags_of(kind) & _HEAP_TYPE]  # any other class is written in C
        children += gc.get_referents(*(_of_kinds(found, kinds - special) if special else found))
        for obj in _of_kinds(found, special):
            children += _look_into(obj, findings, into_globals)
    return findings


def globals_read_by(function: FunctionType) -> tuple[str, ...]:
    """Give the keys of the globals that a function reads. They are its roots when it goes by value.

    Such a function, a lambda for instance, has no definition from which a snapshot could start.
    """
    return tuple(GLOBAL + name for name in usage_of(function.__code__).reads)


def _of_kinds(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(objects, map(kinds.__contains__, map(type, objects)))) if kinds else []


def _is_special(kind: type) -> bool:
    """Whether the collector's references lead too far from such an object, or not far enough, as for an array."""
    if kind in (FunctionType, GeneratorType, BuiltinFunctionType) or issubclass(kind, type | ModuleType):
        return True
    is_machinery = str(kind.__module__).partition(".")[0] in _MACHINERY and not registry.is_portable(kind)
    return is_machinery or issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _look_into(obj: Any, findings: Findings, into_globals: bool) -> Iterable[object]:
    """Give what a pickle of a special object would hold, and note it if it is a function of the notebook's.

    Of a class, that is its bases and attributes if it is from an unmarked cell, and otherwise nothing. Of an object
    from one of the `_MACHINERY` packages, only `__wrapped__` is followed.
    """
    if type(obj) is FunctionType:
        held = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__]
        if not is_notebook_function(obj):
            return () if is_importable(obj) else held
        findings.unmarked.append(obj)
        findings.functions += [obj] if by_value.goes_by_value(obj) else []
        return [*held, *map(obj.__globals__.get, usage_of(obj.__code__).reads if into_globals else ())]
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
        return held_by_array(obj)
    return [own_variables(obj).get("__wrapped__")]


def held_by_array(array: Any) -> list[Any]:
    """Give an array's attributes and, with `dtype=object`, its elements. The garbage collector lists no elements."""
    elements = arrays.raw_bytes(array).tolist() if array.dtype.hasobject else []
    return [*own_variables(array).values(), *elements] if type(array).__dictoffset__ else elements
