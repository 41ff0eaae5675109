"""The package that generated modules are imported from. Its `__path__` is the store."""

import sys

from nbsafe.cells.finder import StoreFinder, StorePath

__path__ = StorePath()  # type: ignore[assignment]
sys.meta_path.insert(0, StoreFinder())
