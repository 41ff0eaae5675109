"""Hooks into other libraries: made when the user imports the library, and undone as a set."""

from __future__ import annotations

import sys
from collections.abc import Callable, MutableMapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_UNSET: Any = object()


def log_fault(doing: str) -> None:
    """Records the exception being handled. A fault inside nbsafe must not break the user's call."""
    import logging

    logging.getLogger("nbsafe").debug("nbsafe failed while %s", doing, exc_info=True)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def set_attribute(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _UNSET)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has wrapped ours; removing it would remove theirs
            if before is _UNSET:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(undo)

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        before = table.get(key, _UNSET)
        table[key] = value

        def undo() -> None:
            if table.get(key) is not value:
                return
            if before is _UNSET:
                del table[key]
            else:
                table[key] = before

        self.on_undo(undo)

    def add(self, items: list[Any], item: object, *, first: bool = False) -> None:
        items.insert(0 if first else len(items), item)
        self.on_undo(lambda: items.remove(item) if item in items else None)

    def when_imported(self, name: str, hook: Callable[[Any], object]) -> None:
        """Calls `hook(module)` now if the module is loaded, or else right after its import. Never imports it."""
        if sys.modules.get(name) is not None:
            _run_hook(hook, sys.modules[name])
            return
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)
        _WATCHER.hooks.setdefault(name, []).append(hook)
        self.on_undo(lambda: _WATCHER.forget(name, hook))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _run_hook(hook: Callable[[Any], object], module: ModuleType) -> None:
    try:
        hook(module)
    except Exception:
        log_fault(f"hooking {module.__name__}")


class _ImportWatcher:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[Any], object]]] = {}

    def forget(self, name: str, hook: Callable[[Any], object]) -> None:
        if hook in self.hooks.get(name, ()):
            self.hooks[name].remove(hook)
        if not any(self.hooks.values()) and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.hooks.get(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _WatchedLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _WatchedLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in _WATCHER.hooks.pop(self._spec.name, []):
            _run_hook(hook, module)


_WATCHER = _ImportWatcher()
