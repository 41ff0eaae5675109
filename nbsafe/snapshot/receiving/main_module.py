"""In a worker: makes `sys.modules["__main__"]` show the notebook, as it does in the kernel.

A class that a task makes has `"__main__"` as its module, and libraries look there for what its annotations name:

    def task():
        @dataclass
        class Trial:
            made: "ClassVar[int]" = 0    # a field, unless `dataclasses` finds `ClassVar` in `__main__`

The worker's own main module is still running, so it cannot be replaced. Its class is changed instead.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.hooks.state import InheritedState

# On Dask: the globals of the task that this thread, or coroutine, is running.
running_namespace: ContextVar[dict[str, Any] | None] = ContextVar("nbsafe_namespace", default=None)
_ANNOTATING = ("dataclasses", "typing", "typing_extensions")


class _Shown(InheritedState):
    """The namespace that `__main__` shows, except while a Dask task sets `running_namespace`."""

    namespace: dict[str, Any]


def _names() -> dict[str, Any]:
    return running_namespace.get() or _Shown.here().namespace


class _WithVariables(ModuleType):
    """The class for `__main__` with which `vars()` gives the notebook's names.

    The notebook's functions and classes are not attributes. Pickle looks for an unmarked function with `getattr`, and
    must not find an old copy that came as some task's helper.
    """

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return _names()

    def __getattr__(self, name: str) -> Any:
        """From Python 3.15 `dataclasses` asks in this way, for what an annotation such as `"typing.ClassVar"` names."""
        found = _names().get(name)
        if name[:2] != "__" and (type(found) is ModuleType or getattr(found, "__module__", None) in _ANNOTATING):
            return found
        raise AttributeError(f"module '__main__' has no attribute {name!r}")


class _WithAttributes(_WithVariables):
    """The class for `__main__` with which the notebook's names are attributes too, and come before the worker's own."""

    def __getattribute__(self, name: str) -> Any:
        names = _names()
        return names[name] if name in names and not name.startswith("__") else super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            _names()[name] = value

    def __delattr__(self, name: str) -> None:
        if name in _names():
            del _names()[name]
        else:
            super().__delattr__(name)


def show(namespace: dict[str, Any], *, as_attributes: bool) -> None:
    """Make `__main__` show a replica's namespace. It does nothing in a kernel.

    `as_attributes` is for code that does `getattr(sys.modules[__name__], name)`. Once that has been asked for, it holds
    for the rest of the process.
    """
    main, owner = sys.modules["__main__"], registry.owner_of(namespace)
    if owner is None or registry.kernels():
        return
    if not isinstance(main, _WithVariables):
        own = vars(main)
        if own is owner.namespace:
            return  # a forked worker has the kernel's own
        if not as_attributes and (type(main) is not ModuleType or "get_ipython" in own):
            return  # an ipyparallel engine has a notebook's namespace of its own
    _Shown.here().namespace = owner.namespace
    if not isinstance(main, _WithAttributes):
        main.__class__ = _WithAttributes if as_attributes else _WithVariables
