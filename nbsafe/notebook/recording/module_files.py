"""Writes the file of each portable cell's generated module into the store. It runs in the kernel.

The file holds the cell's definitions and their imports, and no values. `inspect` reads a class's source from it, and a
process that has only the module's name can import it. Workers do not use it, and a saved file names a saved module.
"""

from __future__ import annotations

import functools
import linecache

from nbsafe.definitions import modules, registry, store
from nbsafe.definitions.parts import force_attribute, own_variables
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.definitions.source.statements import parse_statement
from nbsafe.definitions.source.text import split_lines, standalone
from nbsafe.diagnostics import notices
from nbsafe.saved.writer.imports import import_lines, in_order
from nbsafe.snapshot.records import Recipe
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import usage_of_statement

_DOCSTRING = '"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""\n'
_TIMESTAMP = 1_000_000_000  # the same for every write, or `%autoreload` would take one for an edit


@functools.cache
def files_of(origin: Origin) -> ModuleFiles:
    return ModuleFiles(origin)


class ModuleFiles:
    """One notebook's files. They are written at the end of a cell, or when someone asks for a module's `__file__`."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._recipes: dict[str, dict[int, Recipe]] = {}  # by module, and then by line: a loop adds its `def` once
        self._readers: dict[str, set[str]] = {}  # by a global: the modules whose functions read it
        self._rows: dict[int, int] = {}  # by serial: the line of its file on which a definition was last put
        self._unwritten: set[str] = set()
        modules.Modules.here().file_writers.append(self._write_all)
        store.remove_abandoned()

    def add(self, recipe: Recipe) -> None:
        """Adds a definition. Its file is then due to be written, as is each one whose functions read that name."""
        self._recipes.setdefault(recipe.module, {})[recipe.line] = recipe
        self._unwritten |= {recipe.module, *self._readers.pop(recipe.name, ())}

    def _write_all(self) -> None:
        """Writes the files that are due and still have a live definition. A forked worker leaves that to the kernel."""
        while self._unwritten and registry.kernel_of(self._origin.session):
            module = self._unwritten.pop()
            if not any(recipe.serial in self._origin.definitions for recipe in self._recipes[module].values()):
                continue
            text, filename = self._text(module).encode(errors="replace"), modules.module_filename(module)
            path = str(store.folder_path(store.MODULES) / filename)
            # So that `inspect` works whatever becomes of the store.
            linecache.cache[path] = (0, None, split_lines(store.with_checksum(text).decode())[:-1], path)
            try:
                store.write_checked(store.MODULES, filename, text, timestamp=_TIMESTAMP)
            except OSError as error:
                notices.store_unusable(error)

    def _text(self, module: str) -> str:
        """Lays a file out, and tells each class on which line it stands."""
        early, late = self._imports(module)
        text = _DOCSTRING + _block(early, above="\n")
        for recipe in self._recipes[module].values():
            text += "\n\n" + standalone(recipe.source)
            self._move_classes(recipe, 2 + text.count("\n") - recipe.source.count("\n"))  # the checksum is line 1
        return text + _block(late, above="\n\n")

    def _imports(self, module: str) -> tuple[list[str], list[str]]:
        """The import lines that go above the definitions, and those that go below them.

        Another cell's definition is imported below, unless a statement needs it at once, as a base or a decorator.
        That cell's module may import this one, and the circle works only if these definitions exist by then.
        """
        recipes, namespace = self._recipes[module].values(), self._origin.namespace
        own = {recipe.name for recipe in recipes}
        early = ["from __future__ import annotations" for recipe in recipes if recipe.flags]
        late: list[str] = []
        for recipe in recipes:
            at_once, usage = names_read_at_once([parse_statement(recipe.source)]), usage_of_statement(recipe)
            for name in {*at_once, *usage.reads} - own:
                if other := registry.definition_of(namespace.get(name)):
                    alias = "" if name == other.name else f" as {name}"
                    (early if name in at_once else late).append(
                        f"from {other.recipe.module} import {other.name}{alias}"
                    )
                elif name in namespace:
                    early += import_lines(name, namespace[name], self._origin, usage.attributes)
                if name not in at_once:
                    self._readers.setdefault(name, set()).add(module)
        return early, late

    def _move_classes(self, recipe: Recipe, row: int) -> None:
        """Sets each class's `__firstlineno__` to its line in the file, where the statement now begins on `row`.

        From Python 3.13, `inspect` finds a class by that line in its module's file.
        """
        definition = self._origin.definitions.get(recipe.serial)
        for part in definition.parts.values() if definition else ():
            if isinstance(line := own_variables(part).get("__firstlineno__"), int):
                force_attribute(part, "__firstlineno__", line + row - self._rows.get(recipe.serial, recipe.line))
        self._rows[recipe.serial] = row


def _block(imports: list[str], above: str) -> str:
    return above + "".join(line + "\n" for line in in_order(imports)) if imports else ""
