"""Loads a definition from the store, given only its name: from its saved values, or else from its module's source."""

from __future__ import annotations
import __future__

import ast
import pickle
from typing import Any

from nbsafe.definitions import modules, store
from nbsafe.definitions.source.statements import bound_names
from nbsafe.errors import NotPortableError
from nbsafe.hooks.state import InheritedState
from nbsafe.snapshot.pickling import entry_points


class _Sources(InheritedState):
    def __init__(self) -> None:
        self.by_module: dict[str, _Source] = {}


def load(module: str, name: str, *, is_imported: bool) -> object:
    """A module that nobody imported may only be being probed, so its source is not run and nothing else is raised."""
    try:
        saved = store.read_checked(store.VALUES, store.values_filename(module, name))
    except OSError as error:
        if is_imported:
            raise
        raise AttributeError(f"module {module!r} has no attribute {name!r}, and {error}") from None
    if saved is not None:
        return entry_points.restore_object(*pickle.loads(saved))
    source = (_Sources.here().by_module.get(module) or _Source(module)) if is_imported else None
    if source and name in source.names:
        return source.names[name]
    if source and name in source.failures:
        raise NotPortableError(
            f"`{name}` in {module} needs a value from its notebook, and none was saved with it. "
            "Pickle the object from the notebook, or write a module with `%portable export`."
        ) from source.failures[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Source:
    """With no values saved, the file alone serves. A definition that needs one fails without its neighbours."""

    def __init__(self, module: str) -> None:
        filename = modules.module_filename(module)
        text = b"\n" + (store.read_checked(store.MODULES, filename) or b"")  # in place of the checksum's line
        path = str(store.folder_path(store.MODULES) / filename)
        self.names: dict[str, Any] = {"__name__": module, "__file__": path}
        self.failures: dict[str, Exception] = {}
        modules.module_named(module, self.names)
        _Sources.here().by_module[module] = self  # before it runs, since two cells may import each other
        flags = 0
        try:
            for statement in ast.parse(text, path).body:
                code = compile(ast.Module([statement], []), path, "exec", flags, dont_inherit=True)
                flags |= code.co_flags & __future__.annotations.compiler_flag
                try:
                    exec(code, self.names)
                except (NameError, NotPortableError) as error:
                    self.failures.update(dict.fromkeys(bound_names(statement), error))
        except BaseException:
            del _Sources.here().by_module[module]
            raise
