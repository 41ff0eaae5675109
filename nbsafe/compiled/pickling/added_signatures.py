"""What has been done to a portable numba function since its definition, for workers to do too.

A lazy ufunc that has met floats casts later integers to floats, where a new one would compile a loop for integers. And
`disable_compile()` makes a function convert or refuse what it would have compiled for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba.core import sigutils
from numba.core.registry import CPUDispatcher
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from nbsafe.definitions import registry
from nbsafe.runtime.patches import Patches

_ATTRIBUTE = "nbsafe_signatures"  # it travels as any attribute does that the notebook sets on a definition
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


def _catch_up(obj: Any, calls: list[Call]) -> _Log:
    log = _log_of(obj)
    missing = [call for call in calls if call not in log.calls]  # a forked worker has made some already
    for name, args, kwargs in missing:
        getattr(obj, name)(*args, **kwargs)
    if missing and isinstance(obj, GUFunc):
        obj.build_ufunc()
    return log


def _calls_to_repeat(obj: Any, call: Call) -> list[Call]:
    name, args, kwargs = call
    if not isinstance(obj, CPUDispatcher):
        return [call]
    if name == "disable_compile":
        return [call] if obj._can_compile else [*(("compile", (each,), {}) for each in obj.overloads), call]
    # Otherwise a worker compiles the same for itself, when it needs to.
    return [call] if sigutils.normalize_signature(*args, *kwargs.values())[1] is not None else []


def _logging(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def logged(obj: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(obj, *args, **kwargs)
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
