"""The origin: a notebook, as the process that sends its tasks knows it.

In the kernel, `notebook/` tells the origin what the cells have defined, imported, reset and set up, and each snapshot
is built from it. A worker that starts workers of its own has an origin too, which stands for its replica.
"""

from __future__ import annotations

import ast
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_code, is_instance, is_lazy_import, is_plain_data
from nbsafe.definitions.registry import Definition, Owner, Receiver
from nbsafe.hooks.weak import WeakKeys
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.records import DEFINITION, GLOBAL, SLOT, serial_in
from nbsafe.snapshot.sending.imported import Imports, cannot_travel

_FROM_THE_SHELL = frozenset({"exit", "get_ipython", "open", "quit"})


class Origin(Owner):
    """All that a snapshot needs to know about one notebook, beside its namespace and definitions.

    Most of it is written by `notebook/` as cells run. Whoever changes something that a snapshot depends on must raise
    `revision`, unless its `Watch` sees that change by itself. Otherwise an earlier snapshot is handed out again.
    """

    def __init__(self, namespace: dict[str, Any], session: str = "") -> None:
        super().__init__(session or os.urandom(8).hex(), namespace)
        self.serials = itertools.count(1)  # numbers each run of a statement
        self.revision = 0  # goes up with anything that a snapshot depends on, other than the namespace and its objects

        # What goes with every task.
        self.setups = Setups(namespace)
        self.everywhere: dict[str, Definition] = {}  # the statements that registered something with a library
        self.residents: WeakKeys[Any] = WeakKeys()  # by pool: a `residents.Residents`

        # What the cells have done.
        self.imports = Imports()
        self.import_statements: dict[str, str] = {}  # by the name that each binds
        self.shell_values: dict[str, object] = {}  # what IPython bound
        self.lists_subclasses = False  # some cell mentions `__subclasses__`
        self.names_in_queries: set[str] = set()  # of all those that the cells spell out
        self.names_in_formulas: set[str] = set()
        self.running_cell: ast.AST | None = None
        self.directories: dict[str, None] = {}  # that the kernel has been in
        self.resets: dict[str, int] = {}  # how often each value was reset, by its node's key
        self.rebindings: dict[str, int] = {}  # the same, counting only `name = ...` and `del name`
        self.before_snapshot: Callable[[], None] = lambda: None  # brings those two up to date

        # What has been sent.
        self.read_keys: set[str] = set()  # that any snapshot has held
        self.kept: dict[int, Any] = {}  # by process: a `snapshots.Kept`

        self.first_directory = self.note_directory() or ""
        self.notebook = hashlib.sha256(self.notebook_path().encode(errors="replace")).hexdigest()[:16]

    def notebook_path(self) -> str:
        """The notebook's file as VS Code or Jupyter names it; or else the folder in which the kernel started."""
        named = self.namespace.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME") or ""
        return os.path.join(self.first_directory, str(named))

    def for_every_task(self, *, is_local: bool | None) -> list[Definition]:
        """The definitions that go along though no task names them. `is_local` is None if the reader is no worker."""
        pools = [each.definitions for _, each in self.residents.items() if each.is_local is is_local]
        return [*self.setups, *self.everywhere.values(), *(each for pool in pools for each in pool.values())]

    def is_own_in_workers(self, name: str) -> bool:
        """Whether the global's value is not sent, since workers make their own or must do without."""
        is_lazy = self.lazy_import(name, self.namespace.get(name)) is not None
        return is_lazy or self.is_shells(name) or self.setups.owns(name)

    def is_shells(self, name: str) -> bool:
        """Whether IPython bound it, in place of a built-in name or of nothing."""
        return name in _FROM_THE_SHELL and self.shell_values.get(name) is self.namespace.get(name, ABSENT)

    def lazy_import(self, name: str, value: object) -> tuple[Any, ...] | None:
        """For a `lazy import` that the kernel has not used yet: a function, and the arguments with which it repeats it.

        The object that such a statement binds does not say what it stands for, and cannot be pickled. Loading the
        module here instead would slow the kernel down, or fail for an optional library that no task ever uses.
        """
        if not is_lazy_import(value) or name not in self.import_statements:
            return None
        source = f"lazy {self.import_statements[name]}"
        return eval, "exec(source, bound) or bound[name]", {"source": source, "name": name, "bound": {}}

    def count_reset(self, name: str, *attributes: str, is_rebinding: bool = False) -> None:
        """Notes that a statement rebound or emptied a global, or the attribute of it that `attributes` lead to.

        Even if nothing changed in the kernel, workers must drop their writes:

            count = 0
            pool.map(bump, items)    # each worker adds to its own `count`
            count = 0                # the same object as before, so only this note tells the workers

        The number of resets is part of a value's version. `f.cache_clear()` is counted in the record of `f` instead.
        """
        value = self.namespace.get(name)
        definition = registry.definition_of(value)
        if is_instance(value, ModuleType) and not is_rebinding:
            return  # as in `os.environ["A"] = "1"`: workers have their own module, which this could not reset
        if definition is None or definition.record is None or not attributes:
            key = GLOBAL + name
        elif attributes[-1] == "cache_clear":
            definition.record.clearings += 1
            self.revision += 1
            # A hand-written memoizer keeps its results in a closure.
            for key in list(self.read_keys):
                if key.startswith(f"{SLOT}{definition.recipe.serial}.__closure__"):
                    self.resets[key] = self.resets.get(key, 0) + 1
            return
        else:
            key = f"{SLOT}{definition.recipe.serial}.{attributes[0]}"
        self.resets[key] = self.resets.get(key, 0) + 1
        if is_rebinding:
            self.rebindings[key] = self.rebindings.get(key, 0) + 1
        if key in self.read_keys:  # a loop may reset variables of its own between every two calls
            self.revision += 1

    def import_source(self, name: str, value: object) -> tuple[str, str] | None:
        """The module and attribute that the name was imported from, if it still has that value."""
        sources = [self.imports.names[name]] if name in self.imports.names else []
        for module, attribute in [*sources, *((module, name) for module in self.imports.stars)]:
            if getattr(sys.modules.get(module), "__dict__", {}).get(attribute, ABSENT) is value:
                return module, attribute
        return None

    def is_imported(self, name: str, value: object) -> bool:
        return is_instance(value, ModuleType) or self.import_source(name, value) is not None

    def note_directory(self) -> str | None:
        """The working directory, which is added to `directories`. None if it has been deleted."""
        try:
            directory = os.getcwd()
        except OSError:
            return None
        self.directories[directory] = None
        return directory

    def forget_cells(self) -> None:
        """For `%reset`."""
        self.setups = Setups(self.namespace)
        self.portable_names.clear()


class Resource(NamedTuple):
    """A connection or the like, which cannot travel and which a set-up cell makes in each worker."""

    setup: Definition
    name: str

    def stand_in(self, notes: Any) -> OnLoad:
        """What goes in its place inside another value, such as `repository.connection`."""
        return OnLoad(loading.find_bound_by_needed, notes.position_of(self.setup), self.name)


class Setups:
    """The set-up cells that are in force, which every worker runs before its first task, and the names that they bound.

    A worker has its own value for each such name, so it is not sent. That ends when the notebook binds the name again.
    Iterating gives each cell's definition, in the order in which they ran.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._cell_ids: dict[Definition, str | None] = {}
        self._values: dict[str, object] = {}  # what they bound each name to in the kernel
        self._resources: dict[str, Resource] = {}  # those among the values that cannot travel

    def __iter__(self) -> Iterator[Definition]:
        return iter(list(self._cell_ids))

    def add(self, setup: Definition, cell_id: str | None) -> None:
        """Add one, in place of an earlier run with the same id or, where there are no ids, with the same text."""
        for old, old_id in list(self._cell_ids.items()):
            is_same = (old_id == cell_id) if cell_id and old_id else (old.source.strip() == setup.source.strip())
            if is_same:
                self.withdraw(old)
        self._cell_ids[setup] = cell_id
        for name in setup.recipe.binds:
            self.release(name)
            value = self._values[name] = self._namespace[name]
            if not (is_code(value) or is_plain_data(value)) and cannot_travel(value, setup.owner.session):
                self._resources[name] = Resource(setup, name)

    def of_cell(self, cell_id: str | None) -> Definition | None:
        """The run of that cell which workers repeat, if any."""
        return next((setup for setup, its_id in self._cell_ids.items() if cell_id and its_id == cell_id), None)

    def remove_cell(self, cell_id: str | None) -> None:
        if setup := self.of_cell(cell_id):
            self.withdraw(setup)

    def withdraw(self, setup: Definition) -> None:
        """New workers will not run it, and the names that it bound travel as any others."""
        del self._cell_ids[setup]
        for name in set(setup.recipe.binds).difference(*(other.recipe.binds for other in self)):
            self.release(name)
        self._resources = {name: each for name, each in self._resources.items() if each.setup is not setup}

    def owns(self, name: str) -> bool:
        """Whether one of them bound the name, and the notebook has not bound it again since."""
        return name in self._values and self._values[name] is self._namespace.get(name, ABSENT)

    def release(self, name: str) -> None:
        """Have the name travel from now on, even if it goes back to its first value, since workers lose their own."""
        self._values.pop(name, None)
        self._resources.pop(name, None)

    def release_rebound(self) -> None:
        """After each cell: release each name that the notebook has bound again or deleted."""
        for name in [name for name in self._values if not self.owns(name)]:
            self.release(name)

    def resources(self) -> dict[int, Resource]:
        """The values that cannot travel, by the id of the kernel's own."""
        return {id(self._values[name]): each for name, each in self._resources.items() if self.owns(name)}


class WorkersOrigin(Origin):
    """A replica, as the origin of what its process sends onward."""

    def __init__(self, replica: Receiver) -> None:
        super().__init__(replica.namespace, replica.session)
        self._replica, self.notebook, self.fallback = replica, replica.notebook, replica.fallback
        inherited = registry.origins.get(replica.session)
        if isinstance(inherited, Origin) and inherited.namespace is replica.namespace:
            self.imports, self.shell_values = inherited.imports, inherited.shell_values
            self.import_statements = inherited.import_statements

    def for_every_task(self, *, is_local: bool | None) -> list[Definition]:
        """The definitions that the kernel sends with every task. They go on to this worker's own workers."""
        keys = [key for key in self._replica.always if key.startswith(DEFINITION)]
        return list(filter(None, (self._replica.definitions.get(serial_in(key)) for key in keys)))

    def is_own_in_workers(self, name: str) -> bool:
        """A name that a set-up cell bound is not sent on either, unless the kernel has sent a value for it."""
        is_setups = any(name in definition.recipe.binds for definition in self.for_every_task(is_local=None))
        return super().is_own_in_workers(name) or (is_setups and not self._replica.has_received(GLOBAL + name))


def origin_for(owner: Owner) -> Origin:
    """The origin from which this process sends that notebook's definitions.

    A forked process has its parent's origin and, once it has had a task, a replica that is more up to date.
    """
    if isinstance(owner, Origin) and (registry.kernel_of(owner.session) or owner.session not in registry.replicas):
        return owner
    replica = owner if isinstance(owner, Receiver) else registry.replicas[owner.session]
    origin: Origin = replica.origin or WorkersOrigin(replica)
    replica.origin = origin
    return origin


def kernels() -> list[Origin]:
    """The notebooks of which this process is the kernel."""
    return [each for each in registry.kernels() if isinstance(each, Origin)]
