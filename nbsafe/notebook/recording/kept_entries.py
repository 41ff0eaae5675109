"""Finds where imported code keeps a definition that it was handed, so that the entry can travel as data.

After `plugins.add(smooth)`, a worker's `plugins.TABLE` lacks `smooth`. The call is not made again, since nothing says
what else it does. Instead, the containers of the callee's module are compared before and after the statement, and one
that has gained a definition goes to workers.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.statements import DottedName, appliers_of, callee_of, dotted_name
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.makers import Names
from nbsafe.snapshot.sending.imported import entries_of, is_container, is_local_module
from nbsafe.snapshot.sending.search import search

_LONGEST = 100_000
_MOST_SEARCHED = 10_000


class _Table(NamedTuple):
    """A container in an imported module, with its entries before the statement ran."""

    module: str
    path: str
    container: Any
    before: Any

    def has_gained_a_definition(self) -> bool:
        """Whether a new entry is or holds something portable.

        An entry that is a list, dict or set is searched even if it is not new, as `TABLE["a"].append(f)` adds no entry.
        """
        known = set(map(id, _flat(self.before)))
        entries = _flat(entries_of(self.container))
        new = [each for each in entries if id(each) not in known or type(each) in (list, dict, set)]
        return bool(search(new, limit=_MOST_SEARCHED).definitions)


class KeptEntries:
    """Watches the imported containers to which one statement of a portable cell may add a definition.

    It is made before the statement runs, and notes their entries then. `send` is called afterwards, and compares.
    """

    def __init__(self, statement: ast.stmt, names: Names) -> None:
        self._names, self._is_call = names, callee_of(statement) is not None
        self._watched: list[tuple[DottedName, ast.expr, list[_Table]]] = []
        for applier in appliers_of(statement):
            name = dotted_name(applier)
            if name is not None and self._may_keep(name, is_bare=isinstance(statement, ast.Expr)):
                self._watched.append((name, applier, list(_tables_near(name, names))))

    def _may_keep(self, name: DottedName, *, is_bare: bool) -> bool:
        """Whether to watch this callee's module. `is_bare` says that the call's result is thrown away.

        The callee must be imported, and not a listed registrar. It is then watched if its name suggests registering,
        if it is the user's own module's, or if the call is bare and not to the standard library.
        """
        names = self._names
        if not names.is_imported(name[0]) or not makers.is_librarys(name, names):
            return False
        if makers.is_listed(name, names):
            return False  # workers make that call themselves
        package = names.package_of(name)
        is_suggested = makers.suggests_registering(name, names, is_call=self._is_call)
        return is_suggested or is_local_module(package) or (is_bare and package not in sys.stdlib_module_names)

    def send(self, decorated: Definition | None) -> None:
        """Has the changed containers go with every task; or, for a decorator, with tasks that use its package.

        `decorated` is the definition that the statement made, if any. A registration may change no container that can
        be seen. A decorated definition then goes with those tasks itself, and a call is warned about.
        """
        origin = self._names.origin
        for name, applier, tables in self._watched:
            package = None if self._is_call else self._names.package_of(name)
            changed = [table for table in tables if table.has_gained_a_definition()]
            for table in changed:
                origin.imports.keep(table.module, table.path, table.container, table.before, package)
            origin.revision += 1
            if changed or not makers.suggests_registering(name, self._names, is_call=self._is_call):
                continue
            # It looks like a registration, but the entry is somewhere out of sight.
            if decorated is not None and package is not None:
                origin.imports.with_package.setdefault(package, {})[decorated.name] = decorated
            elif self._is_call:
                self._warn_of(name, applier)

    def _warn_of(self, name: DottedName, call: ast.expr) -> None:
        """Tells the user that workers will lack what the call registered."""
        arguments = [self._names.get(each) for each in makers.named_arguments(call)]
        definition = next(filter(None, map(registry.definition_of, arguments)), None)
        others = [each for each in arguments if not registry.is_portable(each)]
        # If the call put it into another of its arguments, it travels inside that.
        if definition and definition not in search(others, limit=_MOST_SEARCHED).definitions:
            notices.registration_not_sent(".".join(name), definition.name)


def _tables_near(name: DottedName, names: Names) -> Iterator[_Table]:
    """The containers of the callee's module, of that module's classes and plain objects, and of the callee's `self`."""
    callee = names.resolve(name)
    owner = getattr(callee, "__self__", None)
    modules = [str(getattr(callee, "__module__", ""))]
    if source := names.origin.import_source(name[0], names.get(name[0])):
        modules.append(source[0])
    if len(name) > 2 and isinstance(holder := names.resolve(name[:-2]), ModuleType):  # as in `plugins.table.add`
        modules.append(holder.__name__)
    for module in dict.fromkeys(modules):
        for attribute, value in list(own_variables(sys.modules.get(module)).items()):
            is_own_class = isinstance(value, type) and value.__module__ == module
            inner = own_variables(value) if value is owner or is_own_class or is_container(value) else {}
            found = {attribute: value, **{f"{attribute}.{key}": each for key, each in inner.items()}}
            for path, each in found.items():
                if "__" not in path and is_container(each) and hasattr(each, "__len__") and len(each) < _LONGEST:
                    yield _Table(module, path, each, entries_of(each))


def _flat(entries: Any) -> list[Any]:
    return [*entries, *entries.values()] if isinstance(entries, dict) else list(entries)
