"""The notebook, as the transport knows it in the kernel."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import entry_points
from nbsafe.runtime.stack import channel
from nbsafe.sending import saving, submission
from nbsafe.sending.costs import Costs
from nbsafe.sending.setups import Setups
from nbsafe.sending.snapshot import Capture
from nbsafe.sending.versions import Versions
from nbsafe.storage import spool
from nbsafe.wire.payload import Payload
from nbsafe.wire.records import GLOBAL, PLAIN, SLOT, Node

_FROM_THE_SHELL = frozenset({"exit", "get_ipython", "open", "quit"})


class Origin:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.session = os.urandom(8).hex()
        self.pid = os.getpid()
        self.serials = itertools.count(1)
        self.definitions: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
        self.everywhere: dict[str, Definition] = {}  # registered with a library, so they go with every task
        # By pool: its route, and the definitions whose objects stay in its workers.
        self.residents: weakref.WeakKeyDictionary[object, tuple[str, weakref.WeakSet[Definition]]] = (
            weakref.WeakKeyDictionary()
        )
        self.setups = Setups(namespace)
        self.shell_values: dict[str, object] = {}  # what IPython bound
        self.portable_names: set[str] = set()  # last bound by a portable cell
        self.lists_subclasses = False  # some cell mentions `__subclasses__`
        self.imported: dict[str, tuple[str, str]] = {}  # name: where `from ... import` took it from
        self.star_imports: list[str] = []
        self.submodules: set[str] = set()  # named by an `import a.b`
        self.directories: dict[str, None] = {}  # that the kernel has been in
        self.versions = Versions()
        self.costs = Costs()
        self.large_names: set[str] = set()  # that workers may hold a copy of
        self.before_capture: Callable[[], None] = lambda: None
        self.at_fork: dict[str, Node] = {}
        self._on_queues: deque[Payload] = deque(maxlen=16)  # there is no telling when a message has been read
        self.note_directory()
        registry.namespace_owners[id(namespace)] = self
        entry_points.origins[self.session] = self

    def cargo_for(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> tuple[Any, ...] | None:
        if os.getpid() != self.pid:
            replica = entry_points.replicas.get(self.session)
            if replica is not None and all(key in replica.table for key in roots):
                return replica.cargo_for(roots, namespace)
            if channel() is not None:
                return None
        elif (current := submission.current()) is not None:
            return current.cargo_for(self, roots)
        capture = self.capture(PLAIN)
        capture.is_local = channel() == "message"
        cargo = capture.cargo(roots)
        self._on_queues += [payload for payload in cargo[2] if payload.path and payload not in self._on_queues]
        saving.mention_if_saved(capture, roots)
        return cargo

    def capture(self, route: str) -> Capture:
        self.before_capture()
        return Capture(self, route)

    def is_own_in_workers(self, name: str) -> bool:
        """A set-up cell or IPython bound it, so it is not sent."""
        is_shells = name in _FROM_THE_SHELL and self.shell_values.get(name) is self.namespace.get(name, ABSENT)
        return is_shells or self.setups.owns(name)

    def count_reset(self, name: str, *attributes: str) -> None:
        """The kernel rebound or emptied this. Even if that changed nothing, a worker must drop what it put there."""
        definition = registry.definition_of(self.namespace.get(name))
        if definition is None or definition.record is None or not attributes:
            self.versions.count_rebinding(GLOBAL + name)
        elif attributes[-1] == "cache_clear":
            definition.record.clearings += 1
        else:
            definition.record.versions.count_rebinding(f"{SLOT}{definition.recipe.serial}.{attributes[0]}")

    def is_bound_by_portable_code(self, obj: object) -> bool:
        return any(self.namespace.get(name) is obj for name in list(self.portable_names))

    def import_source(self, name: str, value: object) -> tuple[str, str] | None:
        sources = [self.imported[name]] if name in self.imported else []
        for module, attribute in [*sources, *((module, name) for module in self.star_imports)]:
            if getattr(sys.modules.get(module), "__dict__", {}).get(attribute, ABSENT) is value:
                return module, attribute
        return None

    def is_imported(self, name: str, value: object) -> bool:
        return isinstance(value, ModuleType) or self.import_source(name, value) is not None

    def note_directory(self) -> str | None:
        with contextlib.suppress(OSError):
            directory = os.getcwd()
            self.directories[directory] = None
            return directory
        return None

    def tidy(self) -> None:
        """Lets go of values that the notebook no longer has."""
        self.note_directory()
        for key, version in list(self.versions.latest.items()):
            if key.startswith(GLOBAL) and not version.is_of(self.namespace.get(key[len(GLOBAL) :], ABSENT)):
                self.versions.latest[key] = self.versions.observe(key, ABSENT, None)
        self.setups.release_rebound()
        self.costs.start_cell()
        spool.sweep()

    def forget_cells(self) -> None:
        self.setups.clear()
        self.portable_names.clear()
        self.tidy()
