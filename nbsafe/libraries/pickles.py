"""Reads a library's own pickle without loading it, for what would make a worker fail to load it.

This is the guard's evidence: if the bytes name `__main__.square`, a spawned worker will look for that, and not find it.
It runs in the kernel, but for `leading_integers`, which a `Pool`'s worker uses too.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import operator
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any

Data = bytes | bytearray | memoryview

# Both are written for protocol 4 and up, which every hooked library uses.
_MAIN = re.compile(rb"\x8c(?:\x08__main__|\x0b__mp_main__)")
_NBSAFE = re.compile(rb"\x8c.nbsafe\.(?!cells)", re.DOTALL)


def mentions_main(data: Data) -> bool:
    return _MAIN.search(data) is not None


def needs_nbsafe(data: Data) -> bool:
    """Whether it holds portable code."""
    return _NBSAFE.search(data) is not None


def main_references(data: Data) -> list[str]:
    """Give the names that a worker would have to find in its own `__main__` to load this pickle."""
    if not mentions_main(data):
        return []
    try:
        found = _Skimmer(data).skim()
    except Exception:
        found = list(_globals_in(data))  # exact for any pickle, but fifty times slower
    return [name for module, name in found if module in ("__main__", "__mp_main__")]


def _ignore(*args: object) -> None:
    pass


class _Inert(type):
    """Stands for every class, function and object in a pickle, and accepts whatever pickle does to those."""

    __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(cls, *args: object) -> Any:
        return cls


_ANYTHING = _Inert("Anything", (), {"__new__": lambda cls, *args, **kwargs: cls})


class _Skimmer(pickle.Unpickler):
    """Reads a pickle at the speed of C without importing or building anything that it names."""

    def __init__(self, data: Data) -> None:
        super().__init__(io.BytesIO(data), buffers=itertools.repeat(b""))
        self._found: list[tuple[object, Any]] = []

    def find_class(self, module: str, name: str) -> Any:
        self._found.append((module, name))
        # A portable object's module is itself a call into nbsafe, and pickle insists that it gives text.
        return (lambda *args: module) if module.startswith("nbsafe.") else _ANYTHING

    def skim(self) -> list[tuple[object, Any]]:
        self.load()
        return self._found


def _globals_in(data: Data) -> Iterator[tuple[object, Any]]:
    """Give each module and name in a pickle, by following the two strings on top of its stack."""
    import pickletools

    memo: list[object] = []
    below: object = None
    top: object = None
    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        if opcode.name == "MEMOIZE":
            memo.append(top)
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            below, top = top, memo[argument] if argument < len(memo) else None  # type: ignore[index, operator]
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                yield below, top
            below, top = top, argument if opcode.name == "SHORT_BINUNICODE" else None


def notebook_objects(data: Data) -> dict[str, object]:
    """Give the objects that this pickle names in `__main__`."""
    found = {}
    for name in main_references(data):
        with contextlib.suppress(AttributeError):
            found[name] = operator.attrgetter(name)(sys.modules["__main__"])
    return found


def leading_integers(data: Data, count: int) -> list[int]:
    """Give the first integers in a pickle that cannot be loaded whole. A `Pool`'s messages begin with their job."""
    import pickletools

    found: list[Any] = []
    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        if opcode.name in ("BININT", "BININT1", "BININT2", "LONG1"):
            found.append(argument)
            if len(found) == count:
                break
    return found


def class_that_fails(data: Data) -> type | None:
    """Find the class whose instance this pickle fails to rebuild. None if it loads, or if no class is to blame.

    Unlike the rest of this module, this really loads the pickle. The usual culprit is an exception like this one:

        class Failed(Exception):
            def __init__(self, step, why):      # pickle calls it with one argument, the message
                super().__init__(f"{step}: {why}")
    """
    unpickler: Any = pickle._Unpickler(io.BytesIO(data))  # the Python version, whose steps can be watched
    building: list[object] = []

    def watched(step: Any, depth: int) -> Any:
        def watched_step(self: Any) -> None:
            building.append(self.stack[-depth])
            step(self)
            building.pop()

        return watched_step

    # Watch the four steps that call or fill in an object. The number is that object's depth in pickle's stack.
    unpickler.dispatch = dict(unpickler.dispatch)
    for (code,), depth in ((pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3), (pickle.BUILD, 2)):
        unpickler.dispatch[code] = watched(unpickler.dispatch[code], depth)
    with contextlib.suppress(Exception):
        unpickler.load()
    if not building or inspect.isroutine(building[-1]):
        return None
    return building[-1] if isinstance(building[-1], type) else type(building[-1])
