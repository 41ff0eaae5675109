"""Pickles a lambda, local function or unmarked helper by value, with the notebook's namespace as its globals.

cloudpickle's code cannot serve here. It gives each function a private copy of its globals and of its closure's cells:

    def bump(): STATE["n"] += 1       # an unmarked helper
    def task(): bump(); return STATE  # portable; in a worker it would not see what `bump` did

The `reduce_` functions run in whichever process sends, and the entry points in the one that receives.
"""

from __future__ import annotations

import functools
import gc
import marshal
import sys
import typing
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.placeholder import BrokenNamespace

_ATTRIBUTES = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_PYTHON = "{}.{}".format(*sys.version_info)
# The types of what `def f[T, *Ts, **P]` makes.
TYPE_PARAMETERS = {typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple} if sys.version_info >= (3, 12) else set()


def reduce_function(function: FunctionType, namespace: object, filename: str = "") -> tuple[Any, ...]:
    """Reduce a function of the notebook's.

    `namespace` is anything that unpickles to its globals. `filename`, if given, replaces the name of its cell's file.
    """
    state = {name: getattr(function, name) for name in _ATTRIBUTES}
    state["__module__"] = function.__module__ and str(function.__module__)  # a tag would bring a definition along
    state.update(_annotations_of(function))
    if parameters := getattr(function, "__type_params__", ()):
        state["__type_params__"] = parameters
    code = _marshalled(function.__code__, filename or function.__code__.co_filename)
    return make_function, (_PYTHON, code, namespace, function.__closure__), state, None, None, set_attributes


def _annotations_of(function: Any) -> dict[str, object]:
    """Return the attribute that holds a function's annotations, without evaluating any.

    From Python 3.14 reading `__annotations__` runs `__annotate__`, which may raise NameError, and keeps the result.
    The function has a dict of them only once they were read or assigned, and the user may have edited that since.
    """
    if getattr(function, "__annotate__", None) is not None:
        others = (function.__globals__, function.__builtins__, function.__kwdefaults__, function.__dict__)
        tables = {id(each) for each in gc.get_referents(function) if isinstance(each, dict)}
        if tables.issubset(map(id, others)):
            return {"__annotate__": function.__annotate__}
    return {"__annotations__": function.__annotations__}


@functools.lru_cache(maxsize=256)
def _marshalled(code: CodeType, filename: str) -> bytes:
    """Return a code object as bytes that are the same in every kernel, since libraries make cache keys of them.

    After version 2, marshal's output depends on reference counts. But from Python 3.14 `x[:2]` has a constant that
    only version 5 can write. There a fresh copy is written, to which nothing else refers.
    """
    code = _in_file(code, filename)
    if sys.version_info < (3, 14):
        return marshal.dumps(code, 2)
    return marshal.dumps(marshal.loads(marshal.dumps(code)))


def _in_file(code: CodeType, filename: str) -> CodeType:
    """Return the code with another file name, in its nested functions too."""
    if code.co_filename == filename:
        return code
    constants = tuple(_in_file(each, filename) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


@entry_point
def make_function(python: str, code: bytes, namespace: dict[str, Any], closure: Any) -> FunctionType:
    """Make a function from its bytecode, with `namespace` as its globals. `set_attributes` then gives it the rest.

    Bytecode differs between versions of Python, so that of another version is refused.
    """
    if python != _PYTHON:
        raise NotPortableError(
            f"a lambda, local function or unmarked function was pickled by Python {python}, and this is {_PYTHON}. "
            "Only definitions in portable cells can move between versions of Python."
        )
    if isinstance(namespace, BrokenNamespace):  # an error while a task is unpickled would kill the worker
        return cast(FunctionType, lambda *args, **kwargs: namespace.refuse())
    return FunctionType(marshal.loads(code), namespace, None, None, closure)


@entry_point
def set_attributes(function: FunctionType, state: dict[str, Any]) -> None:
    """Give a function its name, defaults and the rest. They come after it, since they may refer to it."""
    for name, value in state.items():
        setattr(function, name, value)


def reduce_cell(cell: CellType, prepare: Callable[[Any], object] = lambda contents: contents) -> tuple[Any, ...]:
    """Reduce a closure's cell. Its contents come after it, so that a function may be in its own closure."""
    try:
        contents = cell.cell_contents
    except ValueError:  # it is empty
        return make_cell, ()
    return make_cell, (), (prepare(contents),), None, None, fill_cell


@entry_point
def make_cell() -> CellType:
    """Make an empty cell. Pickle's memo then keeps it one cell for all the closures that share it."""
    return CellType()


@entry_point
def fill_cell(cell: CellType, state: tuple[object]) -> None:
    """Put a closure's variable in its cell. It comes in a tuple, since pickle skips a state that is None."""
    cell.cell_contents = state[0]


def reduce_type_parameter(parameter: Any) -> tuple[Any, ...] | None:
    """Reduce the `T` of `def f[T]`, which pickle would look for as `typing.T`. Return None for any other TypeVar."""
    if parameter.__module__ != "typing" or getattr(typing, parameter.__name__, None) is parameter:
        return None
    options = {}
    if type(parameter) is typing.TypeVar:
        options = {name: getattr(parameter, f"__{name}__") for name in ("bound", "infer_variance")}
    if sys.version_info >= (3, 13) and parameter.has_default():
        options["default"] = parameter.__default__
    constraints = getattr(parameter, "__constraints__", ())
    return make_type_parameter, (type(parameter), parameter.__name__, constraints, options)


@entry_point
def make_type_parameter(kind: Any, name: str, constraints: tuple[object, ...], options: dict[str, object]) -> object:
    """Make the `T` of `def f[T]` again, in the process that receives the function."""
    parameter = kind(name, *constraints, **options)
    parameter.__module__ = "typing"  # so that it can travel on
    return parameter
