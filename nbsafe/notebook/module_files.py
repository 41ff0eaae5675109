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

from nbsafe.analysis import statements
from nbsafe.analysis.inputs import names_read_at_once
from nbsafe.notebook.candidates import Candidate
from nbsafe.notebook.imports import import_lines, in_order
from nbsafe.notebook.witness import is_plain_data
from nbsafe.transport import modules, registry, saving, store
from nbsafe.transport.origin import Origin
from nbsafe.transport.packing import Packed
from nbsafe.transport.parts import ABSENT, own_variables
from nbsafe.transport.record import SNAPSHOT_LIMIT
from nbsafe.transport.registry import Definition

_DOCSTRING = '"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""\n'
_TIMESTAMP = 1_000_000_000  # the same for every write, or `%autoreload` would take one for an edit


class ModuleFiles:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.unwritten: dict[ModuleFile, None] = {}
        self.readers: dict[str, weakref.WeakSet[ModuleFile]] = {}  # by the global that their functions read
        self._directory = origin.note_directory() or ""
        self._pid = os.getpid()
        store.remove_abandoned()

    def notebook_path(self) -> str:
        namespace = self.origin.namespace
        named = namespace.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME") or ""
        return os.path.join(self._directory, str(named))

    def write(self) -> None:
        while self.unwritten and os.getpid() == self._pid:
            self.unwritten.popitem()[0].write()


class ModuleFile:
    def __init__(self, files: ModuleFiles, source: str, found: Iterable[Candidate], binds: set[str]) -> None:
        self._files, self._origin = files, files.origin
        self._definitions: dict[int, Definition] = {}  # by line, so that a loop adds its `def` once
        self._class_lines: dict[type, int] = {}
        found = list(found)
        digest = hashlib.sha256(f"{files.notebook_path()}\0{source}".encode(errors="replace"))
        for name in sorted({name for candidate in found for name in candidate.essentials.names} - binds):
            digest.update(f"\0{name}={self._identity(self._origin.namespace.get(name))}".encode(errors="replace"))
        names = sorted((each for each in found if each.name), key=lambda each: each.kind == "assignment")
        stem = re.sub(r"[^a-z0-9]+", "_", names[0].name.lower() if names else "").lstrip("_0123456789")[:32].rstrip("_")
        self.name = f"{modules.PACKAGE}.{stem or 'cell'}_{digest.hexdigest()[:12]}"

    def _identity(self, value: Any) -> str:
        """The same from one kernel to the next. A registry, which the cell itself fills, counts by its type alone."""
        if definition := registry.definition_of(value):
            return f"{definition.recipe.module}.{definition.name}"
        if isinstance(value, ModuleType | FunctionType | type):
            return f"{getattr(value, '__module__', '')}.{value.__name__}"
        if is_plain_data(value) and not (type(value) in (list, dict, set) and not value):
            is_unordered = type(value) in (set, frozenset)  # the order of strings differs between processes
            return Packed(
                sorted(map(repr, value)) if is_unordered else value, self._origin, limit=SNAPSHOT_LIMIT
            ).digest
        return type(value).__name__

    def add(self, definition: Definition) -> None:
        self._definitions[definition.recipe.line] = definition
        definition.keeps.append(self)
        for file in [self, *self._files.readers.pop(definition.name, ())]:
            self._files.unwritten[file] = None

    def write(self) -> None:
        text = self._text().encode(errors="replace")
        filename = modules.module_filename(self.name)
        path = str(store.folder_path(store.MODULES) / filename)
        lines = statements.split_lines(store.with_checksum(text).decode())[:-1]
        linecache.cache[path] = (0, None, lines, path)  # so that `inspect` works whatever becomes of the store
        try:
            store.write_checked(store.MODULES, filename, text, timestamp=_TIMESTAMP)
        except OSError as error:
            for report in saving.on_store_error:
                report(error)

    def _text(self) -> str:
        definitions = list(self._definitions.values())
        own = {definition.name for definition in definitions}
        early: list[str] = []
        late: list[str] = []  # another cell's module may import this one
        for definition in definitions:
            assert definition.record is not None
            usage = definition.record.usage
            at_once = _names_read_at_once(definition.source)
            early += ["from __future__ import annotations"] if definition.recipe.flags else []
            for name in [name for name in (*at_once, *usage.reads) if name not in own]:
                value = self._origin.namespace.get(name, ABSENT)
                if other := registry.definition_of(value):
                    line = f"from {other.recipe.module} import {other.name}" + (f" as {name}" * (name != other.name))
                    (early if name in at_once else late).append(line)
                elif value is not ABSENT:
                    early += import_lines(name, value, self._origin, usage.attributes)
                if name not in at_once and (other or value is ABSENT):
                    self._files.readers.setdefault(name, weakref.WeakSet()).add(self)
        pieces = [_DOCSTRING, *(["\n"] if early else []), *(line + "\n" for line in in_order(early))]
        row = 2 + len(pieces)  # the checksum comes first
        for definition in definitions:
            text = statements.standalone(definition.source)
            self._move_classes(definition, row + 2 + (text != definition.source))
            pieces += ["\n\n", text]
            row += 2 + text.count("\n")
        return "".join([*pieces, *(["\n\n"] if late else []), *(line + "\n" for line in in_order(late))])

    def _move_classes(self, definition: Definition, line: int) -> None:
        """From Python 3.13, `inspect` finds a class by its line in its module's file."""
        for part in definition.parts.values():
            if isinstance(part, type) and (first := own_variables(part).get("__firstlineno__")):
                in_cell = self._class_lines.setdefault(part, first)
                type.__setattr__(part, "__firstlineno__", in_cell - definition.recipe.line + line)


@functools.lru_cache(maxsize=64)
def _names_read_at_once(source: str) -> list[str]:
    return names_read_at_once([statements.parse_statement(source, 2)])
