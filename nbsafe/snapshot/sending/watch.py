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
from itertools import repeat
from operator import is_
from types import FunctionType, MappingProxyType
from typing import Any

from nbsafe.definitions.parts import ABSENT, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.snapshot.pickling.contents import Contents, References
from nbsafe.snapshot.sending.groups import ChangeCheck, Group
from nbsafe.snapshot.sending.origin import Origin


class Watch:
    """All that one snapshot was made from, as it was then.

    Add each thing before reading it. Then a change that another thread makes in between is seen the next time.
    """

    def __init__(self, origin: Origin, *, follows_paths: bool) -> None:
        self._origin, self._follows_paths = origin, follows_paths
        self.groups: list[Group] = []
        self.contents: list[tuple[Contents, str]] = []  # of other objects, with the delivery for which each was read
        self._surroundings = self._read_surroundings()
        self._can_tell = True
        self._globals: dict[str, object] = {}
        self._references = References()  # of functions, their closures' cells, and tables such as a class's `__dict__`
        self._classes: list[type] = []
        self._subclasses: list[list[type]] = []

    def _read_surroundings(self) -> tuple[object, ...]:
        """Return the state outside the namespace on which a snapshot depends, to be compared with `==`.

        A new module may be a submodule that a task needs, and the token changes at each `ABC.register`.
        """
        paths = (self._origin.note_directory(), *sys.path) if self._follows_paths else ()
        return self._origin.revision, len(sys.modules), abc.get_cache_token(), paths

    def read_global(self, name: str) -> object:
        """Return a global, or ABSENT, and watch it."""
        return self._globals.setdefault(name, self._origin.namespace.get(name, ABSENT))

    def add_table(self, table: Mapping[Any, Any]) -> None:
        """Watch the entries of a dict, or of a class's read-only view of one."""
        [entries] = gc.get_referents(table) if type(table) is MappingProxyType else [table]
        if type(entries) is dict:
            self._references.add_containers([entries], are_dicts=True)
        else:
            self._can_tell = False  # it may keep them anywhere, so each call builds a new snapshot

    def add_definition(self, definition: Definition) -> None:
        """Watch all that the notebook can assign to in a definition, and for new subclasses of it."""
        for part in definition.parts.values():
            variables = own_variables(part)
            self.add_table(variables)
            if type(part) is FunctionType:
                implementations = variables.get("registry") if "dispatch" in variables else None  # `singledispatch`
                for table in filter(None, [part.__kwdefaults__, implementations]):
                    self.add_table(table)
                self._references.add([part, *(part.__closure__ or ())])
        if isinstance(definition.obj, type):
            self._classes.append(definition.obj)
            self._subclasses.append(type.__subclasses__(definition.obj))

    def is_current(self, check: ChangeCheck) -> bool:
        """Whether nothing that was watched has changed, so that the snapshot can serve again.

        The quick comparisons come first. The groups that are checked here need no second check if one fails: `check`
        remembers them, and goes on to the builder.
        """
        present = map(self._origin.namespace.get, self._globals, repeat(ABSENT))
        return (
            self._can_tell
            and all(map(is_, present, self._globals.values()))
            and self._read_surroundings() == self._surroundings
            and self._references.are_same()
            and list(map(type.__subclasses__, self._classes)) == self._subclasses
            and all(map(check.is_current, self.groups))
            and all(contents.is_current(check.reader_for(delivery)) for contents, delivery in self.contents)
        )
