"""Tells, in a few calls to C, whether anything that a snapshot was made from has changed."""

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

_ABSENTS = repeat(ABSENT)


class Watch:
    """Each thing is added before it is read, so a change by another thread in between is seen the next time."""

    def __init__(self, origin: Origin, *, follows_paths: bool) -> None:
        self._origin, self._follows_paths = origin, follows_paths
        self._surroundings = self._read_surroundings()
        self.groups: list[Group] = []
        self.contents: list[tuple[Contents, str]] = []  # with the delivery for which each was read
        self._globals: dict[str, object] = {}
        self._holders: list[Any] = []  # functions and cells
        self._referents: list[Any] = []
        self._tables: list[Mapping[Any, Any]] = []
        self._lengths: list[int] = []
        self._views: list[Any] = []
        self._entries: list[Any] = []
        self._classes: list[type] = []
        self._subclasses: list[list[type]] = []

    def _read_surroundings(self) -> tuple[object, ...]:
        origin = self._origin
        paths = (origin.note_directory(), *sys.path) if self._follows_paths else ()
        return origin.revision, len(sys.modules), abc.get_cache_token(), paths

    def read_global(self, name: str) -> object:
        return self._globals.setdefault(name, self._origin.namespace.get(name, ABSENT))

    def add_table(self, table: Mapping[Any, Any]) -> None:
        self._tables.append(table)
        self._lengths.append(len(table))
        if table:
            views: list[Any] = (
                [dict.keys(table), dict.values(table)] if isinstance(table, dict) else [table.keys(), table.values()]
            )
            self._views += views
            self._entries += chain(*views)

    def add_definition(self, definition: Definition) -> None:
        for part in definition.parts.values():
            variables = own_variables(part)
            self.add_table(variables)
            if type(part) is FunctionType:
                for table in filter(
                    None, [part.__kwdefaults__, variables.get("registry") if "dispatch" in variables else None]
                ):
                    self.add_table(table)
                holders = [part, *(part.__closure__ or ())]
                self._holders += holders
                self._referents += gc.get_referents(*holders)
        if isinstance(definition.obj, type):
            self._classes.append(definition.obj)
            self._subclasses.append(type.__subclasses__(definition.obj))

    def has_same_structure(self) -> bool:
        names, referents = self._globals, gc.get_referents(*self._holders)
        return (
            all(map(is_, map(self._origin.namespace.get, names, _ABSENTS), names.values()))
            and self._surroundings == self._read_surroundings()
            and [*map(len, self._tables)] == self._lengths
            and len(referents) == len(self._referents)
            and all(map(is_, referents, self._referents))
            and (not self._views or all(map(is_, chain(*self._views), self._entries)))
            and (not self._classes or [*map(type.__subclasses__, self._classes)] == self._subclasses)
        )

    def has_same_values(self, moment: ChangeCheck) -> bool:
        return all(map(moment.is_current, self.groups)) and all(
            contents.is_current(moment.reader_for(delivery)) for contents, delivery in self.contents
        )
