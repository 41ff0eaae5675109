"""Tells whether anything that a snapshot was made from has changed, so that the next call can use it as it is.

Building a snapshot runs Python code for each definition and global. A loop of `submit` would pay that for every task,
so the builder notes here all that it reads, in flat lists that a few calls to C can compare by identity. The objects
inside the values are left to `pickling/contents.py`.
"""

from __future__ import annotations

import abc
import gc
import sys
from collections.abc import Mapping
from itertools import chain, repeat
from operator import is_
from types import FunctionType
from typing import Any

from nbsafe.definitions.parts import ABSENT, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.snapshot.pickling.contents import Contents
from nbsafe.snapshot.sending.groups import ChangeCheck, Group
from nbsafe.snapshot.sending.origin import Origin


class Watch:
    """Add each thing before reading it. Then a change that another thread makes in between is seen the next time."""

    def __init__(self, origin: Origin, *, follows_paths: bool) -> None:
        self._origin, self._follows_paths = origin, follows_paths
        self.groups: list[Group] = []
        self.contents: list[tuple[Contents, str]] = []  # of other objects, with the delivery for which each was read
        self._surroundings = self._read_surroundings()
        self._globals: dict[str, object] = {}
        # Tables, such as the `__dict__` of a class, with their lengths, and live views of their keys and values.
        self._tables: list[Mapping[Any, Any]] = []
        self._lengths: list[int] = []
        self._views: list[Any] = []
        self._entries: list[Any] = []
        # Functions and their closures' cells, and what those refer to: code, defaults, contents.
        self._functions: list[Any] = []
        self._referents: list[Any] = []
        self._classes: list[type] = []
        self._subclasses: list[list[type]] = []

    def _read_surroundings(self) -> tuple[object, ...]:
        """A new module may be a submodule that a task needs, and the token changes at each `ABC.register`."""
        paths = (self._origin.note_directory(), *sys.path) if self._follows_paths else ()
        return self._origin.revision, len(sys.modules), abc.get_cache_token(), paths

    def read_global(self, name: str) -> object:
        """Return a global, or ABSENT, and watch it."""
        return self._globals.setdefault(name, self._origin.namespace.get(name, ABSENT))

    def add_table(self, table: Mapping[Any, Any]) -> None:
        self._tables.append(table)
        self._lengths.append(len(table))
        if table:
            reader: Any = dict if isinstance(table, dict) else type(table)  # reading `rcParams` has side effects
            views = [reader.keys(table), reader.values(table)]
            self._views += views
            self._entries += chain(*views)

    def add_definition(self, definition: Definition) -> None:
        """Watch all that the notebook can assign to in a definition, and for new subclasses of it."""
        for part in definition.parts.values():
            variables = own_variables(part)
            self.add_table(variables)
            if type(part) is FunctionType:
                implementations = variables.get("registry") if "dispatch" in variables else None  # `singledispatch`
                for table in filter(None, [part.__kwdefaults__, implementations]):
                    self.add_table(table)
                holders = [part, *(part.__closure__ or ())]
                self._functions += holders
                self._referents += gc.get_referents(*holders)
        if isinstance(definition.obj, type):
            self._classes.append(definition.obj)
            self._subclasses.append(type.__subclasses__(definition.obj))

    def is_current(self, check: ChangeCheck) -> bool:
        return (
            self._has_same_structure()
            and all(map(check.is_current, self.groups))
            and all(contents.is_current(check.reader_for(delivery)) for contents, delivery in self.contents)
        )

    def _has_same_structure(self) -> bool:
        present = map(self._origin.namespace.get, self._globals, repeat(ABSENT))
        referents = gc.get_referents(*self._functions)
        return (
            all(map(is_, present, self._globals.values()))
            and self._read_surroundings() == self._surroundings
            and list(map(len, self._tables)) == self._lengths
            and all(map(is_, chain(*self._views), self._entries))
            and len(referents) == len(self._referents)
            and all(map(is_, referents, self._referents))
            and list(map(type.__subclasses__, self._classes)) == self._subclasses
        )
