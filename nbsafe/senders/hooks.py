"""How adapters wrap a library's function, so that a fault in an adapter never reaches the user."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from nbsafe.runtime.faults import log_fault
from nbsafe.runtime.patches import Patches

if TYPE_CHECKING:
    from nbsafe.senders.departure import Departure, Listener, Returned, StartMethod

T = TypeVar("T")
Proceed = Callable[..., Any]
# Given a call's positional arguments, whether it can skip its handler. It must not raise.
Shortcut = Callable[[tuple[Any, ...]], bool]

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
    """What the adapters of one `%load_ext` share."""

    def __init__(self, patches: Patches, listener: Listener) -> None:
        self.patches = patches
        self._listener = listener
        self._pid: int | None = os.getpid()
        # Hooks on a live pool, or under someone else's wrapper, cannot be taken out. They stand down instead.
        patches.on_undo(lambda: setattr(self, "_pid", None))

    @property
    def active(self) -> bool:
        return self._pid == os.getpid() and not _unwatched.get()

    def around(self, owner: Any, name: str, unless: Shortcut | None = None) -> Callable[[Callable[..., Any]], None]:
        """Decorates `handler(proceed, *args, **kwargs)`, which stands in for `owner.name` and calls `proceed` once."""

        def install(handler: Callable[..., Any]) -> None:
            try:
                self.patches.set_attribute(owner, name, self._intercept(getattr(owner, name), handler, unless))
            except AttributeError:
                log_fault(f"hooking {name}, which this version of the library does not have")

        return install

    def _intercept(self, original: Proceed, handler: Callable[..., Any], unless: Shortcut | None) -> Proceed:
        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                if (unless is not None and unless(args)) or not self.active:
                    return original(*args, **kwargs)
                return _run(original, handler, args, kwargs)
            except BaseException as error:
                _drop_own_frames(error)
                if sys.version_info < (3, 11):
                    raise error  # there, a bare `raise` brings the dropped frames back
                raise

        return hook

    def attempt(self, action: Callable[..., T], *args: Any) -> T | None:
        """The same protection, for the rare branch of a hook that runs too often to afford `around`."""
        try:
            return action(*args) if self.active else None
        except Stop as stop:
            raise stop.error from None
        except Exception:
            log_fault(f"running {action.__qualname__}")
            return None

    def departing(self, departure: Departure) -> None:
        try:
            self._listener.departing(departure)
        except Exception as error:
            raise Stop(error.with_traceback(None)) from None

    def failed(self, departure: Departure, error: BaseException) -> BaseException | None:
        if getattr(error, "_from_guard", False):
            return None
        try:
            refusal = self._listener.failed(departure, error)
            if refusal is not None:
                vars(refusal)["_from_guard"] = True  # hooks further out will see it, and need not explain it again
            return refusal
        except Exception:
            log_fault(f"explaining why {departure.call} failed")
            return None

    def cannot_return(
        self, departure: Departure, error: BaseException, kind: Returned, culprit: type | None = None
    ) -> BaseException | None:
        try:
            return self._listener.cannot_return(departure, error, kind, culprit)
        except Exception:
            log_fault(f"explaining why {departure.call} got no result")
            return None

    def workers_started(
        self, pool: object, start_method: StartMethod, has_ended: Callable[[], bool] | None = None
    ) -> None:
        try:
            self._listener.workers_started(pool, start_method, has_ended)
        except Exception:
            log_fault("noting that workers started")


def _run(original: Callable[..., Any], handler: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    results: list[Any] = []
    errors: list[BaseException] = []

    def proceed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            results.append(original(*args, **kwargs))
        except Exception as error:
            errors.append(error)
            raise
        return results[0]

    try:
        return handler(proceed, *args, **kwargs)
    except Stop as stop:
        errors.append(stop.error)
    except Exception as error:
        if errors and errors[0] is error:
            errors.clear()
            raise
        log_fault(f"watching {getattr(original, '__qualname__', original)}")
    if errors:
        try:
            raise errors[-1]
        finally:
            errors.clear()  # or the error, its traceback and the task's data would wait for the cycle collector
    return results[0] if results else original(*args, **kwargs)


def _drop_own_frames(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals.get("__package__") == __package__:
        traceback = traceback.tb_next
    error.__traceback__ = traceback
