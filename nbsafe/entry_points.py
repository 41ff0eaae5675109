"""Every name of nbsafe's that a saved pickle can call. This module is frozen: names are added, and never removed.

A pickle holds a function as its module and name. A function that is marked `@entry_point` gives this module as its own,
so its file can move, and only its row below changes. Its arguments must keep their meaning.
"""

from __future__ import annotations

import importlib
from typing import Any, TypeVar

T = TypeVar("T")

# The name that pickles hold, and where in nbsafe it is today.
HOMES = {
    "restore_name": "snapshot.pickling.entry_points:restore_name",
    "restore_object": "snapshot.pickling.entry_points:restore_object",
    "restore_namespace": "snapshot.pickling.entry_points:restore_namespace",
    "globals_for": "saved.opening:globals_for",
    "left_out": "saved.opening:left_out",
    "receive_saved_module": "saved.opening:receive_saved_module",
    "members": "snapshot.pickling.loading:members",
    "find_members": "snapshot.pickling.loading:find_members",
    "find_input": "snapshot.pickling.loading:find_input",
    "find_needed_part": "snapshot.pickling.loading:find_needed_part",
    "find_needed_module": "snapshot.pickling.loading:find_needed_module",
    "find_bound_by_needed": "snapshot.pickling.loading:find_bound_by_needed",
    "find_namespace": "snapshot.pickling.loading:find_namespace",
    "find_leaf": "snapshot.pickling.loading:find_leaf",
    "inherited_or": "snapshot.pickling.loading:inherited_or",
    "import_name": "snapshot.pickling.loading:import_name",
    "import_container": "snapshot.pickling.loading:import_container",
    "import_table": "snapshot.pickling.loading:import_table",
    "global_generator": "snapshot.pickling.loading:global_generator",
    "import_if_possible": "snapshot.pickling.loading:import_if_possible",
    "show_as_main": "snapshot.pickling.loading:show_as_main",
    "make_function": "snapshot.pickling.functions:make_function",
    "set_attributes": "snapshot.pickling.functions:set_attributes",
    "make_cell": "snapshot.pickling.functions:make_cell",
    "fill_cell": "snapshot.pickling.functions:fill_cell",
    "open_mapped_file": "snapshot.pickling.arrays:open_mapped_file",
    "make_tensor": "snapshot.pickling.arrays:make_tensor",
    "make_type_parameter": "snapshot.pickling.functions:make_type_parameter",
    "set_variables": "snapshot.pickling.reducers:set_variables",
    "bind_method": "snapshot.pickling.by_value:bind",
    "find_sentinel": "snapshot.pickling.sentinels:find",
    "Placeholder": "snapshot.placeholder:Placeholder",
    "LargeBytes": "snapshot.files.large:LargeBytes",
    "named_large_bytes": "snapshot.files.large:named",
    "rebuild_exception": "definitions.exceptions:rebuild",
    "reduce_exception": "definitions.exceptions:_reduce",
    "numba_structref_type": "compiled.numba_types:_structref_type",
    "numba_source_place": "compiled.cache.tracebacks:_place_now",
    "numba_add_signatures": "compiled.pickling.added_signatures:_catch_up",
    "numba_box_class": "compiled.pickling.box_classes:_box_of",
    "numba_allocate": "compiled.pickling.instances:_allocate",
    "numba_finish": "compiled.pickling.instances:_finish",
    "numba_writable": "compiled.pickling.instances:_writable",
    "numba_arrive": "compiled.pickling.by_value:_arrive",
    "numba_remake": "compiled.pickling.by_value:_remake",
    "numba_cfunc": "compiled.pickling.by_value:_cfunc",
    "numba_jitclass": "compiled.pickling.by_value:_jitclass",
    "numba_stencil": "compiled.pickling.by_value:_stencil",
    "numba_ufunc": "compiled.pickling.by_value:_ufunc",
    "numba_parallel_ufunc": "compiled.pickling.by_value:_parallel_ufunc",
    "numba_deferred_type": "compiled.pickling.by_value:_deferred_type",
    "numba_define": "compiled.pickling.by_value:_define",
    "numba_structref_constructor": "compiled.pickling.by_value:_structref_constructor",
}
_NAMES = {f"nbsafe.{home}": name for name, home in HOMES.items()}


def entry_point(function: T) -> T:
    """Make pickles call a function or class by its name in `HOMES`."""
    named: Any = function
    named.__qualname__ = _NAMES[f"{named.__module__}:{named.__name__}"]
    named.__module__ = __name__
    return function


def __getattr__(name: str) -> Any:
    """Import each at its first use, so that a worker imports only what its tasks need."""
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith("numba_"):  # importing numba may install nbsafe's hooks, which needs these modules whole
        importlib.import_module("numba")
    module, _, own_name = HOMES[name].partition(":")
    found = globals()[name] = getattr(importlib.import_module(f"nbsafe.{module}"), own_name)
    return found
