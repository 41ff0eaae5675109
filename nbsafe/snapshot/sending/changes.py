"""What the sender remembers between snapshots, so that a call pays only for what has changed since the last.

Each call asks two questions, and this file has a class for each:

    Has anything changed?    A `Watch` holds all that one snapshot was made from. If nothing has, that serves again.
    If so, what?             `Versions` has the last state of each value. A worker loads only those that are new.

Both compare by identity. A change inside a value is seen by its group; see `groups.py`.
"""

from __future__ import annotations

import abc
import builtins
import gc
import sys
import time
import weakref
from collections.abc import Callable, Container, Mapping
from itertools import repeat
from operator import is_
from types import FunctionType, MappingProxyType
from typing import Any

from nbsafe.definitions.parts import ABSENT, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.snapshot.pickling.contents import Contents, References
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import GLOBAL, SlotAddress
from nbsafe.snapshot.sending.groups import ChangeCheck, Group, Groups
from nbsafe.snapshot.sending.origin import Origin

_SHARE_OF_TIME = 0.02  # the most that looking for dropped data may take


class Watch:
    """All that one snapshot was made from, as it was then.

    Building a snapshot runs Python code for each definition and global, and a loop of `submit` would pay that for every
    task. So the builder notes here all that it reads, in flat lists that a few calls to C can compare.

    Add each thing before reading it. Then a change that another thread makes in between is seen the next time.
    """

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.groups: list[Group] = []
        self.contents: list[Contents] = []  # of objects that are in no group, such as a definition's inputs
        self._process = self._read_process()
        self._can_tell = True
        self._globals: dict[str, object] = {}
        self._references = References()  # of functions, their closures' cells, and tables such as a class's `__dict__`
        self._subclasses: list[tuple[type, list[type]]] = []

    def _read_process(self) -> tuple[object, ...]:
        """Return the state outside the namespace on which a snapshot depends, to be compared with `==`.

        A new module may be a submodule that a task needs, and the token changes at each `ABC.register`.
        """
        return self.origin.revision, len(sys.modules), abc.get_cache_token(), self.origin.note_directory(), *sys.path

    def read_global(self, name: str) -> object:
        """Return a global, or ABSENT, and watch it."""
        otherwise = ABSENT if hasattr(builtins, name) else self.origin.fallback.get(name, ABSENT)
        return self._globals.setdefault(name, self.origin.namespace.get(name, otherwise))

    def add_table(self, table: Mapping[Any, Any]) -> None:
        """Watch the entries of a dict, or of a class's read-only view of one."""
        [entries] = gc.get_referents(table) if type(table) is MappingProxyType else [table]
        if type(entries) is dict:
            self._references.add_containers([entries], are_dicts=True)
        else:
            self._can_tell = False  # it may keep them anywhere, so each call builds a new snapshot

    def add_definition(self, definition: Definition) -> None:
        """Watch a definition's name, all that the notebook can assign to in it, and for new subclasses of it."""
        self.read_global(definition.name)
        for part in definition.parts.values():
            self.add_table(variables := own_variables(part))
            if type(part) is FunctionType:
                implementations = variables.get("registry") if "dispatch" in variables else None  # `singledispatch`
                for table in filter(None, [part.__kwdefaults__, implementations]):
                    self.add_table(table)
                self._references.add([part, *(part.__closure__ or ())])
        if isinstance(definition.obj, type):
            self._subclasses.append((definition.obj, type.__subclasses__(definition.obj)))

    def is_current(self, check: ChangeCheck) -> bool:
        """Whether nothing that was watched has changed.

        The quick comparisons come first. If something has changed, `check` goes on to the builder, so that no group is
        checked twice.
        """
        present = map(self.origin.namespace.get, self._globals, repeat(ABSENT))
        return (
            self._can_tell
            and all(map(is_, present, self._globals.values()))
            and self._read_process() == self._process
            and self._references.are_same()
            and all(type.__subclasses__(cls) == before for cls, before in self._subclasses)
            and all(map(check.is_current, self.groups))
            and all(contents.is_current(check.plain_reader) for contents in self.contents)
        )


class Version:
    """What one global, attribute or input held when a snapshot last read it."""

    description = ""  # for messages, such as "the global `train`"
    slot: SlotAddress | None = None  # for an attribute or default: whose, and which
    dump: Dump | None = None  # its own pickle, unless it is in a group
    text, since = "", 0  # its node's `version` and `since`

    def __init__(self, value: object, resets: int, definition: Definition | None) -> None:
        self.value, self.resets = value, resets
        self.definition = weakref.ref(definition) if definition else None  # whose attribute or input it is


class Versions:
    """The latest version of each value that has been sent, and the groups that hold their objects.

    Local workers share one of these, and a cluster has another. They cannot be the same: for a local worker a memory
    map is its file's name, and for a cluster it is its content.

    It must not keep alive what the notebook has dropped, so it is tidied after each cell.
    """

    def __init__(self, delivery: str, on_change: Callable[[], None] = lambda: None) -> None:
        self.groups = Groups(delivery, on_change)
        self.latest: dict[str, Version] = {}  # by the node's key
        self.large_names: set[str] = set()  # globals that workers should drop once the notebook has deleted them
        self.has_garbage = False  # a value has been replaced, so some group may be unused
        self._next_look = 0.0

    def observe(self, key: str, value: object, resets: int, definition: Definition | None) -> Version:
        """Return the last version if this is the same object and has not been reset since, and otherwise a new one."""
        last = self.latest.get(key)
        if last is not None and last.value is value and last.resets == resets:
            return last
        version = self.latest[key] = Version(value, resets, definition)
        if last is not None:
            version.text, version.since = last.text, last.since
            self.has_garbage |= id(last.value) in self.groups.owners
            if last.value is value:
                self.groups.discard(self.groups.of([value]))  # it was reset, so workers must load it afresh
        return version

    def release_unbound(self, namespace: dict[str, object], in_use: Container[str] = ()) -> None:
        """Let go of the values that the notebook no longer has under their names, and of unused groups.

        `in_use` are the keys that the snapshot being built has read. Those are left alone.
        """
        for key, version in [(key, each) for key, each in self.latest.items() if key not in in_use]:
            if key.startswith(GLOBAL) and namespace.get(key.removeprefix(GLOBAL), ABSENT) is not version.value:
                self.observe(key, ABSENT, version.resets, None)  # remembered, in case it hid a built-in name
            elif version.definition is not None and not self._is_held_by(version.definition(), version.value):
                del self.latest[key]
        self.groups.keep_only(version.value for version in self.latest.values())
        self.has_garbage = False

    def _is_held_by(self, definition: Definition | None, value: object) -> bool:
        """Whether a definition is still in use, and may still have this value as an input or in a slot.

        A replaced definition's values may refer back to it, and must not keep it alive.
        """
        if definition is None or not (definition.is_current or definition.name in ("", "_")):
            return False
        return id(value) not in self.groups.owners or definition.record is None or definition.record.holds(value)

    def release_dropped(self, reader: Reader) -> None:
        """Let go of the groups that have changed in place, as by `del splits["train"]`, and so of their old contents.

        That takes a look at every object. After a slow look the next one waits, so that a run of short cells is not
        slowed down.
        """
        if (started := time.monotonic()) >= self._next_look:
            self.groups.discard([group for group in self.groups.all if group.contents.has_let_go(reader)])
            seconds = time.monotonic() - started
            self._next_look = started + seconds / _SHARE_OF_TIME if seconds > 0.005 else 0.0
