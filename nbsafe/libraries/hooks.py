"""How adapters wrap a library's function, so that a fault in an adapter never reaches the user."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from nbsafe.definitions.registry import any_portable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches

if TYPE_CHECKING:
    from nbsafe.libraries.listener import Follower, Listener, Objects, Returned
    from nbsafe.libraries.tasks import Launcher, Unpacker
    from nbsafe.snapshot.route import Route, StartMethod

T = TypeVar("T")
Proceed = Callable[..., Any]
# Given a call's positional arguments, whether it can skip its handler. It must not raise.
Shortcut = Callable[[tuple[Any, ...]], bool]

STALE_VALUES = "workers may get the values of a later moment than the call's, or older ones"

_unwatched: ContextVar[bool] = ContextVar("nbsafe_unwatched", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Calls made in this block, on this thread, go to the libraries untouched."""
    return setting(_unwatched, True)


class Stop(Exception):
    """Carries an error that is meant for the caller past the net that catches an adapter's own faults."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Hooks:
    """What the adapters of one `%load_ext` share. `listener` gives the guard, or None while that is turned off."""

    def __init__(self, patches: Patches, listener: Callable[[], Listener | None]) -> None:
        self.patches = patches
        self.launchers: dict[object, Launcher] = {}  # by the function that a library's workers run
        self.unpackers: list[Unpacker] = []
        self.started_pools: weakref.WeakSet[object] = weakref.WeakSet()
        self._listener = listener
        self._pid: int | None = os.getpid()
        # Hooks on a live pool, or under someone else's wrapper, cannot be taken out. They stand down instead.
        patches.on_undo(lambda: setattr(self, "_pid", None))

    @property
    def active(self) -> bool:
        return self._pid == os.getpid() and not _unwatched.get()

    def around(
        self, owner: Any, name: str, unless: Shortcut | None = None, risk: str = ""
    ) -> Callable[[Callable[..., Any]], None]:
        """Decorates `handler(proceed, *args, **kwargs)`, which stands in for `owner.name` and calls `proceed` once.

        If it fails before that, the library gets the same arguments, so it must not have used any of them up.
        `risk` says how such a fault may change the result of portable code, and the user is then told.
        """

        def install(handler: Callable[..., Any]) -> None:
            with surviving(f"hooking {name}, which this version of the library may not have"):
                hook = self._intercept(getattr(owner, name), handler, unless, risk)
                is_static = isinstance(vars(owner).get(name), staticmethod)
                self.patches.set_attribute(owner, name, staticmethod(hook) if is_static else hook)

        return install

    def _intercept(self, original: Proceed, handler: Callable[..., Any], unless: Shortcut | None, risk: str) -> Proceed:
        doing = f"watching `{getattr(original, '__qualname__', original)}`"

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                if (unless is not None and unless(args)) or not self.active:
                    return original(*args, **kwargs)
                return _run(original, handler, args, kwargs, doing, risk)
            except BaseException as error:
                _drop_own_frames(error)
                if sys.version_info < (3, 11):
                    raise error  # there, a bare `raise` brings the dropped frames back
                raise

        return hook

    def attempt(self, action: Callable[..., T], *args: Any) -> T | None:
        """The same protection, for the rare branch of a hook that runs too often to afford `around`."""
        with surviving(f"running {action.__qualname__}"):
            return action(*args) if self.active else None
        return None

    def _ask(self, question: Callable[[Listener], T]) -> T | None:
        with surviving("checking a parallel call"):
            listener = self._listener()
            return None if listener is None else question(listener)
        return None

    def departing(self, route: Route, objects: Objects) -> Follower | None:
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


def _run(original: Proceed, handler: Callable[..., Any], args: Any, kwargs: Any, doing: str, risk: str) -> Any:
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
                raise
            with surviving(doing, risk if any_portable() and not errors else ""):
                raise
        if errors:  # the library's error, or an interrupt, outlasts a fault in tidying up after it
            raise errors[-1]
    finally:
        errors.clear()  # or the error, its traceback and the task's data would wait for the cycle collector
    return results[0] if results else original(*args, **kwargs)


def _drop_own_frames(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback is not None and str(traceback.tb_frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        traceback = traceback.tb_next
    error.__traceback__ = traceback
