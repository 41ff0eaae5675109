"""The package that generated modules and saved modules are imported from, in any process.

Pickle opens a function by importing its module, which for a portable one is `nbsafe.cells.<something>`. Importing this
package puts a finder on `sys.meta_path`, and that answers for every such name:

    a name that ends in `__saved`   an ordinary module, whose source `saved/opening.py` runs from the store
    any other name                  an empty `GeneratedModule`, which finds each attribute when it is asked for

Files name these modules, so the package can never be renamed. `definitions/module_names.py` shows the names.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from nbsafe.definitions import modules
from nbsafe.definitions.module_names import AS_SAVED, PACKAGE
from nbsafe.hooks import upcalls


class StoreFinder:
    """Finds and loads the package's modules.

    It accepts any name in the package. Even a module that the store lacks can give the definitions of the process that
    opens the file.
    """

    def find_spec(self, name: str, path: object, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.rpartition(".")[0] == PACKAGE else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name.endswith(AS_SAVED) else modules.GeneratedModule(spec.name, is_imported=True)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__.endswith(AS_SAVED):  # any other finds each name when it is asked for
            upcalls.saved_modules.run_saved_module(module)


sys.meta_path.insert(0, StoreFinder())


def __getattr__(name: str) -> object:
    """Gives a submodule from `sys.modules`.

    An import sets a submodule as an attribute of its package, but the kernel makes its modules without importing them.
    """
    try:
        return sys.modules[f"{__name__}.{name}"]
    except KeyError:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
