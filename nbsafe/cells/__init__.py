"""The package that generated modules and saved modules are imported from, in any process. Its `__path__` is the store.

Files name these modules, so the package can never be renamed. `definitions/module_names.py` shows the names.
"""

import sys

from nbsafe.cells.finder import StoreFinder, StorePath

__path__ = StorePath()  # type: ignore[assignment]
sys.meta_path.insert(0, StoreFinder())


def __getattr__(name: str) -> object:
    """The kernel makes its modules without importing them."""
    try:
        return sys.modules[f"{__name__}.{name}"]
    except KeyError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
