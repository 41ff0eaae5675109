"""Wraps numba's functions, in any process, so that a change in numba costs the compile cache and breaks nothing.

A handler that spells out its parameters must name exactly those of numba's function, or wrapping raises TypeError, and
`compiled.install` leaves out the part that it belongs to. The cache's handlers all do, since a wrong guess there could
give wrong machine code. A handler that takes `*args` is not checked, and passes on what it does not know.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import TracebackType
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

Handler = Callable[..., Any]

# numba holds this whenever it compiles. Its own wrapper around it is written in Python, so an interrupt that landed in
# that could leave it held.
COMPILER_LOCK = global_compiler_lock._lock


class _Patching(InheritedState):
    def __init__(self) -> None:
        self.has_failed = False
        self.forks_wait = False


def is_compiling() -> bool:
    """Whether this thread is inside numba's compiler."""
    return bool(global_compiler_lock.is_locked())


def has_failed() -> bool:
    """Whether any handler has had a fault. The cache may then have missed something, and is not used again."""
    return _Patching.here().has_failed


class protected(surviving):
    """Like `surviving`, for a handler's own work. It also remembers that there was a fault."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        _Patching.here().has_failed |= isinstance(error, Exception)
        return super().__exit__(kind, error, traceback)


def after(patches: Patches, owner: Any, name: str, risk: str = "") -> Callable[[Handler], None]:
    """Decorates `handler(result, *args, **kwargs)`, to run after each call of `owner.name` that returns.

    Unless the handler returns None or fails, the caller gets what it returns in place of `result`. With a `risk`, a
    fault in the handler is shown to the user, and not only logged.
    """

    def wrap(handler: Handler) -> None:
        original = _fitting(owner, name, handler)

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            result, replacement = original(*args, **kwargs), None
            with protected(f"watching numba's `{name}`", risk):
                replacement = handler(result, *args, **kwargs)
            return result if replacement is None else replacement

        patches.set_attribute(owner, name, hook)

    return wrap


def instead(patches: Patches, owner: Any, name: str) -> Callable[[Handler], None]:
    """Decorates `handler(original, *args, **kwargs)`, to run in place of `owner.name`. It must protect its own work."""

    def wrap(handler: Handler) -> None:
        original = _fitting(owner, name, handler)

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        patches.set_attribute(owner, name, hook)

    return wrap


def _fitting(owner: Any, name: str, handler: Handler) -> Any:
    """Gives `owner.name`, having checked that it takes the parameters that `handler` names after its first."""
    original = getattr(owner, name)
    if not handler.__code__.co_flags & inspect.CO_VARARGS:
        _, *parameters = inspect.signature(handler).parameters
        require_parameters(original, *parameters)
    return original


def require_parameters(function: Any, *expected: str) -> None:
    actual = tuple(inspect.signature(function).parameters)
    if actual != expected:
        raise TypeError(f"numba's {function.__qualname__} takes {actual}, where nbsafe expects {expected}")


def install(patches: Patches) -> None:
    """Makes a fork wait while another thread compiles, or the child would inherit the lock held, and hang.

    Pools pickle on a thread of their own, and pickling a jitclass instance for the first time compiles. Python's own
    fork hooks are used, though they cannot be undone: given the lock's C methods, no interrupt can land in them.
    """
    if hasattr(os, "register_at_fork") and not _Patching.here().forks_wait:
        lock = COMPILER_LOCK
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
        _Patching.here().forks_wait = True
