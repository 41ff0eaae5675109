"""The names of generated modules, and the notebook that each stands for."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry

PACKAGE = "nbsafe.cells"


def notebook_behind(name: object) -> ModuleType | None:
    """The module in which the cell of this generated module ran, if it ran in this process."""
    module = sys.modules.get(name) if isinstance(name, str) and name.startswith(PACKAGE + ".") else None
    namespace: Any = getattr(module, "__dict__", None)
    is_here = any(origin.namespace is namespace for origin in registry.origins.values())
    return sys.modules.get(namespace.get("__name__", "")) if is_here else None


def unmarked_name(module: Any) -> Any:
    """What this `__module__` would be if its cell were not portable."""
    notebook = notebook_behind(module)
    return module if notebook is None else notebook.__name__
