"""The readable module that each portable cell gets in the store, and its name."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
import re
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from nbsafe.definitions import modules, registry, store
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.parts import ABSENT, force_attribute, is_instance, is_plain_data, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.definitions.source.text import split_lines, standalone
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording.candidates import Candidate
from nbsafe.notebook.recording.imports import import_lines, in_order
from nbsafe.snapshot.pickling.reducing import Notes
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import PLAIN
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import usage_of_statement

_DOCSTRING = '"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""\n'
_TIMESTAMP = 1_000_000_000  # the same for every write, or `%autoreload` would take one for an edit


class ModuleFiles:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.unwritten: dict[ModuleFile, None] = {}
        self.readers: dict[str, weakref.WeakSet[ModuleFile]] = {}  # by the global that their functions read
        self._pid = os.getpid()
        store.remove_abandoned()

    def write(self) -> None:
        while self.unwritten and os.getpid() == self._pid:
            self.unwritten.popitem()[0].write()


class ModuleFile:
    def __init__(self, files: ModuleFiles, source: str, found: Iterable[Candidate], binds: set[str]) -> None:
        self._files, self._origin = files, files.origin
        self._entries: dict[int, _Entry] = {}  # by line, so that a loop adds its `def` once
        found = list(found)
        digest = hashlib.sha256(f"{files.origin.notebook_path()}\0{source}".encode(errors="replace"))
        for name in sorted({name for candidate in found for name in candidate.essentials.names} - binds):
            digest.update(f"\0{name}={self._identity(self._origin.namespace.get(name))}".encode(errors="replace"))
        names = sorted((each for each in found if each.name), key=lambda each: each.kind == "assignment")
        stem = re.sub(r"[^a-z0-9]+", "_", names[0].name.lower() if names else "").lstrip("_0123456789")[:32].rstrip("_")
        self.name = f"{PACKAGE}.{stem or 'cell'}_{digest.hexdigest()[:12]}"

    def _identity(self, value: Any) -> str:
        """The same from one kernel to the next. A registry, which the cell itself fills, counts by its type alone."""
        if definition := registry.definition_of(value):
            return f"{definition.recipe.module}.{definition.name}"
        if is_instance(value, ModuleType | FunctionType | type):
            return f"{getattr(value, '__module__', '')}.{value.__name__}"
        if is_plain_data(value) and not (type(value) in (list, dict, set) and not value):
            is_unordered = type(value) in (set, frozenset)  # the order of strings differs between processes
            given = Input([sorted(map(repr, value)) if is_unordered else value], self._origin)
            is_copied = not (given.is_large or given.error)
            return Dump(given.get()[0], Notes("", PLAIN)).digest if is_copied else xxhash.xxh3_128_hexdigest(b"")  # type: ignore[index]
        return type(value).__name__

    def add(self, definition: Definition, candidate: Candidate) -> None:
        self._entries[definition.recipe.line] = _Entry(definition, candidate)
        definition.keeps.append(self)
        for file in [self, *self._files.readers.pop(definition.name, ())]:
            self._files.unwritten[file] = None

    def write(self) -> None:
        text = self._text().encode(errors="replace")
        filename = modules.module_filename(self.name)
        path = str(store.folder_path(store.MODULES) / filename)
        lines = split_lines(store.with_checksum(text).decode())[:-1]
        linecache.cache[path] = (0, None, lines, path)  # so that `inspect` works whatever becomes of the store
        try:
            store.write_checked(store.MODULES, filename, text, timestamp=_TIMESTAMP)
        except OSError as error:
            notices.store_unusable(error)

    def _text(self) -> str:
        entries = list(self._entries.values())
        early, late = self._imports(entries)
        pieces = [_DOCSTRING, *(["\n"] if early else []), *(line + "\n" for line in in_order(early))]
        row = 2 + len(pieces)  # the checksum comes first
        for entry in entries:
            text = standalone(entry.recipe.source)
            entry.move_classes(row + 2 + (text != entry.recipe.source))
            pieces += ["\n\n", text]
            row += 2 + text.count("\n")
        return "".join([*pieces, *(["\n\n"] if late else []), *(line + "\n" for line in in_order(late))])

    def _imports(self, entries: list[_Entry]) -> tuple[list[str], list[str]]:
        """Those above the definitions, and those below: another cell's module may import this one."""
        own = {entry.recipe.name for entry in entries}
        early: list[str] = []
        late: list[str] = []
        for entry in entries:
            early += ["from __future__ import annotations"] if entry.recipe.flags else []
            for name in [name for name in (*entry.at_once, *entry.usage.reads) if name not in own]:
                value = self._origin.namespace.get(name, ABSENT)
                if other := registry.definition_of(value):
                    line = f"from {other.recipe.module} import {other.name}" + (f" as {name}" * (name != other.name))
                    (early if name in entry.at_once else late).append(line)
                elif value is not ABSENT:
                    early += import_lines(name, value, self._origin, entry.usage.attributes)
                if name not in entry.at_once and (other or value is ABSENT):
                    self._files.readers.setdefault(name, weakref.WeakSet()).add(self)
        return early, late


class _Entry:
    """A definition in a file. Its neighbours there must not keep it alive."""

    def __init__(self, definition: Definition, candidate: Candidate) -> None:
        self.recipe = definition.recipe
        self.at_once = candidate.reading(frozenset()).names
        self._definition = weakref.ref(definition)
        lines = {path: own_variables(part).get("__firstlineno__") for path, part in definition.parts.items()}
        self._class_lines = {path: line - self.recipe.line for path, line in lines.items() if isinstance(line, int)}

    @functools.cached_property
    def usage(self) -> Usage:
        definition = self._definition()
        return definition.record.usage if definition and definition.record else usage_of_statement(self.recipe)

    def move_classes(self, row: int) -> None:
        """From Python 3.13, `inspect` finds a class by its line in its module's file."""
        if (definition := self._definition()) is not None:
            for path, offset in self._class_lines.items():
                force_attribute(definition.parts[path], "__firstlineno__", row + offset)
