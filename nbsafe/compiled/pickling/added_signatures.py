"""Logs what is done to a portable numba function after its definition, so that workers do the same to theirs.

Replaying the definition is not enough, because compiling changes what a function does from then on:

- A lazy ufunc that has met floats casts later integers to floats. A new one would compile a loop for integers.
- After `f.compile("f8(f8)")` and `f.disable_compile()`, `f` converts or refuses what it would have compiled for.
- A function takes `fastmath` and `error_model` from its first caller, and a worker's first caller may be another.

The log is an attribute of the function, so it travels as any attribute does that the notebook sets on a definition.
Unpickling it repeats the calls.
"""

from __future__ import annotations

import contextlib
from typing import Any

from numba.core import errors, sigutils, types
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from nbsafe.compiled import kinds, numba_types, patching
from nbsafe.compiled.cache import compilations
from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable
from nbsafe.entry_points import entry_point
from nbsafe.hooks.patches import Patches

_ATTRIBUTE = "nbsafe_signatures"
_RISK = "a worker may compile the function for other types or flags"
_LOGGED_METHODS = {
    CPUDispatcher: ("compile", "disable_compile"),
    DUFunc: (kinds.ADD_LOOP, "disable_compile"),
    GUFunc: ("add", kinds.ADD_LOOP, "disable_compile"),
}
# A method's name, its arguments and its keywords. Saved files hold these as plain tuples.
MethodCall = tuple[str, tuple[Any, ...], dict[str, Any]]
# In place of a method's name: compile for these argument types, as if for a caller that has these flags.
_COMPILE_UNDER = "compile under"


def install(patches: Patches) -> None:
    patches.add(registry.observers, _start_log)
    for cls, names in _LOGGED_METHODS.items():
        for name in names:
            _log_calls(patches, cls, name)


class _SignatureLog:
    """The calls that a worker must repeat on `owner`. Unpickling it makes those that the worker's own log lacks."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.calls: list[MethodCall] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _catch_up, (self.owner, self.calls)


def _log_of(obj: object) -> _SignatureLog:
    """The function's own log, which is started if it has none."""
    log: _SignatureLog | None = vars(obj).get(_ATTRIBUTE)
    if log is None or log.owner is not obj:  # `functools.wraps` copies attributes
        log = vars(obj)[_ATTRIBUTE] = _SignatureLog(obj)
    return log


# Writing the log


def _start_log(definition: registry.Definition) -> None:
    """Gives a new function an empty log, so that a warm worker sees the first call as a change, and makes it afresh."""
    if type(definition.obj) in _LOGGED_METHODS and kinds.is_lazy(definition.obj):
        _log_of(definition.obj)


def _log_calls(patches: Patches, cls: type, name: str) -> None:
    @patching.after(patches, cls, name, _RISK)
    def add_to_log(result: object, obj: Any, /, *args: Any, **kwargs: Any) -> None:
        if registry.is_portable(obj) and (calls := _calls_to_repeat(obj, name, args, kwargs)):
            log = _log_of(obj)
            if name == "disable_compile":  # only the last one counts, and it must follow all that was compiled
                log.calls = [call for call in log.calls if call[0] != name]
            log.calls += [call for call in calls if call not in log.calls]


def _calls_to_repeat(obj: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[MethodCall]:
    """What a worker must do for the effect that this call has had. For most calls of `compile`, that is nothing."""
    call = (name, args, kwargs)
    if not isinstance(obj, CPUDispatcher):
        return [call]
    if name == "disable_compile":
        # A worker compiles only what it meets, so it must first be given all that the function has here.
        needed: list[MethodCall] = [] if kinds.is_lazy(obj) else [("compile", (each,), {}) for each in obj.overloads]
        return [*needed, call]
    signature, *_ = *args, *kwargs.values()
    arguments, return_type = sigutils.normalize_signature(signature)
    return [call] if return_type is not None else _inherited_flags(obj, tuple(arguments))


def _inherited_flags(dispatcher: Any, arguments: tuple[Any, ...]) -> list[MethodCall]:
    """The call that gives a function the flags that it has here, if its present caller hands down unusual ones.

        @njit
        def inverse(x): return 1 / x
        @njit(error_model="numpy")
        def lenient(x): return inverse(x)

    After `lenient(0.0)`, `inverse(0.0)` gives inf here. A worker that called `inverse` first would raise. The list is
    empty if there is nothing to repeat, or if the argument types would not be the same in a worker.
    """
    callers_flags, compilation = ConfigStack.top_or_none(), compilations.of(dispatcher).get(arguments)
    if callers_flags is None or compilation is None or compilation.flags is None:
        return []
    is_unusual = {"fastmath": bool(callers_flags.fastmath), "error_model": callers_flags.error_model != "python"}
    if not any(is_unusual[name] and name not in dispatcher.targetoptions for name in is_unusual):
        return []
    given = tuple(None if isinstance(each, types.Omitted) else each for each in arguments)
    if not all(map(_is_the_same_everywhere, numba_types.parts_of(given))):
        return []
    flags = compilations.plain_flags(compilation.flags)
    return [(_COMPILE_UNDER, given, {name: flags[name] for name in ("fastmath", "error_model", "nrt", "forceinline")})]


def _is_the_same_everywhere(typ: Any) -> bool:
    """Whether a pickle of this type gives the type that the worker's own call would have."""
    if isinstance(typ, types.ClassInstanceType):
        return kinds.can_travel(typ.class_type)
    return not isinstance(typ, types.Dispatcher | types.BaseFunction) and is_importable(type(typ))


# Repeating it


@entry_point
def _catch_up(obj: Any, calls: list[MethodCall]) -> _SignatureLog:
    """Makes the calls that this process's function has not had yet, and gives its log. The hooks add them to that."""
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
    """Compiles as if for a caller that has these flags. Among `arguments`, None stands for one that was left out."""
    signature = tuple(
        numba_types.omitted(dispatcher, position) if each is None else each for position, each in enumerate(arguments)
    )
    # If it no longer compiles, a task that calls it will say so.
    with contextlib.suppress(errors.NumbaError), ConfigStack().enter(compilations.flags_from(flags)):
        if kinds.is_lazy(dispatcher):
            dispatcher.compile(signature)
