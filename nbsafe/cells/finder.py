"""Imports a generated module in a process that has only its name: after `torch.load`, or by a plain `import`."""

from __future__ import annotations
import __future__

import ast
import functools
import pickle
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbsafe.analysis.statements import bound_names
from nbsafe.transport import arrival, modules, store
from nbsafe.transport.errors import NotPortableError
from nbsafe.transport.saving import values_filename

_sources: dict[str, _Source] = {}


class StorePath:
    """Follows `NBSAFE_DIR`, even if it is set after the import."""

    def __iter__(self) -> Iterator[str]:
        yield str(store.folder_path(store.MODULES))

    def __getitem__(self, index: int) -> str:
        return list(self)[index]

    def __len__(self) -> int:
        return 1


class StoreFinder:
    def find_spec(self, name: str, path: object, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, stem = name.rpartition(".")
        if package != modules.PACKAGE:
            return None
        has_source = (store.folder_path(store.MODULES) / modules.module_filename(name)).is_file()
        if not (
            target or has_source or (stem.isidentifier() and any(store.folder_path(store.VALUES).glob(f"{stem}.*")))
        ):
            raise ModuleNotFoundError(
                f"No module named {name!r} in nbsafe's store, {store.store_path()}. It was generated from a "
                "%%portable cell. Run that cell again, unedited and in the same notebook, before you load this; or set "
                "NBSAFE_DIR to a copy of the store from the machine where it was saved.",
                name=name,
            )
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return modules.GeneratedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Runs nothing yet: each name is loaded when it is asked for."""
        assert isinstance(module, modules.GeneratedModule)
        modules.load_missing_names_with(module, functools.partial(_load, module))


def _load(module: modules.GeneratedModule, name: str) -> object:
    saved = store.read_checked(store.VALUES, values_filename(module.__name__, name))
    if saved is not None:
        return arrival.restore_object(*pickle.loads(saved))
    source = _sources.get(module.__name__) or _Source(module.__name__)
    if name in source.names:
        return source.names[name]
    if name in source.failures:
        raise NotPortableError(
            f"`{name}` in {module.__name__} needs a value from its notebook, and none was saved with it. "
            "Pickle the object from the notebook, or write a module with `%portable export`."
        ) from source.failures[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


class _Source:
    """With no values saved, the file alone serves. A definition that needs one fails without its neighbours."""

    def __init__(self, module: str) -> None:
        filename = modules.module_filename(module)
        text = b"\n" + (store.read_checked(store.MODULES, filename) or b"")  # in place of the checksum's line
        path = str(store.folder_path(store.MODULES) / filename)
        self.names: dict[str, Any] = {"__name__": module, "__file__": path}
        self.failures: dict[str, Exception] = {}
        modules.module_named(module, self.names)
        _sources[module] = self  # before it runs, since two cells may import each other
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
            del _sources[module]
            raise
