"""What has been done to a portable numba function since its definition, for workers to do too.

A lazy ufunc that has met floats casts later integers to floats, where a new one would compile a loop for integers. And
`disable_compile()` makes a function convert or refuse what it would have compiled for. A function takes `fastmath` and
`error_model` from its first caller, who may be another in a worker.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from numba.core import errors, sigutils, types
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from nbsafe.compiled import numba_types
from nbsafe.compiled.cache import compilations
from nbsafe.compiled.pickling import type_reducers
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.entry_points import entry_point
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches

_ATTRIBUTE = "nbsafe_signatures"  # it travels as any attribute does that the notebook sets on a definition
_COMPILE_UNDER = "compile under"  # a call that is no method: argument types, and the flags to inherit
_METHODS = {
    CPUDispatcher: ("compile", "disable_compile"),
    DUFunc: ("_compile_for_argtys", "disable_compile"),
    GUFunc: ("add", "_compile_for_argtys", "disable_compile"),
}
Call = tuple[str, tuple[Any, ...], dict[str, Any]]


class _Log:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.calls: list[Call] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _catch_up, (self.owner, self.calls)


def _start_log(definition: registry.Definition) -> None:
    """From the start, so that a warm worker sees the first call as a change, and makes the function afresh."""
    obj = definition.obj
    if type(obj) in _METHODS and getattr(obj, "_can_compile", True) and not getattr(obj, "_frozen", False):
        _log_of(obj)


def _log_of(obj: object) -> _Log:
    log: _Log | None = vars(obj).get(_ATTRIBUTE)
    if log is None or log.owner is not obj:  # `functools.wraps` copies attributes
        log = vars(obj)[_ATTRIBUTE] = _Log(obj)
    return log


@entry_point
def _catch_up(obj: Any, calls: list[Call]) -> _Log:
    log = _log_of(obj)
    missing = [call for call in calls if call not in log.calls]  # a forked worker has made some already
    for name, args, kwargs in missing:
        if name == _COMPILE_UNDER:
            _compile_under(obj, args, kwargs)
        else:
            getattr(obj, name)(*args, **kwargs)
    if missing and isinstance(obj, GUFunc):
        obj.build_ufunc()
    return log


def _compile_under(dispatcher: Any, arguments: tuple[Any, ...], flags: dict[str, Any]) -> None:
    """None stands for an argument that was left out."""
    defaults = [each.default for each in dispatcher._compiler.pysig.parameters.values()]
    signature = tuple(types.Omitted(defaults[index]) if each is None else each for index, each in enumerate(arguments))
    # If it no longer compiles, a task that calls it will say so.
    with contextlib.suppress(errors.NumbaError), ConfigStack().enter(compilations.flags_from(flags)):
        if dispatcher._can_compile:
            dispatcher.compile(signature)


def _inheritance(dispatcher: Any, arguments: tuple[Any, ...]) -> list[Call]:
    """A call that gives it the flags that it has here, if its present caller has unusual ones to hand down."""
    callers, compilation = ConfigStack.top_or_none(), compilations.of(dispatcher).get(arguments)
    if callers is None or compilation is None or compilation.flags is None:
        return []
    unusual = {"fastmath": bool(callers.fastmath), "error_model": callers.error_model != "python"}
    if not any(is_unusual and name not in dispatcher.targetoptions for name, is_unusual in unusual.items()):
        return []
    given = tuple(None if isinstance(each, types.Omitted) else each for each in arguments)
    if not all(map(_is_the_same_everywhere, numba_types.parts_of(given))):
        return []
    flags = compilations.plain_flags(compilation.flags)
    return [(_COMPILE_UNDER, given, {name: flags[name] for name in (*unusual, "nrt", "forceinline")})]


def _is_the_same_everywhere(typ: Any) -> bool:
    if isinstance(typ, types.ClassInstanceType):
        return type_reducers.can_travel(typ.class_type)
    return not isinstance(typ, types.Dispatcher | types.BaseFunction) and is_importable(type(typ))


def _calls_to_repeat(obj: Any, call: Call) -> list[Call]:
    name, args, kwargs = call
    if not isinstance(obj, CPUDispatcher):
        return [call]
    if name == "disable_compile":
        return [call] if obj._can_compile else [*(("compile", (each,), {}) for each in obj.overloads), call]
    arguments, return_type = sigutils.normalize_signature(*args, *kwargs.values())
    # Otherwise a worker compiles the same for itself, when it needs to.
    return [call] if return_type is not None else _inheritance(obj, tuple(arguments))


def _logging(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def logged(obj: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(obj, *args, **kwargs)
        with surviving("noting a signature", risk="a worker may compile the function for other types or flags"):
            if registry.is_portable(obj) and (calls := _calls_to_repeat(obj, (name, args, kwargs))):
                log = _log_of(obj)
                log.calls += [call for call in calls if call not in log.calls]
        return result

    return logged


def install(patches: Patches) -> None:
    patches.add(registry.observers, _start_log)
    for cls, names in _METHODS.items():
        for name in names:
            patches.set_attribute(cls, name, _logging(name, getattr(cls, name)))
