"""The kernel's warning filters, merged with a worker's own. This runs in the worker.

Filters are an ordered list, so they cannot be written one by one as other settings are. A task runs under a new list.
"""

from __future__ import annotations

import builtins
import re
import sys
import warnings
from types import FrameType
from typing import Any

from nbsafe.tasks.settings import UNSET, Change, WarningFilters, name_of


class Filters:
    """Two lists of filters, the worker's `own` and the `merged` one. `enter` and `leave` switch between them.

    Only a task itself runs under `merged`: an "error" filter must not break the imports that load the next.
    """

    def __init__(self, changes: dict[Any, Change]) -> None:
        self._holder = WarningFilters(warnings).holder()
        self.own: Any = getattr(*self._holder)
        kernels = [(key, change) for key, change in changes.items() if change.value is not UNSET]
        self.merged = [_entry(*key) for key, _ in kernels]
        # The worker's own are newer than the kernel's, but for those that the kernel has added since it started.
        place = max((index + 1 for index, (_, change) in enumerate(kernels) if change.is_later), default=0)
        self.merged[place:place] = [entry for entry in self.own if WarningFilters.key(entry) not in changes]
        self.merged = [each for entry in self.merged for each in _sparing_imports(entry, self.own)]
        self._first = list(self.merged)
        forget_shown()

    def enter(self) -> None:
        if getattr(*self._holder) is self.own:  # else a task on another thread is inside `catch_warnings`
            setattr(*self._holder, self.merged)

    def leave(self) -> None:
        setattr(*self._holder, self.own)

    def retire(self) -> None:
        """Leave for good. What tasks and their imports have added stays in the worker, as it would without nbsafe."""
        self.leave()
        self.own[:0] = [entry for entry in self.merged if entry not in self._first and entry not in self.own]
        self.merged[:] = self.own  # another thread's `catch_warnings` may yet put this list back
        forget_shown()


def forget_shown() -> None:
    """Make Python forget which warnings it has shown: it skips those before it consults any filter."""
    # Private. `catch_warnings` does it too, but may undo what another thread does meanwhile.
    warnings._filters_mutated()  # type: ignore[attr-defined]


def _entry(action: str, message: Any, names: tuple[tuple[str, str], ...], module: Any, line: int) -> tuple[Any, ...]:
    """Turn a filter's key, from `WarningFilters.key`, back into an entry of `warnings.filters`."""
    categories = tuple(map(_category, names))
    return action, _pattern(message), categories[0] if len(names) == 1 else categories, _pattern(module), line


def _sparing_imports(entry: tuple[Any, ...], own: Any) -> list[tuple[Any, ...]]:
    """Keep an "error" filter from failing an import. The kernel may have made that import before it had the filter.

    Under any action but "always", Python would remember the warning, and skip it when the task itself gives it.
    """
    action, message, category, module, line = entry
    if action != "error" or any(entry is each for each in own):
        return [entry]
    categories = category if isinstance(category, tuple) else (category,)
    return [*(("always", message, each, _DuringImports(module), line) for each in categories), entry]


class _DuringImports:
    """Stands in for a filter's pattern of modules, and matches only during an import."""

    pattern, flags = "(?!)", 0  # scikit-learn copies filters by these, and such a copy must match nothing

    def __init__(self, module: Any) -> None:
        self._module = module

    def match(self, name: str) -> bool:
        module = self._module
        matches = module is None or (name == module if isinstance(module, str) else module.match(name))
        return bool(matches) and _is_importing()


def _is_importing() -> bool:
    """Whether an import is under way inside the running task."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "nbsafe.snapshot.task":
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def _pattern(sent: Any) -> Any:
    return re.compile(*sent) if type(sent) is tuple else sent


class _ByName(type):
    """A category that matches the subclasses of its namesake, whose module may never be imported here."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return name_of(cls) in map(name_of, subclass.__mro__)


def _category(name: tuple[str, str]) -> Any:
    """Give the class for a category's name: a built-in one itself, or else a stand-in that matches by name."""
    if name[0] == "builtins" and hasattr(builtins, name[1]):
        return getattr(builtins, name[1])
    return _ByName(name[1].rpartition(".")[2], (Warning,), {"__module__": name[0], "__qualname__": name[1]})
