"""The dotted names that formats 1 and 2 wrote into saved files, and where they live now."""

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
    "nbsafe.transport.arrays": {"open_mapped_file": "nbsafe.snapshot.pickling.arrays"},
    "nbsafe.transport.arrival": dict.fromkeys(
        ["restore_name", "restore_object", "restore_namespace"],
        "nbsafe.snapshot.pickling.entry_points",
    ),
    "nbsafe.transport.by_value": {"bind": "nbsafe.snapshot.pickling.by_value"},
    "nbsafe.transport.errors": dict.fromkeys(["NotPortableError", "StoreError"], "nbsafe.errors"),
    "nbsafe.transport.exceptions": dict.fromkeys(["rebuild", "_reduce"], "nbsafe.definitions.exceptions"),
    "nbsafe.transport.functions": dict.fromkeys(
        ["make_function", "set_attributes", "make_cell", "fill_cell"], "nbsafe.snapshot.pickling.functions"
    ),
    "nbsafe.transport.payload": {"Payload": "nbsafe.snapshot.files.large:LargeBytes"},
    "nbsafe.transport.placeholder": {"Placeholder": "nbsafe.snapshot.placeholder"},
    "nbsafe.transport.sentinels": {"find": "nbsafe.snapshot.pickling.sentinels"},
    "nbsafe.transport.unpacking": dict.fromkeys(
        [
            *("find_part", "find_made_by_setup", "find_namespace", "find_leaf", "import_name", "import_table"),
            *("global_generator", "import_if_possible", "follow_directory", "follow_import_path"),
        ],
        "nbsafe.snapshot.pickling.loading",
    ),
    "nbsafe.pickling.entry_points": {
        "restore_name": "nbsafe.entry_points:restore_name",
        "restore_object": "nbsafe.entry_points:restore_object",
        "restore_namespace": "nbsafe.entry_points:restore_namespace",
    },
    "nbsafe.pickling.loading": {
        "members": "nbsafe.entry_points:members",
        "find_members": "nbsafe.entry_points:find_members",
        "find_input": "nbsafe.entry_points:find_input",
        "find_needed_part": "nbsafe.entry_points:find_needed_part",
        "find_needed_module": "nbsafe.entry_points:find_needed_module",
        "find_bound_by_needed": "nbsafe.entry_points:find_bound_by_needed",
        "find_namespace": "nbsafe.entry_points:find_namespace",
        "find_leaf": "nbsafe.entry_points:find_leaf",
        "inherited_or": "nbsafe.entry_points:inherited_or",
        "import_name": "nbsafe.entry_points:import_name",
        "import_container": "nbsafe.entry_points:import_container",
        "import_table": "nbsafe.entry_points:import_table",
        "global_generator": "nbsafe.entry_points:global_generator",
        "import_if_possible": "nbsafe.entry_points:import_if_possible",
        "show_as_main": "nbsafe.entry_points:show_as_main",
        "follow_directory": "nbsafe.entry_points:follow_directory",
        "follow_import_path": "nbsafe.entry_points:follow_import_path",
    },
    "nbsafe.pickling.functions": {
        "make_function": "nbsafe.entry_points:make_function",
        "set_attributes": "nbsafe.entry_points:set_attributes",
        "make_cell": "nbsafe.entry_points:make_cell",
        "fill_cell": "nbsafe.entry_points:fill_cell",
    },
    "nbsafe.pickling.arrays": {"open_mapped_file": "nbsafe.entry_points:open_mapped_file"},
    "nbsafe.pickling.by_value": {"bind": "nbsafe.entry_points:bind_method"},
    "nbsafe.pickling.sentinels": {"find": "nbsafe.entry_points:find_sentinel"},
    "nbsafe.wire.large": {
        "LargeBytes": "nbsafe.entry_points:LargeBytes",
        "named": "nbsafe.entry_points:named_large_bytes",
    },
    "nbsafe.wire.errors": dict.fromkeys(["NotPortableError", "StoreError"], "nbsafe.errors"),
    "nbsafe.wire.placeholder": {"Placeholder": "nbsafe.snapshot.placeholder"},
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, present = MOVED[self.__name__][name].partition(":")
        return getattr(importlib.import_module(module), present or name)


# Python imports a package first, and then looks in `sys.modules` again for the module that was asked for.
sys.modules.update({name: _FormerModule(name) for name in MOVED})
