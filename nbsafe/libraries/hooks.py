"""How an adapter wraps a library's function, in the kernel, so that a fault in the adapter never breaks the call.

    @hooks.around(module.Pool, "apply_async")
    def apply_async(proceed, pool, /, func, *rest, **named):
        return proceed(pool, func, *rest, **named)

The decorated function is the *handler*, and what stands in the library in place of the original is the *hook*. Many
of the wrapped functions are private, so any release of the library may change them. The call then goes on without the
handler, and NB308 says so:

    what has changed                      how that is seen                      the user is told at
    the function is renamed or gone       `around` does not find it             a call of one of its neighbours
    the adapter needs some other name     the adapter raises                    a call into that module
    a parameter has moved                 `around` compares the names           a call of the function
    anything else                         the handler raises                    that call

Nothing is said while the notebook has no portable cell, since every result is then what it is without nbsafe.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from nbsafe.definitions.registry import any_portable
from nbsafe.diagnostics import notices
from nbsafe.diagnostics.model import ParallelCallError
from nbsafe.hooks.faults import log_fault, surviving
from nbsafe.hooks.patches import Patches
from nbsafe.libraries.listener import GuardInterface, Objects, Returned, TaskWatcher
from nbsafe.snapshot.route import Route, StartMethod

T = TypeVar("T")
Proceed = Callable[..., Any]
Handler = Callable[..., Any]

# What a fault may cost the user, as NB308 puts it, unless the adapter says something else.
STALE_VALUES = "workers may not get the notebook's present values, and a call that fails may hang or go unexplained"

_unwatched: ContextVar[bool] = ContextVar("nbsafe_unwatched", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Calls made in this block, on this thread, go to the libraries untouched."""
    return setting(_unwatched, True)


class Stop(Exception):
    """Raised by a handler to give the caller `error`. Any other exception of a handler's counts as a fault."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Hooks:
    """What the adapters of one `%load_ext` share. `find_guard` gives the guard, or None while that is turned off."""

    def __init__(self, patches: Patches, find_guard: Callable[[], GuardInterface | None]) -> None:
        self.patches, self._find_guard = patches, find_guard
        # By the function that a library's workers run: what makes a `Launch` of its arguments. See processes.py.
        self.launchers: dict[object, Callable[..., Any]] = {}
        self._needed: set[tuple[type, str]] = set()
        self._pid: int | None = os.getpid()
        # Hooks on a live pool, or under someone else's wrapper, cannot be taken out. They become inactive instead.
        patches.on_undo(lambda: setattr(self, "_pid", None))

    @property
    def active(self) -> bool:
        """False after `%unload_ext`, in a forked child, and inside `unwatched`."""
        return self._pid == os.getpid() and not _unwatched.get()

    def when_imported(self, name: str, adapter: Callable[[Hooks, Any], object]) -> None:
        """Call `adapter(hooks, module)` once the user has imported the module. If that fails, its users are told."""

        def adapt(module: ModuleType) -> None:
            try:
                adapter(self, module)
            except Exception as error:
                self._warn_at_calls(_functions_in(module), name, STALE_VALUES, error)

        self.patches.when_imported(name, adapt)

    def around(self, owner: Any, name: str, *, risk: str = STALE_VALUES) -> Callable[[Handler], Proceed]:
        """Decorate `handler(proceed, *args, **kwargs)`, which stands in for `owner.name` and calls `proceed`.

        Give the handler's parameters the library's names: that is how a moved one is noticed. If the function takes
        the user's own keywords, as `submit` does, put a `/` after the parameters that the library does not name.

        If the handler fails before `proceed`, the library gets the same arguments, so it must not have used any of
        them up. `risk` tells the user how such a fault may change a result. The decorator gives the hook.
        """
        target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"

        def install(handler: Handler) -> Proceed:
            try:
                _check_parameters(handler, getattr(owner, name))
            except (AttributeError, TypeError) as error:
                affected = [(owner, name)] if hasattr(owner, name) else _functions_in(owner)
                self._warn_at_calls(affected, target, risk, error)
                return handler
            return self._wrap(owner, name, handler, target, risk)

        return install

    def need(self, cls: type, name: str, handler: Handler) -> None:
        """Hook a method now, unless that has been done. This is for hooks that most notebooks never come to need."""
        if (cls, name) not in self._needed:
            self._needed.add((cls, name))
            self.around(cls, name)(handler)

    def _wrap(self, owner: Any, name: str, handler: Handler, target: str, risk: str) -> Proceed:
        """Replace `owner.name` with a hook that runs the handler while nbsafe is active, or else the original."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                if not self.active:
                    return original(*args, **kwargs)
                return _run_handler(handler, original, args, kwargs, target, risk)
            except BaseException as error:
                _drop_own_frames(error)
                if sys.version_info < (3, 11):
                    raise error  # there, a bare `raise` brings the dropped frames back
                raise

        is_static = isinstance(vars(owner).get(name), staticmethod)
        self.patches.set_attribute(owner, name, staticmethod(hook) if is_static else hook)
        return hook

    def _warn_at_calls(self, functions: list[tuple[Any, str]], target: str, risk: str, error: Exception) -> None:
        """Make each of `functions` say that `target` could not be hooked, and then do what it always does.

        Not at once: scikit-learn imports joblib, for one, and most of its users never start a worker.
        """
        log_fault(f"hooking `{target}`", error)
        error.__traceback__ = None

        def warn(proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
            _tell(f"hooking `{target}`, which is different in this version of its library", risk, error)
            return proceed(*args, **kwargs)

        for owner, name in functions:
            self._wrap(owner, name, warn, target, risk)

    def attempt(self, action: Callable[..., T], *args: Any) -> T | None:
        """Call `action` from code that no handler encloses, such as a pool's thread. A fault in it gives None."""
        with surviving(f"running {action.__qualname__}"):
            return action(*args) if self.active else None
        return None

    # What adapters tell the guard. `GuardInterface` explains each; here a fault in the guard is kept from the call.

    def _ask(self, question: Callable[[GuardInterface], T]) -> T | None:
        """Put a question to the guard. None if the guard is turned off, or has a fault."""
        with surviving("checking a parallel call"):
            guard = self._find_guard()
            return None if guard is None else question(guard)
        return None

    def departing(self, route: Route, objects: Objects) -> TaskWatcher | None:
        """Show the guard a call that is about to go, and raise `Stop` if it refuses. It may give a watcher of tasks."""
        answer = self._ask(lambda guard: guard.departing(route, objects))
        if isinstance(answer, BaseException):
            raise Stop(answer)
        return answer

    def sending_names(self, route: Route, named: Objects) -> None:
        if named and (refusal := self._ask(lambda guard: guard.sending_names(route, named))):
            raise Stop(refusal)

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        if not isinstance(error, Stop | ParallelCallError):  # the guard's own refusal needs no explanation
            self._ask(lambda guard: guard.cannot_pickle(route, objects, error))

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> BaseException | None:
        return self._ask(lambda guard: guard.cannot_load(route, objects, raised))

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None = None
    ) -> BaseException | None:
        return self._ask(lambda guard: guard.cannot_return(route, error, kind, culprit))

    def workers_started(self, pool: object, method: StartMethod, has_ended: Callable[[], bool] | None = None) -> None:
        self._ask(lambda guard: guard.workers_started(pool, method, has_ended))

    def retires_workers(self, pool: object) -> bool:
        return bool(self._ask(lambda guard: guard.retires_workers(pool)))


def _run_handler(handler: Handler, original: Proceed, args: Any, kwargs: Any, target: str, risk: str) -> Any:
    """Make sure that the library's function runs just once, and that its outcome is the caller's, come what may.

    the handler                                 the caller gets
    returns                                     what it returned
    raises `Stop`                               the error in that
    has a fault before it calls `proceed`       the outcome of the library's function, with the caller's arguments
    has a fault after it has called `proceed`   the outcome of that call
    """
    __tracebackhide__ = True
    results: list[Any] = []
    errors: list[BaseException] = []

    def proceed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            results.append(original(*args, **kwargs))
        except BaseException as error:
            errors.append(error)
            raise
        return results[-1]

    try:
        try:
            return handler(proceed, *args, **kwargs)
        except Stop as stop:
            errors.append(stop.error)
        except Exception as error:
            # Not the library's own error, nor a mistake in the caller's arguments, which the library will refuse.
            if not any(error is each for each in errors) and _accepts(original, args, kwargs):
                log_fault(f"watching `{target}`", error)
                _tell(f"watching `{target}`", risk, error)
        if errors:  # the library's error, or an interrupt, outlasts a fault in tidying up after it
            raise errors[-1]
    finally:
        errors.clear()  # or the error, its traceback and the task's data would wait for the cycle collector
    return results[-1] if results else original(*args, **kwargs)


def _tell(doing: str, risk: str, error: Exception) -> None:
    """Show NB308, if any result can differ from what it is without nbsafe."""
    if risk and any_portable():
        with unwatched():  # showing a diagnostic may call the same library
            notices.fault(doing, risk, error)


def _drop_own_frames(error: BaseException) -> None:
    """Take the adapters' frames off the top of a traceback, so that it reads as it does without nbsafe."""
    traceback = error.__traceback__
    while traceback is not None and str(traceback.tb_frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        traceback = traceback.tb_next
    error.__traceback__ = traceback


def _signature(function: Proceed) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # it is written in C
        return inspect.signature(lambda *args, **kwargs: None)


def _accepts(function: Proceed, args: Any, kwargs: Any) -> bool:
    with contextlib.suppress(TypeError):
        return bool(_signature(function).bind(*args, **kwargs))
    return False


def _check_parameters(handler: Handler, original: Proceed) -> None:
    """Raise TypeError if the handler names one of the library's parameters, but in another position.

    It would be given the wrong object, and might hand the library something that breaks the call. A parameter that has
    only been renamed does no harm.
    """
    expected, actual = list(_signature(handler).parameters.values())[1:], list(_signature(original).parameters)
    for position, each in enumerate(expected):
        if each.kind < each.VAR_POSITIONAL and each.name in actual and actual.index(each.name) != position:
            raise TypeError(f"its parameters are ({', '.join(actual)}), and nbsafe expects `{each.name}` elsewhere")


def _functions_in(owner: Any) -> list[tuple[Any, str]]:
    """Give the functions of a class, or of a module and its classes, that can be wrapped without harm.

    A function that has been renamed is most likely one of them. If it has moved away, its callers are. These are left:

    - a special method such as `__del__`;
    - a coroutine function, since Dask tells those by their kind;
    - one that the package offers too, since pickle refuses `torch.save` unless it is `torch.serialization.save`.
    """
    members, found = dict(vars(owner)), []
    if isinstance(owner, ModuleType):
        package = sys.modules.get(owner.__name__.partition(".")[0], owner)
        own = {name: each for name, each in members.items() if getattr(each, "__module__", None) == owner.__name__}
        found = [method for each in own.values() if isinstance(each, type) for method in _functions_in(each)]
        members = {name: each for name, each in own.items() if package is owner or vars(package).get(name) is not each}
    for name, each in members.items():
        is_special = name.endswith("__") and name not in ("__init__", "__call__")
        if type(each) is FunctionType and not is_special and not inspect.iscoroutinefunction(each):
            found.append((owner, name))
    return found
