"""The dotted names that formats 1 and 2 wrote into saved files, and where they live today.

Importing this file makes each former module importable. Format 2 also names `definitions.exceptions.rebuild` and some
functions of `compiled/`, which are still where they were.
"""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType

_OLD = "nbsafe.saved.old_formats.snapshots"


def _entry_points(*same: str, **renamed: str) -> dict[str, str]:
    return {old: f"nbsafe.entry_points:{new}" for old, new in (dict(zip(same, same, strict=True)) | renamed).items()}


def _in(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names}


_RESTORING = _in(_OLD, "restore_name", "restore_object", "restore_namespace")
_FUNCTIONS = _in(_OLD, "make_function") | _entry_points("set_attributes", "make_cell", "fill_cell")
_IMPORTING = _entry_points(
    "find_namespace", "find_leaf", "import_name", "import_table", "global_generator", "import_if_possible"
)
_ERRORS = _in("nbsafe.errors", "NotPortableError", "StoreError")
_PLACEHOLDER = _in("nbsafe.snapshot.placeholder", "Placeholder")

# By the module that a file names: each name in it, and its `module:name` today.
MOVED: dict[str, dict[str, str]] = {
    # Format 1.
    "nbsafe.compiled.boxes": _entry_points(_box_of="numba_box_class"),
    "nbsafe.compiled.instances": _entry_points(
        _allocate="numba_allocate", _finish="numba_finish", _writable="numba_writable"
    ),
    "nbsafe.compiled.remaking": _entry_points(
        _arrive="numba_arrive",
        _remake="numba_remake",
        _cfunc="numba_cfunc",
        _jitclass="numba_jitclass",
        _stencil="numba_stencil",
        _ufunc="numba_ufunc",
        _parallel_ufunc="numba_parallel_ufunc",
        _deferred_type="numba_deferred_type",
        _define="numba_define",
    ),
    "nbsafe.compiled.signatures": _entry_points(_catch_up="numba_add_signatures"),
    "nbsafe.compiled.tracebacks": _entry_points(_place_now="numba_source_place"),  # in numba's own cache
    "nbsafe.compiled.type_pickles": _entry_points(_structref_type="numba_structref_type"),
    "nbsafe.transport.arrays": _entry_points("open_mapped_file"),
    "nbsafe.transport.arrival": _RESTORING,
    "nbsafe.transport.by_value": _entry_points(bind="bind_method"),
    "nbsafe.transport.errors": _ERRORS,
    "nbsafe.transport.exceptions": _entry_points(rebuild="rebuild_exception", _reduce="reduce_exception"),
    "nbsafe.transport.functions": _FUNCTIONS,
    "nbsafe.transport.payload": _entry_points(Payload="LargeBytes"),
    "nbsafe.transport.placeholder": _PLACEHOLDER,
    "nbsafe.transport.sentinels": _entry_points(find="find_sentinel"),
    "nbsafe.transport.unpacking": _IMPORTING | _in(_OLD, "find_part", "find_made_by_setup"),
    # Format 2.
    "nbsafe.pickling.arrays": _entry_points("open_mapped_file"),
    "nbsafe.pickling.by_value": _entry_points(bind="bind_method"),
    "nbsafe.pickling.entry_points": _RESTORING,
    "nbsafe.pickling.functions": _FUNCTIONS,
    "nbsafe.pickling.loading": _IMPORTING
    | _entry_points("members", "find_members", "find_input", "find_needed_part", "find_needed_module")
    | _entry_points("find_bound_by_needed", "inherited_or", "import_container", "show_as_main"),
    "nbsafe.pickling.sentinels": _entry_points(find="find_sentinel"),
    "nbsafe.wire.errors": _ERRORS,
    "nbsafe.wire.large": _entry_points("LargeBytes"),
    "nbsafe.wire.placeholder": _PLACEHOLDER,
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[self.__name__][name])


# Python imports a package first, and then looks in `sys.modules` again for the module that was asked for.
sys.modules.update({name: _FormerModule(name) for name in MOVED})
