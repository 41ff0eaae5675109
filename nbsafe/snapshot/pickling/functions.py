"""Pickles a function by value, with its globals left as a reference to the notebook's namespace.

cloudpickle gives each function a private copy of its globals. Then a helper and a portable function that both read
`STATE` would see two different dictionaries in a worker.
"""

from __future__ import annotations

import functools
import marshal
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.placeholder import BrokenNamespace

_ATTRIBUTES = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_PYTHON = "{}.{}".format(*sys.version_info)


def reduce_function(function: FunctionType, namespace: object, filename: str = "") -> tuple[Any, ...]:
    """`namespace` is anything that unpickles to the function's globals. `filename` replaces its cell's."""
    state = {name: getattr(function, name) for name in _ATTRIBUTES}
    state["__module__"] = function.__module__ and str(function.__module__)
    if sys.version_info < (3, 14):
        state["__annotations__"] = function.__annotations__
    else:
        state["__annotate__"] = function.__annotate__
    code = _marshalled(function.__code__, filename or function.__code__.co_filename)
    return make_function, (_PYTHON, code, namespace, function.__closure__), state, None, None, set_attributes


@functools.lru_cache(maxsize=256)
def _marshalled(code: CodeType, filename: str) -> bytes:
    """Version 2 of marshal is the last whose output does not depend on reference counts."""
    return marshal.dumps(_in_file(code, filename), 2)


def _in_file(code: CodeType, filename: str) -> CodeType:
    if code.co_filename == filename:
        return code
    constants = tuple(_in_file(each, filename) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


@entry_point
def make_function(python: str, code: bytes, namespace: dict[str, Any], closure: Any) -> FunctionType:
    if python != _PYTHON:
        raise NotPortableError(
            f"a lambda, local function or unmarked function was pickled by Python {python}, and this is {_PYTHON}. "
            "Only definitions in portable cells can move between versions of Python."
        )
    if isinstance(namespace, BrokenNamespace):
        return cast(FunctionType, lambda *args, **kwargs: namespace.refuse())
    return FunctionType(marshal.loads(code), namespace, None, None, closure)


@entry_point
def set_attributes(function: FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def reduce_cell(cell: CellType, prepare: Callable[[Any], object] = lambda contents: contents) -> tuple[Any, ...]:
    """The contents come after the cell, so a function may be in its own closure."""
    try:
        contents = cell.cell_contents
    except ValueError:
        return make_cell, ()
    return make_cell, (), (prepare(contents),), None, None, fill_cell


@entry_point
def make_cell() -> CellType:
    return CellType()


@entry_point
def fill_cell(cell: CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]
