"""Finds where imported code keeps a definition that it was handed, so that the entry can travel as data."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.statements import appliers_of, callee_of, dotted_name
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording import registrars
from nbsafe.notebook.recording.makers import package_of, resolve
from nbsafe.snapshot.sending.imported import entries_of, is_container, is_local_module
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.search import search

_LONGEST = 100_000


class KeptEntries:
    """Made before the statement runs, to be compared after it."""

    def __init__(self, statement: ast.stmt, origin: Origin) -> None:
        self._origin, self._is_call = origin, callee_of(statement) is not None
        self._watched: list[tuple[tuple[str, ...], ast.expr, list[tuple[str, str, Any, Any]]]] = []
        for applier in appliers_of(statement):
            name = dotted_name(applier)
            if name is not None and self._may_keep(name, is_bare=isinstance(statement, ast.Expr)):
                places = [(*place, entries_of(place[2])) for place in _places(name, origin)]
                self._watched.append((name, applier, places))

    def __bool__(self) -> bool:
        return bool(self._watched)

    def _may_keep(self, name: tuple[str, ...], *, is_bare: bool) -> bool:
        origin = self._origin
        is_imported = origin.is_imported(name[0], origin.namespace.get(name[0]))
        if not is_imported or not registrars.is_librarys(name, origin) or registrars.is_listed(name, origin):
            return False
        package = package_of(resolve(name, origin.namespace))
        is_suggested = registrars.suggests_registering(name, origin, is_call=self._is_call)
        return is_suggested or is_local_module(package) or (is_bare and package not in sys.stdlib_module_names)

    def send(self, decorated: Definition | None) -> None:
        """What a decorator kept goes only with tasks that use its package, as each worker runs that decorator."""
        origin = self._origin
        for name, applier, places in self._watched:
            package = None if self._is_call else package_of(resolve(name, origin.namespace))
            kept = [place for place in places if _has_new_definition(*place[2:])]
            for module, path, container, before in kept:
                origin.imports.keep(module, path, container, before, package)
            origin.revision += 1
            if kept or not registrars.suggests_registering(name, origin, is_call=self._is_call):
                continue
            given = [resolve(each, origin.namespace) for each in registrars.named_arguments(applier)]
            if decorated is not None and package is not None:
                origin.imports.with_package.setdefault(package, {})[decorated.name] = decorated
            elif self._is_call and (definition := next(filter(None, map(registry.definition_of, given)), None)):
                holders = [each for each in given if not registry.is_portable(each)]
                if definition not in search(holders, limit=10_000).definitions:  # else it travels inside that argument
                    notices.registration_not_sent(".".join(name), definition.name)


def _places(name: tuple[str, ...], origin: Origin) -> Iterator[tuple[str, str, Any]]:
    """The containers of the callee's module, of its plain objects, and of the object that the callee is a method of."""
    callee = resolve(name, origin.namespace)
    owner = getattr(callee, "__self__", None)
    modules = [str(getattr(callee, "__module__", ""))]
    if source := origin.import_source(name[0], origin.namespace.get(name[0])):
        modules.append(source[0])
    if len(name) > 2 and isinstance(holder := resolve(name[:-2], origin.namespace), ModuleType):
        modules.append(holder.__name__)
    for module in dict.fromkeys(modules):
        for attribute, value in list(own_variables(sys.modules.get(module)).items()):
            is_own_class = isinstance(value, type) and value.__module__ == module
            inner = own_variables(value) if value is owner or is_own_class or is_container(value) else {}
            found = {attribute: value, **{f"{attribute}.{key}": each for key, each in inner.items()}}
            for path, each in found.items():
                if "__" not in path and is_container(each) and hasattr(each, "__len__") and len(each) < _LONGEST:
                    yield module, path, each


def _has_new_definition(container: Any, before: Any) -> bool:
    def flat(entries: Any) -> list[Any]:
        return [*entries, *entries.values()] if isinstance(entries, dict) else list(entries)

    known = set(map(id, flat(before)))
    entries = flat(entries_of(container))
    new = [each for each in entries if id(each) not in known or type(each) in (list, dict, set)]
    return bool(search(new, limit=10_000).definitions)
