"""Makes `sys.modules["__main__"]` show the notebook in a worker, for tasks that look names up there."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry


def show_as_main(namespace: dict[str, Any]) -> None:
    """The worker's own main module is still running, so it keeps its globals, and the notebook's names come first."""
    main, owner = sys.modules["__main__"], registry.owner_of(namespace)
    if owner is None or registry.kernels() or ModuleType.__getattribute__(main, "__dict__") is owner.namespace:
        return
    names = owner.namespace

    class Main(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name == "__dict__":
                return names
            return names[name] if name in names and name[:2] != "__" else super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            if name[:2] == "__":
                super().__setattr__(name, value)
            else:
                names[name] = value

        def __delattr__(self, name: str) -> None:
            if name in names:
                del names[name]
            else:
                super().__delattr__(name)

    main.__class__ = Main
