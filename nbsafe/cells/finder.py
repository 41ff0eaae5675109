"""Imports a generated module in a process that has only its name: after `torch.load`, or by a plain `import`."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

from nbsafe.definitions import modules, store
from nbsafe.definitions.module_names import PACKAGE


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
        if package != PACKAGE:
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
        return modules.GeneratedModule(spec.name, is_imported=True)

    def exec_module(self, module: ModuleType) -> None:
        """Runs nothing yet: each name is loaded when it is asked for."""
