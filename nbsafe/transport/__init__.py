"""Only a table: the dotted names that format 1 wrote into saved files, and where they live now."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

# By the module that a file names: each name in it, and the present `module:name`, or `module` if the name is the same.
MOVED: dict[str, dict[str, str]] = {
    "nbsafe.compiled.boxes": {"_box_of": "nbsafe.compiled.pickling.box_classes"},
    "nbsafe.compiled.instances": dict.fromkeys(
        ["_allocate", "_finish", "_writable"], "nbsafe.compiled.pickling.instances"
    ),
    "nbsafe.compiled.remaking": dict.fromkeys(
        [
            *("_arrive", "_remake", "_cfunc", "_jitclass", "_stencil", "_ufunc", "_parallel_ufunc"),
            *("_deferred_type", "_define"),
        ],
        "nbsafe.compiled.pickling.by_value",
    ),
    "nbsafe.compiled.signatures": {"_catch_up": "nbsafe.compiled.pickling.added_signatures"},
    "nbsafe.compiled.tracebacks": {"_place_now": "nbsafe.compiled.cache.tracebacks"},  # in numba's own cache
    "nbsafe.compiled.type_pickles": {"_structref_type": "nbsafe.compiled.numba_types"},
    "nbsafe.transport.arrays": {"open_mapped_file": "nbsafe.pickling.arrays"},
    "nbsafe.transport.arrival": dict.fromkeys(
        ["restore_name", "restore_object", "restore_namespace"],
        "nbsafe.pickling.entry_points",
    ),
    "nbsafe.transport.by_value": {"bind": "nbsafe.pickling.by_value"},
    "nbsafe.transport.errors": dict.fromkeys(["NotPortableError", "StoreError"], "nbsafe.wire.errors"),
    "nbsafe.transport.exceptions": dict.fromkeys(["rebuild", "_reduce"], "nbsafe.definitions.exceptions"),
    "nbsafe.transport.functions": dict.fromkeys(
        ["make_function", "set_attributes", "make_cell", "fill_cell"], "nbsafe.pickling.functions"
    ),
    "nbsafe.transport.payload": {"Payload": "nbsafe.wire.large:LargeBytes"},
    "nbsafe.transport.placeholder": {"Placeholder": "nbsafe.wire.placeholder"},
    "nbsafe.transport.sentinels": {"find": "nbsafe.pickling.sentinels"},
    "nbsafe.transport.unpacking": dict.fromkeys(
        [
            *("find_part", "find_made_by_setup", "find_namespace", "find_leaf", "import_name", "import_table"),
            *("global_generator", "import_if_possible", "follow_directory", "follow_import_path"),
        ],
        "nbsafe.pickling.loading",
    ),
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, present = MOVED[self.__name__][name].partition(":")
        return getattr(importlib.import_module(module), present or name)


# Python imports a package first, and then looks in `sys.modules` again for the module that was asked for.
sys.modules.update({name: _FormerModule(name) for name in MOVED})
