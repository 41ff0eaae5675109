"""The name of each portable cell's generated module, and its file in the store. It runs in the kernel.

The file holds the cell's definitions and their imports, and no values. `inspect` reads a class's source from it, and a
process that has only the module's name can import it. Workers do not use it, and a saved file names a saved module.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
import weakref
from collections.abc import Iterable

from nbsafe.definitions import modules, registry, store
from nbsafe.definitions.module_names import PACKAGE, readable_stem
from nbsafe.definitions.parts import ABSENT, force_attribute, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.definitions.source.text import split_lines, standalone
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording.candidates import Candidate
from nbsafe.saved import constants
from nbsafe.saved.writer.imports import import_lines, in_order
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import usage_of_statement

_DOCSTRING = '"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""\n'
_TIMESTAMP = 1_000_000_000  # the same for every write, or `%autoreload` would take one for an edit


class ModuleFiles:
    """The files of one notebook's generated modules, and which of them are still to be written.

    They are written at the end of a cell, or when someone asks for a module's `__file__`.
    """

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.unwritten: dict[ModuleFile, None] = {}
        self.readers: dict[str, weakref.WeakSet[ModuleFile]] = {}  # by the global that their functions read
        self._pid = os.getpid()
        store.remove_abandoned()

    def write(self) -> None:
        """Write the files that are due. A forked worker inherits the list, and leaves it to the kernel."""
        while self.unwritten and os.getpid() == self._pid:
            self.unwritten.popitem()[0].write()


class ModuleFile:
    """The name and the file of one cell's generated module.

    The name depends only on the cell's text and its notebook, so it outlasts the kernel. It begins with the name of the
    cell's first definition, and a `def` or `class` is preferred to an assignment such as `T = TypeVar("T")`.
    """

    def __init__(self, files: ModuleFiles, source: str, found: Iterable[Candidate]) -> None:
        self._files, self._origin = files, files.origin
        self._entries: dict[int, _DefinitionInFile] = {}  # by line, so that a loop adds its `def` once
        digest = hashlib.sha256(f"{files.origin.notebook_path()}\0\0{source}".encode(errors="replace")).hexdigest()
        named = sorted((each for each in found if each.name), key=lambda each: each.kind == "assignment")
        self.name = f"{PACKAGE}.{readable_stem(named[0].name if named else '')}_{digest[:12]}"

    def add(self, definition: Definition, candidate: Candidate) -> None:
        """Add a definition. This file is then due to be written, as is each one whose functions read that name."""
        self._entries[definition.recipe.line] = _DefinitionInFile(definition, candidate)
        definition.keeps.append(self)
        constants.share()  # a task of this very cell may save a file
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
        """Lay the file out, and tell each class on which line it stands."""
        entries = list(self._entries.values())
        early, late = self._imports(entries)
        pieces = [_DOCSTRING, *(["\n"] if early else []), *(line + "\n" for line in in_order(early))]
        row = 2 + len(pieces)  # the checksum comes first
        for entry in entries:
            text = standalone(entry.recipe.source)
            entry.move_classes(row + 2 + (1 if text != entry.recipe.source else 0))  # below an added `if True:`
            pieces += ["\n\n", text]
            row += 2 + text.count("\n")
        return "".join([*pieces, *(["\n\n"] if late else []), *(line + "\n" for line in in_order(late))])

    def _imports(self, entries: list[_DefinitionInFile]) -> tuple[list[str], list[str]]:
        """Give the import lines that go above the definitions, and those that go below them.

        Another cell's definition is imported below, unless a statement needs it at once, as a base or a decorator.
        That cell's module may import this one, and the circle works only if these definitions exist by then.
        """
        own = {entry.recipe.name for entry in entries}
        early: list[str] = []
        late: list[str] = []
        for entry in entries:
            early += ["from __future__ import annotations"] if entry.recipe.flags else []
            for name in [name for name in (*entry.at_once, *entry.usage.reads) if name not in own]:
                value = self._origin.namespace.get(name, ABSENT)
                if other := registry.definition_of(value):
                    alias = "" if name == other.name else f" as {name}"
                    line = f"from {other.recipe.module} import {other.name}{alias}"
                    (early if name in entry.at_once else late).append(line)
                elif value is not ABSENT:
                    early += import_lines(name, value, self._origin, entry.usage.attributes)
                # The file is written again when a later cell defines this name.
                if name not in entry.at_once and (other or value is ABSENT):
                    self._files.readers.setdefault(name, weakref.WeakSet()).add(self)
        return early, late


class _DefinitionInFile:
    """What a file needs to know of one definition.

    Each definition in a cell holds the file, so the file refers to them weakly, or one would keep all the rest alive.
    """

    def __init__(self, definition: Definition, candidate: Candidate) -> None:
        self.recipe = definition.recipe
        self.at_once = candidate.reading(frozenset()).names  # read as the statement runs, not when it is called
        self._definition = weakref.ref(definition)
        lines = {path: own_variables(part).get("__firstlineno__") for path, part in definition.parts.items()}
        self._class_lines = {path: line - self.recipe.line for path, line in lines.items() if isinstance(line, int)}

    @functools.cached_property
    def usage(self) -> Usage:
        definition = self._definition()
        return definition.record.usage if definition and definition.record else usage_of_statement(self.recipe)

    def move_classes(self, row: int) -> None:
        """Set each class's `__firstlineno__` to its line in the file, given that the statement begins on `row`.

        From Python 3.13, `inspect` finds a class by that line in its module's file.
        """
        if (definition := self._definition()) is not None:
            for path, offset in self._class_lines.items():
                force_attribute(definition.parts[path], "__firstlineno__", row + offset)
