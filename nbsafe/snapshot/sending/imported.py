"""What the notebook imported. A worker imports it too, and is sent what the kernel has changed in its containers."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping, MutableMapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable, is_instance, own_variables
from nbsafe.hooks.patches import Patches
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.records import IMPORTED

if TYPE_CHECKING:  # `%load_ext` imports this file, and does not need the picklers
    from nbsafe.snapshot.pickling.contents import Contents
    from nbsafe.snapshot.pickling.states import Reader

_CONTAINERS = (
    dict,
    list,
    set,
    collections.defaultdict,
    collections.OrderedDict,
    collections.Counter,
    collections.deque,
)


def is_container(obj: object) -> bool:
    """Whether all of its state is entries that can be set one by one: items, or a plain instance's attributes."""
    kind = type(obj)
    if kind in _CONTAINERS:
        return True
    if kind in ATOMS or callable(obj) or is_instance(obj, ModuleType | MutableMapping) or not own_variables(obj):
        return False
    from nbsafe.snapshot.pickling.layouts import layout_of

    return is_importable(kind) and layout_of(kind) == (None, True, ())


def is_local_module(name: str) -> bool:
    """As opposed to one that is installed."""
    file = getattr(sys.modules.get(name), "__file__", None)
    is_installed = name in sys.stdlib_module_names or "site-packages" in str(file) or "dist-packages" in str(file)
    return bool(file) and not is_installed and name != "nbsafe"


def entries_of(container: Any) -> dict[Any, Any] | list[Any]:
    if type(container) in _CONTAINERS:
        return dict(container) if isinstance(container, dict) else list(container)
    return dict(own_variables(container))


class Container:
    """A module's dict, list, set or plain instance. `at_import` are its entries before the notebook had it."""

    def __init__(self, module: str, path: str, obj: Any, at_import: Any = None, *, new_alone: bool = False) -> None:
        self.module, self.path, self.obj = module, path, obj
        self.key = f"{IMPORTED}{module}:{path}"
        self.contents: Contents | None = None
        self._at_import, self._new_alone = at_import, new_alone
        self._touched: set[Any] = set()  # from then on, so that a change can be taken back
        self._had: set[Any] = set()  # without `at_import`: the keys that a worker may have, and must lose
        self._changes: list[Any] = []
        self.note_keys()

    def note_keys(self) -> None:
        """Call this whenever a worker may get the container as it is now, as by a fork."""
        if self._at_import is None and (isinstance(self.obj, dict) or type(self.obj) not in _CONTAINERS):
            known = len(self._had)
            self._had.update(entries_of(self.obj))
            self.contents = self.contents if len(self._had) == known else None  # its changes lack the new keys

    def had_at_import(self, entry: object) -> bool:
        """Under each of its keys. If so, and it cannot travel, it is left out, and a worker uses its own."""
        before, entries = self._at_import, entries_of(self.obj)
        if not isinstance(before, dict) or not isinstance(entries, dict):
            return False
        keys = [key for key, each in entries.items() if each is entry]
        return bool(keys) and all(before.get(key, ABSENT) is entry and key not in self._touched for key in keys)

    def stand_in(self, notes: object) -> OnLoad:
        from nbsafe.snapshot.pickling.loading import import_container

        return OnLoad(import_container, self.module, self.path, type(self.obj))

    def changes(self, reader: Reader) -> list[Any]:
        """What `receiving.imported.apply` takes. It is the same object for as long as the container is unchanged."""
        from nbsafe.snapshot.pickling.contents import Walk

        if self.contents is None or not self.contents.is_current(reader):
            walk = Walk([self.obj], reader)
            self.contents = walk.contents()
            entries: Any = entries_of(self.obj)
            if isinstance(entries, dict):
                changes = self._changed_entries(entries, reader, has_errors=bool(walk.errors))
            else:
                changes = [self._changed_items(entries, bool(walk.errors)), None]
            self._changes = [self.module, self.path, type(self.obj), *changes]
        return self._changes

    def _changed_entries(self, entries: dict[Any, Any], reader: Reader, *, has_errors: bool) -> list[Any]:
        from nbsafe.snapshot.pickling.contents import Walk, is_walked

        def can_travel(obj: object) -> bool:
            return type(obj) in ATOMS or not (is_walked(obj, reader) and Walk([obj], reader).errors)

        before: Mapping[Any, Any] | None = self._at_import
        if before is not None:
            self._touched.update(
                key for key in {**before, **entries} if before.get(key, ABSENT) is not entries.get(key, ABSENT)
            )
        sent = {}
        for key, value in entries.items():
            may_differ = before is None or (type(value) not in ATOMS and not self._new_alone)
            if key in self._touched or (may_differ and (not has_errors or can_travel(value))):
                sent[key] = value
        if before is not None:
            return [sent, list(filter(can_travel, self._touched - entries.keys()))]
        self._had.update(entries)
        return [sent, list(filter(can_travel, self._had - entries.keys())), list(entries.keys() - sent.keys())]

    def _changed_items(self, items: list[Any], cannot_travel: bool) -> list[Any] | None:
        before = self._at_import
        if before is not None and list(map(id, before)) != list(map(id, items)):
            self._touched.add(None)
        is_as_imported = before is not None and ATOMS.issuperset(map(type, items))
        return items if self._touched or not (is_as_imported or cannot_travel) else None


class Imports:
    def __init__(self) -> None:
        self.names: dict[str, tuple[str, str]] = {}  # where `from ... import` took each from
        self.bound: set[str] = set()  # by any import statement
        self.stars: list[str] = []
        self.submodules: set[str] = set()  # named by an `import a.b`
        self.containers: dict[int, Container] = {}
        self.kept: dict[str, Container] = {}  # in which a library keeps a definition; they go with every task
        self.with_package: dict[str, dict[str, Any]] = {}  # containers and definitions, for tasks that use a package
        self.patches = Patches()
        self._modules: set[str] = set()

    def expect(self, module: str) -> None:
        """A cell is about to import this module, or did so before nbsafe was loaded."""
        if module not in self._modules and module not in ("__main__", "builtins", "sys"):
            self._modules.add(module)
            is_untouched = module not in sys.modules
            self.patches.when_imported(module, lambda found: self._note_containers(module, found, is_untouched))

    def _note_containers(self, name: str, module: ModuleType, is_untouched: bool) -> None:
        for attribute, value in list(vars(module).items()):
            if not attribute.startswith("__") and id(value) not in self.containers and is_container(value):
                self.containers[id(value)] = Container(
                    name, attribute, value, entries_of(value) if is_untouched else None
                )

    def keep(self, module: str, path: str, obj: object, before: Any, package: str | None) -> None:
        """A call has put a definition into this container, whose entries were `before`."""
        if id(obj) not in self.containers:
            self.containers[id(obj)] = Container(module, path, obj, before, new_alone=True)
        table = self.kept if package is None else self.with_package.setdefault(package, {})
        table[self.containers[id(obj)].key] = self.containers[id(obj)]

    def current_containers(self) -> dict[int, Container]:
        """Without those that a reload, or the module's own code, has replaced."""
        for identity, container in list(self.containers.items()):
            found: Any = sys.modules.get(container.module)
            for step in container.path.split("."):
                found = own_variables(found).get(step)
            if found is not container.obj:
                self.containers.pop(identity, None)
                for table in (self.kept, *self.with_package.values()):
                    table.pop(container.key, None)
        return dict(self.containers)

    def source_of(self, name: str, value: object) -> tuple[str, str] | None:
        sources = [self.names[name]] if name in self.names else []
        for module, attribute in [*sources, *((module, name) for module in self.stars)]:
            if getattr(sys.modules.get(module), "__dict__", {}).get(attribute, ABSENT) is value:
                return module, attribute
        return None
