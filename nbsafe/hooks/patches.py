"""Changes to other libraries: made when the user imports the library, and undone as a set.

    patches = Patches()
    patches.when_imported("numba", hook)            # hook(numba) runs now, or once the user imports it
    patches.set_attribute(shell, "reset", reset)
    patches.undo()                                  # both are taken back

The kernel has one `Patches` for each `%load_ext`, which `%unload_ext` undoes. A worker has its own. To wrap a library's
function, an adapter uses `Hooks.around` in `libraries/hooks.py`, which is built on this.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, MutableMapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import PROCESS, Action, ForkHook, InheritedState

_UNSET: Any = object()


class Patches:
    """Makes changes, and remembers how to take each one back."""

    def __init__(self) -> None:
        self._undo: list[Action] = []

    def on_undo(self, action: Action) -> None:
        self._undo.append(action)

    def set_attribute(self, owner: Any, name: str, value: object) -> None:
        """Sets an attribute of a module, class or instance. It need not exist yet."""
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
        """Sets an entry of someone's table. Undoing leaves it alone if it has been replaced since."""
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
        """Puts an item in someone's list, such as a list of callbacks."""
        items.insert(0 if first else len(items), item)
        self.on_undo(lambda: items.remove(item) if item in items else None)

    def at_fork(self, *, before: Action | None = None, in_child: Action | None = None) -> None:
        """Like `os.register_at_fork`, but it can be undone. See `ForkHook` for what the actions must not do."""
        self.add(PROCESS.fork_hooks, ForkHook(before, in_child))

    def at_exit(self, action: Action) -> None:
        atexit.register(action)
        self.on_undo(lambda: atexit.unregister(action))

    def when_imported(self, name: str, hook: Callable[[Any], object]) -> None:
        """Calls `hook(module)` now if the module is loaded, or else right after its import. Never imports it."""
        if sys.modules.get(name) is not None:
            _run_hook(hook, sys.modules[name])
            return
        watcher = _ImportWatcher.here()
        if watcher not in sys.meta_path:
            sys.meta_path.insert(0, watcher)
        watcher.hooks.setdefault(name, []).append(hook)
        self.on_undo(lambda: watcher.forget(name, hook))

    def undo(self) -> None:
        """Takes every change back, the latest first."""
        while self._undo:
            self._undo.pop()()


def _run_hook(hook: Callable[[Any], object], module: ModuleType) -> None:
    with surviving(f"hooking {module.__name__}"):
        hook(module)


class _ImportWatcher(InheritedState):
    """Runs hooks right after a module's import, for which Python has no event.

    It is a finder at the front of `sys.meta_path`. For a module that a hook waits for, it lets the other finders find
    the module, and wraps the loader that they give. It has no part in any other import.
    """

    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[Any], object]]] = {}

    def forget(self, name: str, hook: Callable[[Any], object]) -> None:
        """Drops a hook that has not run. The watcher leaves `sys.meta_path` if no other is waiting."""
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
    """Runs a module with its real loader, and then the hooks that wait for it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # the module never sees this wrapper
        self._loader.exec_module(module)
        for hook in _ImportWatcher.here().hooks.pop(self._spec.name, []):
            _run_hook(hook, module)
