"""How an adapter wraps a library's function, in the kernel, so that a fault in the adapter never breaks the call.

    @hooks.around(module.Pool, "apply_async", risk=STALE_VALUES)
    def apply_async(proceed, pool, /, func, *rest, **named):
        return proceed(pool, func, *rest, **named)

The decorated function is the *handler*, and what stands in the library in place of the original is the *hook*. Many
of the wrapped functions are private, so any release of the library may change them. The call then goes on without the
handler, and NB308 says so:

    what has changed                      how that is seen                      the user is told at
    the function is renamed or gone       `around` does not find it             a call of one of its neighbours
    the adapter needs some other name     the adapter raises                    a call into that module
    a parameter has moved                 `around` compares the names           a call of the function
    a parameter is new or gone            the handler refuses the arguments     that call
    the meaning of something              the handler raises                    that call, if the hook has a `risk`

Nothing is said while the notebook has no portable cell, since every result is then what it is without nbsafe.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from nbsafe.definitions.registry import any_portable
from nbsafe.diagnostics import notices
from nbsafe.hooks.faults import log_fault, surviving
from nbsafe.hooks.patches import Patches

if TYPE_CHECKING:
    from nbsafe.libraries.launch import Launcher
    from nbsafe.libraries.listener import GuardInterface, Objects, Returned, TaskWatcher
    from nbsafe.snapshot.route import Route, StartMethod

T = TypeVar("T")
Proceed = Callable[..., Any]
Handler = Callable[..., Any]

STALE_VALUES = "workers may get the values of a later moment than the call's, or older ones"
_UNADAPTED = "workers may not get the notebook's present values, and a call that fails may hang or go unexplained"

_unwatched: ContextVar[bool] = ContextVar("nbsafe_unwatched", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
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
        self.patches = patches
        self.launchers: dict[object, Launcher] = {}  # by the function that a library's workers run
        self.started_pools: weakref.WeakSet[object] = weakref.WeakSet()
        self._find_guard = find_guard
        self._pid: int | None = os.getpid()
        # Hooks on a live pool, or under someone else's wrapper, cannot be taken out. They become inactive instead.
        patches.on_undo(lambda: setattr(self, "_pid", None))

    @property
    def active(self) -> bool:
        """False after `%unload_ext`, in a forked child, and inside `unwatched`."""
        return self._pid == os.getpid() and not _unwatched.get()

    def when_imported(self, name: str, adapter: Callable[[Hooks, Any], object]) -> None:
        """Calls `adapter(hooks, module)` once the user has imported the module. If that fails, its users are told."""

        def adapt(module: ModuleType) -> None:
            try:
                adapter(self, module)
            except Exception as error:
                self._warn_at_calls(_functions_in(module), name, _UNADAPTED, error)

        self.patches.when_imported(name, adapt)

    def around(self, owner: Any, name: str, *, risk: str = "") -> Callable[[Handler], None]:
        """Decorates `handler(proceed, *args, **kwargs)`, which stands in for `owner.name` and calls `proceed` once.

        Give the handler's parameters the library's names: that is how a moved one is noticed. If the function takes
        the user's own keywords, as `submit` does, put a `/` after the parameters that the library does not name.

        If the handler fails before `proceed`, the library gets the same arguments, so it must not have used any of
        them up. `risk` says how such a fault may change the result of portable code, and the user is then told.
        """
        target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"

        def install(handler: Handler) -> None:
            try:
                original = getattr(owner, name)
                _check_parameters(handler, original)
            except AttributeError as error:
                self._warn_at_calls(_functions_in(owner), target, risk or _UNADAPTED, error)
            except TypeError as error:
                self._warn_at_calls([(owner, name)], target, risk or _UNADAPTED, error)
            else:
                self._replace(owner, name, self._hook(original, handler, target, risk))

        return install

    def _replace(self, owner: Any, name: str, function: Proceed) -> None:
        is_static = isinstance(vars(owner).get(name), staticmethod)
        self.patches.set_attribute(owner, name, staticmethod(function) if is_static else function)

    def _hook(self, original: Proceed, handler: Handler, target: str, risk: str) -> Proceed:
        """Make what stands in for `original`. It runs the handler while nbsafe is active, or else the original."""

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

        return hook

    def _warn_at_calls(self, functions: list[tuple[Any, str]], target: str, risk: str, error: Exception) -> None:
        """Makes each of `functions` say that `target` could not be hooked, and then do what it always does.

        Not at once: scikit-learn imports joblib, for one, and most of its users never start a worker.
        """
        log_fault(f"hooking `{target}`", error)
        error.__traceback__ = None

        def with_warning(original: Proceed) -> Proceed:
            @functools.wraps(original)
            def warn_and_call(*args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                if self.active:
                    _warn_of_changed_library(target, risk, error)
                return original(*args, **kwargs)

            return warn_and_call

        for owner, name in functions:
            self._replace(owner, name, with_warning(getattr(owner, name)))

    def attempt(self, action: Callable[..., T], *args: Any) -> T | None:
        """Calls `action` from code that no handler encloses, such as a pool's thread. A fault in it gives None."""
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
            raise Stop(_from_guard(answer))
        return answer

    def sending_names(self, route: Route, named: Objects) -> None:
        if named and (refusal := self._ask(lambda guard: guard.sending_names(route, named))):
            raise Stop(_from_guard(refusal))

    def cannot_pickle(self, route: Route, objects: Objects, error: BaseException) -> None:
        if not isinstance(error, Stop) and not getattr(error, "_from_guard", False):
            self._ask(lambda guard: guard.cannot_pickle(route, objects, error))

    def cannot_load(self, route: Route, objects: Objects, raised: str) -> BaseException | None:
        return self._ask(lambda guard: guard.cannot_load(route, objects, raised))

    def cannot_return(
        self, route: Route, error: BaseException, kind: Returned, culprit: type | None = None
    ) -> BaseException | None:
        return self._ask(lambda guard: guard.cannot_return(route, error, kind, culprit))

    def workers_started(
        self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None = None
    ) -> None:
        self._ask(lambda guard: guard.workers_started(pool, start_method, has_ended))

    def retires_workers(self, pool: object) -> bool:
        return bool(self._ask(lambda guard: guard.retires_workers(pool)))


def _from_guard(refusal: BaseException) -> BaseException:
    vars(refusal)["_from_guard"] = True  # hooks further out will see it, and need not explain it again
    return refusal


def _run_handler(handler: Handler, original: Proceed, args: Any, kwargs: Any, target: str, risk: str) -> Any:
    """Makes sure that the library's function runs just once, and that its outcome is the caller's, come what may.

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
        return results[0]

    try:
        try:
            return handler(proceed, *args, **kwargs)
        except Stop as stop:
            errors.append(stop.error)
        except Exception as error:
            if errors and errors[0] is error:
                raise  # the library's own
            if _accepts(handler, (proceed, *args), kwargs):
                with surviving(f"watching `{target}`", risk if any_portable() and not errors else ""):
                    raise
            elif _accepts(original, args, kwargs):  # otherwise the mistake is the caller's, as the library will say
                log_fault(f"hooking `{target}`", error)
                _warn_of_changed_library(target, risk or _UNADAPTED, error)
        if errors:  # the library's error, or an interrupt, outlasts a fault in tidying up after it
            raise errors[-1]
    finally:
        errors.clear()  # or the error, its traceback and the task's data would wait for the cycle collector
    return results[0] if results else original(*args, **kwargs)


def _drop_own_frames(error: BaseException) -> None:
    """Takes the adapters' frames off the top of a traceback, so that it reads as it does without nbsafe."""
    traceback = error.__traceback__
    while traceback is not None and str(traceback.tb_frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        traceback = traceback.tb_next
    error.__traceback__ = traceback


# Noticing that a library has changed


def _warn_of_changed_library(target: str, risk: str, error: Exception) -> None:
    if any_portable():
        with unwatched():  # showing a diagnostic may call the same library
            notices.fault(f"hooking `{target}`, which is different in this version of its library", risk, error)


def _check_parameters(handler: Handler, original: Proceed) -> None:
    """Raises TypeError if the handler names one of the library's parameters, but in another position.

    It would be given the wrong object, and might hand the library something that breaks the call. A parameter that has
    only been renamed does no harm.
    """
    expected, actual = _positional_names(handler)[1:], _positional_names(original)
    for position, name in enumerate(expected):
        if name in actual and actual.index(name) != position:
            raise TypeError(f"its parameters are ({', '.join(actual)}), where nbsafe expects ({', '.join(expected)})")


def _positional_names(function: Proceed) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is written in C
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _accepts(function: Proceed, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _functions_in(owner: Any) -> list[tuple[Any, str]]:
    """The functions of a class, or of a module and its classes, that can be wrapped without harm.

    A function that has been renamed is most likely one of them. If it has moved away, its callers are.
    """
    is_module = isinstance(owner, ModuleType)
    found = []
    for name, member in list(vars(owner).items()):
        if is_module and getattr(member, "__module__", None) != owner.__name__:
            continue
        if is_module and isinstance(member, type):
            found += _functions_in(member)
        elif _is_ordinary_function(name, member) and not (is_module and _is_exported(owner, name)):
            found.append((owner, name))
    return found


def _is_ordinary_function(name: str, member: object) -> bool:
    """Not a special method such as `__del__`, nor one that libraries tell by its kind, as Dask does a coroutine."""
    function = member.__func__ if isinstance(member, staticmethod) else member
    is_special = name.startswith("__") and name.endswith("__") and name not in ("__init__", "__call__")
    return type(function) is FunctionType and not is_special and not inspect.iscoroutinefunction(function)


def _is_exported(module: ModuleType, name: str) -> bool:
    """Whether the package offers it too. pickle refuses `torch.save` unless it is `torch.serialization.save`."""
    package = sys.modules.get(module.__name__.partition(".")[0])
    return package not in (None, module) and vars(package).get(name) is vars(module)[name]
