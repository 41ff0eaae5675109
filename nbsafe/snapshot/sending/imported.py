"""What the notebook has imported, in the kernel. A worker imports it too, rather than getting a copy.

    from settings import RATES
    RATES["vat"] = 0.25

A copy of `RATES` would not be the dict that the functions in `settings` read. So a module's own dicts, lists, sets and
plain instances are noted as it is imported, and a snapshot holds only the changes that the kernel has made to them.
`receiving/imported.py` applies those to the worker's own.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, MutableMapping
from types import ModuleType
from typing import Any

from nbsafe.definitions.parts import ABSENT, ATOMS, is_importable, is_instance, own_variables
from nbsafe.hooks.patches import Patches
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.layouts import Layout, layout_of
from nbsafe.snapshot.records import IMPORTED, PLAIN

_CONTAINERS = (dict, list, set, defaultdict, OrderedDict, Counter, deque)
_LONGEST_TRIAL = 200_000  # references that are followed to learn whether an object can be pickled


def cannot_travel(value: object, session: str) -> bool:
    """Whether some part of a value cannot be pickled, as far as a walk of limited length shows."""
    from nbsafe.snapshot.pickling import contents, states  # `%load_ext` imports this file, and needs no pickler

    reader = states.Reader(session, PLAIN)
    return contents.is_walked(value, reader) and bool(contents.Walk([value], reader, limit=_LONGEST_TRIAL).errors)


def is_container(obj: object) -> bool:
    """Whether all of its state is entries that can be set one by one: items, or a plain instance's attributes."""
    kind = type(obj)
    if kind in _CONTAINERS:
        return True
    if kind in ATOMS or callable(obj) or is_instance(obj, ModuleType | MutableMapping) or not own_variables(obj):
        return False
    return is_importable(kind) and layout_of(kind) == Layout(container=None, has_variables=True, slots=())


def is_local_module(name: str) -> bool:
    """Whether it is one of the user's own, as opposed to one that is installed."""
    file, package = getattr(sys.modules.get(name), "__file__", None), name.partition(".")[0]
    is_installed = package in sys.stdlib_module_names or "site-packages" in str(file) or "dist-packages" in str(file)
    return bool(file) and not is_installed and package != "nbsafe"


def entries_of(container: Any) -> dict[Any, Any] | list[Any]:
    """Return a shallow copy of its items, or of its attributes."""
    if type(container) in _CONTAINERS:
        return dict(container) if isinstance(container, dict) else list(container)
    return dict(own_variables(container))


class Container:
    """A module's dict, list, set or plain instance, which is `module.path`.

    `at_import` are its entries before the notebook had it, or None if it was imported before nbsafe was loaded. With
    `new_alone`, an entry that it had then is never sent, even though it may have changed inside.
    """

    def __init__(self, module: str, path: str, obj: Any, at_import: Any = None, *, new_alone: bool = False) -> None:
        self.module, self.path, self.obj = module, path, obj
        self.key = f"{IMPORTED}{module}:{path}"
        self._sent: tuple[list[Any], Any] | None = None  # the result of `changes`
        self._at_import, self._new_alone = at_import, new_alone
        # The keys that have ever differed, so that a change can be taken back. Without `at_import`, any key may have.
        self._touched: set[Any] = set()
        self.note_keys()

    def note_keys(self) -> None:
        """Call this whenever a worker may get the container as it is now, as by a fork. It may have to lose a key."""
        is_keyed = isinstance(self.obj, dict) or type(self.obj) not in _CONTAINERS
        if self._at_import is None and is_keyed and not self._touched.issuperset(entries := entries_of(self.obj)):
            self._touched.update(entries)
            self._sent = None

    def had_at_import(self, entry: object) -> bool:
        """Whether it has always held this entry. If that cannot travel it is left out, and a worker uses its own."""
        before, entries = self._at_import, entries_of(self.obj)
        if not isinstance(before, dict) or not isinstance(entries, dict):
            return False
        keys = [key for key, each in entries.items() if each is entry]
        return bool(keys) and all(before.get(key, ABSENT) is entry and key not in self._touched for key in keys)

    def stand_in(self, notes: object) -> OnLoad:
        """Return what a value's pickle holds in its place."""
        return OnLoad(loading.import_container, self.module, self.path, type(self.obj))

    def changes(self, reader: Any) -> tuple[list[Any], Any]:
        """Return the arguments of `receiving.imported.apply`, and the `Contents` that they were worked out from.

        Both are the same objects for as long as the container is unchanged.
        """
        from nbsafe.snapshot.pickling.contents import Walk

        if self._sent is None or not self._sent[1].is_current(reader):
            self.note_keys()
            walk = Walk([self.obj], reader)
            contents, entries = walk.contents(), entries_of(self.obj)
            if isinstance(entries, dict):
                changes = self._changed_entries(entries, reader.session, has_errors=bool(walk.errors))
            else:
                changes = [self._changed_items(entries, has_errors=bool(walk.errors)), None]
            self._sent = [self.module, self.path, type(self.obj), *changes], contents
        return self._sent

    def forget_if_changed(self) -> bool:
        """Let go of what was last sent if the container may have dropped some of it. Return whether it has."""
        has_changed = self._sent is not None and not self._sent[1].has_same_references()
        if has_changed:
            self._sent = None
        return has_changed

    def _changed_entries(self, entries: dict[Any, Any], session: str, *, has_errors: bool) -> list[Any]:
        """Return the entries to set, the keys to remove and, without `at_import`, the keys that were left out."""
        before, sent = self._at_import, {}
        if before is not None:
            keys = {**before, **entries}
            self._touched.update(key for key in keys if before.get(key, ABSENT) is not entries.get(key, ABSENT))
        # An entry goes if the notebook has set it. So does one that may have changed inside, provided that it can be
        # pickled. A number or string that is as it was at the import stays behind: the worker's import gives it.
        for key, value in entries.items():
            was_set = before is not None and key in self._touched
            may_differ = before is None or (type(value) not in ATOMS and not self._new_alone)
            if was_set or (may_differ and not (has_errors and cannot_travel(value, session))):
                sent[key] = value
        removed = [key for key in self._touched - entries.keys() if not cannot_travel(key, session)]
        return [sent, removed, list(entries.keys() - sent.keys()) if before is None else None]

    def _changed_items(self, items: list[Any], *, has_errors: bool) -> list[Any] | None:
        """Return all the items of a list or set, or None if a worker should keep its own."""
        before = self._at_import
        if before is not None and list(map(id, before)) != list(map(id, items)):
            self._touched.add(None)  # it has no keys, so it counts as a whole
        is_as_imported = before is not None and ATOMS.issuperset(map(type, items))
        return items if self._touched or not (is_as_imported or has_errors) else None


class Imports:
    """What one notebook's import statements have done."""

    def __init__(self) -> None:
        self.names: dict[str, tuple[str, str]] = {}  # the module and attribute that `from ... import` took each from
        self.bound: set[str] = set()  # by any import statement
        self.stars: list[str] = []  # the modules of `from ... import *`
        self.submodules: set[str] = set()  # named by an `import a.b`
        self.containers: dict[int, Container] = {}  # by the id of their objects
        self.kept: dict[str, Container] = {}  # in which a library keeps a definition; they go with every task
        self.with_package: dict[str, dict[str, Any]] = {}  # containers and definitions, for tasks that use a package
        self.patches = Patches()
        self._modules: set[str] = set()

    def expect(self, module: str) -> None:
        """Note a module's containers once it is there. A cell is about to import it, or did so before `%load_ext`."""
        if module not in self._modules and module not in ("__main__", "builtins", "sys"):
            self._modules.add(module)
            is_untouched = module not in sys.modules
            self.patches.when_imported(module, lambda found: self._note_containers(module, found, is_untouched))

    def _note_containers(self, name: str, module: ModuleType, is_untouched: bool) -> None:
        """Note each container among a module's variables.

        `is_untouched` says that the module has only just been imported, so that its entries are those of a worker's.
        """
        for attribute, value in list(vars(module).items()):
            if not attribute.startswith("__") and id(value) not in self.containers and is_container(value):
                at_import = entries_of(value) if is_untouched else None
                self.containers[id(value)] = Container(name, attribute, value, at_import)

    def keep(self, module: str, path: str, obj: object, before: Any, package: str | None) -> None:
        """Note that a call has put a definition into this container, whose entries were `before`.

        It will go with each task that uses `package`, or with every task if that is None.
        """
        if id(obj) not in self.containers:
            self.containers[id(obj)] = Container(module, path, obj, before, new_alone=True)
        table = self.kept if package is None else self.with_package.setdefault(package, {})
        table[self.containers[id(obj)].key] = self.containers[id(obj)]

    def current_containers(self) -> dict[int, Container]:
        """Return the containers, without those that a reload, or the module's own code, has replaced."""
        for identity, container in list(self.containers.items()):
            found: Any = sys.modules.get(container.module)
            for step in container.path.split("."):
                found = own_variables(found).get(step)
            if found is not container.obj:
                self.containers.pop(identity, None)
                for table in (self.kept, *self.with_package.values()):
                    table.pop(container.key, None)
        return dict(self.containers)

    def kept_by(self, modules: Iterable[str]) -> list[Any]:
        """Return what decorators have registered with these modules' packages. See `recording/kept_entries.py`."""
        used = {module.partition(".")[0] for module in modules}
        if self.with_package and any(map(is_local_module, used)):  # one of the user's own modules may use any other
            used.update(filter(is_local_module, self.with_package))
        return [root for package, roots in self.with_package.items() if package in used for root in roots.values()]
