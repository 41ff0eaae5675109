"""The dotted names that formats 1 and 2 wrote into saved files, and where they live today.

Importing this file makes each former module importable. A name meant the same in every module that had it, so one
table serves them all. Format 2 also names `definitions.exceptions.rebuild` and some functions of `compiled/`, which are
still where they were. tests/saved/test_format_names.py lists each module with its names.
"""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType

from nbsafe.entry_points import HOMES

# By package. Format 1 wrote the first two, and format 2 the others.
_FORMER_MODULES = {
    "transport": "arrays arrival by_value errors exceptions functions payload placeholder sentinels unpacking",
    "compiled": "boxes instances remaking signatures tracebacks type_pickles",
    "pickling": "arrays by_value entry_points functions loading sentinels",
    "wire": "errors large placeholder",
}
# These, and each `restore_` function, take the old records. So they have old versions in `snapshots.py`.
_OLD_VERSIONS = ("make_function", "find_part", "find_made_by_setup")
_ERRORS = ("NotPortableError", "StoreError")
# Any other name is an entry point's: the same one, or numba's `_x` as `numba_x`, or one of these.
_RENAMED = {
    "Payload": "LargeBytes",
    "bind": "bind_method",
    "find": "find_sentinel",
    "rebuild": "rebuild_exception",
    "_reduce": "reduce_exception",
    "_box_of": "numba_box_class",
    "_catch_up": "numba_add_signatures",
    "_place_now": "numba_source_place",
}


class _FormerModule(ModuleType):
    """Stands for a module that an old file imports, and answers each name with the function that does its job."""

    def __getattr__(self, name: str) -> object:
        if name in _OLD_VERSIONS or name.startswith("restore_"):
            return pkgutil.resolve_name(f"nbsafe.saved.old_formats.snapshots:{name}")
        if name in _ERRORS:
            return pkgutil.resolve_name(f"nbsafe.errors:{name}")
        present = _RENAMED.get(name, f"numba{name}" if name.startswith("_") else name)
        if present not in HOMES:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"nbsafe.entry_points:{present}")


# Python imports a package first, and then looks in `sys.modules` again for the module that was asked for.
for _package, _modules in _FORMER_MODULES.items():
    for _module in _modules.split():
        sys.modules[f"nbsafe.{_package}.{_module}"] = _FormerModule(f"nbsafe.{_package}.{_module}")
