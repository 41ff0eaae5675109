"""Finds where imported code keeps a definition that it was handed, so that the entry can travel as data.

After `plugins.add(smooth)`, a worker's `plugins.TABLE` lacks `smooth`. The call is not made again, since nothing says
what else it does. Instead, the containers of the callee's module are compared before and after the statement, and one
that has gained a definition goes to workers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording.makers import Callee
from nbsafe.snapshot.sending.imported import entries_of, is_container, is_local_module
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.search import search

_LONGEST = 100_000
_MOST_SEARCHED = 10_000


def may_keep(callee: Callee, *, is_bare: bool) -> bool:
    """Whether to watch this callee's module. `is_bare` says that the call's result is thrown away.

    The callee must be imported, and not a registrar, which workers call themselves. It is then watched if its name
    suggests registering, if it is the user's own module's, or if the call is bare and not to the standard library.
    """
    if not callee.is_imported or not callee.is_librarys or callee.is_registrar:
        return False
    is_for_effect = is_bare and callee.package not in sys.stdlib_module_names
    return callee.suggests_registering or is_local_module(callee.package) or is_for_effect


class KeptEntries:
    """Notes the entries of the containers near a callee, before its statement runs. `send` compares afterwards."""

    def __init__(self, callee: Callee, origin: Origin) -> None:
        self._callee, self._origin = callee, origin
        self._tables = [(module, path, each, entries_of(each)) for module, path, each in self._containers()]

    def _containers(self) -> Iterator[tuple[str, str, Any]]:
        """Those of the callee's module, of that module's classes and plain objects, and of the callee's `self`."""
        callee, holder = self._callee, self._callee.root
        for attribute in callee.name[1:-2]:  # `plugins`, in `package.plugins.table.add`
            holder = getattr(holder, attribute)
        modules = [str(getattr(callee.obj, "__module__", ""))]
        modules += (self._origin.import_source(callee.name[0], callee.root) or ())[:1]
        modules += [holder.__name__] if len(callee.name) > 2 and isinstance(holder, ModuleType) else []
        owner = getattr(callee.obj, "__self__", None)
        for module in dict.fromkeys(modules):
            for attribute, value in list(own_variables(sys.modules.get(module)).items()):
                is_own_class = isinstance(value, type) and value.__module__ == module
                inner = own_variables(value) if value is owner or is_own_class or is_container(value) else {}
                found = {attribute: value, **{f"{attribute}.{key}": each for key, each in inner.items()}}
                for path, each in found.items():
                    if "__" not in path and is_container(each) and hasattr(each, "__len__") and len(each) < _LONGEST:
                        yield module, path, each

    def send(self, decorated: Definition | None) -> None:
        """Has the changed containers go with every task; or, for a decorator, with tasks that use its package.

        A registration may change no container that can be seen. The `decorated` definition then goes with those tasks
        itself, and a call is warned about.
        """
        callee, imports = self._callee, self._origin.imports
        changed = [(module, path, each, old) for module, path, each, old in self._tables if _has_gained(each, old)]
        for table in changed:
            imports.keep(*table, None if callee.is_call else callee.package)
        self._origin.revision += 1
        if changed or not callee.suggests_registering:
            return
        if callee.is_call:
            given = next(filter(None, map(registry.definition_of, callee.arguments)), None)
            others = [each for each in callee.arguments if not registry.is_portable(each)]
            # If the call put it into another of its arguments, it travels inside that.
            if given and given not in search(others, limit=_MOST_SEARCHED).definitions:
                notices.registration_not_sent(".".join(callee.name), given.name)
        elif decorated is not None:
            imports.with_package.setdefault(callee.package, {})[decorated.name] = decorated


def _has_gained(container: Any, before: Any) -> bool:
    """Whether a new entry is or holds a definition.

    An entry that is a list, dict or set is searched even if it is not new, as `TABLE["a"].append(f)` adds no entry.
    """
    known = set(map(id, _flat(before)))
    new = [each for each in _flat(entries_of(container)) if id(each) not in known or type(each) in (list, dict, set)]
    return bool(search(new, limit=_MOST_SEARCHED).definitions)


def _flat(entries: Any) -> list[Any]:
    return [*entries, *entries.values()] if isinstance(entries, dict) else list(entries)
