"""Keeps the notebook's debugger, pydevd, out of nbsafe.

A portable cell calls nbsafe around each definition, so "Step In" on a `def` would otherwise open nbsafe's files.
"""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

from nbsafe.hooks.patches import Patches

_NOTEBOOK = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.normcase(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def install(patches: Patches) -> None:
    patches.when_imported("pydevd", lambda pydevd: _hide_from(patches, pydevd.PyDB))


def _hide_from(patches: Patches, debugger: Any) -> None:
    """pydevd's own setting for this belongs to the front end, which sends it anew with each session."""
    file_type, is_filtered = debugger._internal_get_file_type, debugger.apply_files_filter

    def own_file_type(self: Any, paths: tuple[str, ...]) -> Any:
        return self.PYDEV_FILE if os.path.normcase(paths[0]).startswith(_PACKAGE) else file_type(self, paths)

    def with_its_libraries(self: Any, frame: Any, *rest: Any) -> Any:
        is_nbsafes = type(frame) is FrameType and _is_called_by_nbsafe(frame) and not self.in_project_scope(frame)
        return is_nbsafes or is_filtered(self, frame, *rest)

    patches.set_attribute(debugger, "_internal_get_file_type", own_file_type)
    patches.set_attribute(debugger, "apply_files_filter", with_its_libraries)


def _is_called_by_nbsafe(frame: FrameType | None) -> bool:
    """As `ast` and `pickle` are while a definition is recorded."""
    while frame is not None and frame.f_globals.get("__name__") != "__main__":
        if frame.f_code.co_filename.startswith(_NOTEBOOK):
            return True
        frame = frame.f_back
    return False
