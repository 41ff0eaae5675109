"""The names of generated modules, and the notebook that each stands for.

nbsafe.cells.model_0123456789ab            a portable cell, whose first definition is `Model`
nbsafe.cells.model_0123456789ab__5f3e9c01  an alias of that, for an older object whose name has been taken
nbsafe.cells.model_0123456789abcdef        a saved module; see `saved/opening.py`
"""

from __future__ import annotations

import re
import sys
from types import ModuleType
from typing import Any

from nbsafe.definitions import registry

PACKAGE = "nbsafe.cells"
AS_SAVED = "__saved"  # ends the name under which a module in the store is run


def readable_stem(name: str) -> str:
    """Turn a definition's name into the start of a file name that every system accepts."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:32].rstrip("_") or "cell"


def notebook_behind(name: object) -> ModuleType | None:
    """Find the module in which the cell of this generated module ran, which is usually `__main__`.

    None if the name is not a generated module's, or if its cell did not run in this process or one that it forked from.
    """
    module = sys.modules.get(name) if isinstance(name, str) and name.startswith(PACKAGE + ".") else None
    namespace: Any = getattr(module, "__dict__", None)
    is_here = any(origin.namespace is namespace for origin in registry.origins.values())
    return sys.modules.get(namespace.get("__name__", "")) if is_here else None


def unmarked_name(module: Any) -> Any:
    """Give what this `__module__` would be if its cell were not portable."""
    notebook = notebook_behind(module)
    return module if notebook is None else notebook.__name__
