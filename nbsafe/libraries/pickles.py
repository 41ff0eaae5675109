"""Reads a library's own pickle without loading it, for what would make a worker fail to load it.

This is the guard's evidence: if the bytes name `__main__.square`, a spawned worker will look for that, and not find it.
It runs in the kernel, but for `leading_integers`, which a `Pool`'s worker uses too.

A pickle is read by the real unpickler, with one inert object standing for everything that it names. That takes any
shape of pickle at the speed of C, where `pickletools` is fifty times slower, and it imports and runs nothing.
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
import traceback
from typing import Any

Data = bytes | bytearray | memoryview

# Both are written for protocol 4 and up, which every hooked library uses.
_MAIN = re.compile(rb"\x8c(?:\x08__main__|\x0b__mp_main__)")
_NBSAFE = re.compile(rb"\x8c.nbsafe\.(?!cells)", re.DOTALL)
# The methods of pickle's Python unpickler that make or fill in an object, and the local variable that holds it.
_BEING_MADE = {"load_reduce": "func", "load_newobj": "cls", "load_newobj_ex": "cls", "load_build": "inst"}


def needs_nbsafe(data: Data) -> bool:
    """Whether it holds portable code."""
    return _NBSAFE.search(data) is not None


def main_references(data: Data) -> list[str]:
    """Give the names that a worker would have to find in its own `__main__` to load this pickle."""
    if _MAIN.search(data) is None:
        return []
    skimmer = _Skimmer(io.BytesIO(data), buffers=itertools.repeat(b""))
    skimmer.names = []
    with contextlib.suppress(Exception):  # what it has found by then is evidence all the same
        skimmer.load()
    return skimmer.names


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

    names: list[str]  # those in `__main__`

    def find_class(self, module: str, name: str) -> Any:
        """Note a name that the pickle asks for, and give the inert object in its place."""
        if module in ("__main__", "__mp_main__"):
            self.names.append(name)
        # A portable object's module is itself a call into nbsafe, and pickle insists that it gives text.
        return (lambda *args: module) if module.startswith("nbsafe.") else _ANYTHING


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

    steps = pickletools.genops(io.BytesIO(data))
    integers: Any = (argument for opcode, argument, _ in steps if opcode.name.startswith(("BININT", "LONG1")))
    return list(itertools.islice(integers, count))


def class_that_fails(data: Data) -> type | None:
    """Find the class whose instance this pickle fails to rebuild. None if it loads, or if no class is to blame.

    Unlike the rest of this module, this really loads the pickle. The usual culprit is an exception like this one:

        class Failed(Exception):
            def __init__(self, step, why):      # pickle calls it with one argument, the message
                super().__init__(f"{step}: {why}")
    """
    try:
        pickle._Unpickler(io.BytesIO(data)).load()  # the Python version, whose frames show what it was making
    except Exception as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            culprit = frame.f_locals.get(_BEING_MADE.get(frame.f_code.co_name, ""))
            if culprit is not None and not inspect.isroutine(culprit):
                return culprit if isinstance(culprit, type) else type(culprit)
    return None
