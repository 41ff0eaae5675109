"""Makes nbsafe and workers get along with the notebook's debugger. It runs in the kernel.

ipykernel's debugger is debugpy, which does its tracing with pydevd. Three things would go wrong with it on:

- A new worker would wait for ever for a front end to attach to it.
- "Step In" on a portable `def` would open nbsafe's files, since nbsafe is called around each definition.
- Breakpoints would silently fail to stop in a cell that got its marker after it ran.

This is the only file that uses private names of pydevd's. tests/notebook/test_debugger.py drives the real one.
"""

from __future__ import annotations

import os
from pathlib import Path
from types import FrameType
from typing import Any

from nbsafe.definitions.source.marker import code_lines, marker_in
from nbsafe.diagnostics.location import cell_label
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import History, listen

_NOTEBOOK_FOLDER = os.path.dirname(__file__) + os.sep
_PACKAGE_FOLDER = os.path.normcase(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def install(patches: Patches, shell: Any, history: History) -> None:
    """Hooks pydevd once it is imported, and looks at the breakpoints before each cell while the debugger is on."""
    debugger = getattr(shell.kernel, "debugger", None)  # ipykernel has none without debugpy
    if debugger is None:
        return
    patches.when_imported("pydevd", lambda pydevd: _step_over_nbsafe(patches, pydevd.PyDB))
    patches.when_imported("_pydev_bundle.pydev_monkey", lambda module: _leave_workers_alone(patches, module, debugger))
    mentioned: set[str] = set()

    def before_cell(info: Any) -> None:
        if debugger.is_started:
            with surviving("looking at the debugger's breakpoints"):
                _mention_idle_breakpoints(debugger.breakpoint_list, history, mentioned)

    listen(patches, shell, "pre_run_cell", before_cell)


def _leave_workers_alone(patches: Patches, pydev_monkey: Any, debugger: Any) -> None:
    """Has new processes start without the notebook's debugger.

    pydevd makes each child process connect to it and wait for a front end, but no notebook's front end attaches to a
    child. So `Pool(2).map(abs, [1])` hangs, with or without nbsafe.

    The public switches do not reach far enough. `debugpy.configure(subProcess=False)` comes too late if the debugger
    was on before `%load_ext nbsafe`. `pydevd.skip_subprocess_arg_patch()` holds for one thread, and pools start workers
    from threads of their own. This replaces the function through which pydevd reads the second one.
    """
    follows_children = pydev_monkey._get_apply_arg_patching

    def follows_children_unless_started_by_the_notebook() -> bool:
        # Someone who calls `debugpy.listen` themselves has an editor that does attach to children.
        return not debugger.debugpy_initialized and follows_children()

    patches.set_attribute(pydev_monkey, "_get_apply_arg_patching", follows_children_unless_started_by_the_notebook)


def _step_over_nbsafe(patches: Patches, tracer_class: Any) -> None:
    """Keeps stepping out of nbsafe's files, and out of the libraries that it calls to record a definition.

    pydevd has a setting for such rules, but it belongs to the front end, which sends it anew with each session.
    """
    file_type, is_filtered = tracer_class._internal_get_file_type, tracer_class.apply_files_filter

    def file_type_with_nbsafe_as_pydevd(self: Any, paths: tuple[str, ...]) -> Any:
        return self.PYDEV_FILE if os.path.normcase(paths[0]).startswith(_PACKAGE_FOLDER) else file_type(self, paths)

    def is_filtered_or_called_by_nbsafe(self: Any, frame: Any, *rest: Any) -> Any:
        if type(frame) is FrameType and _is_called_by_nbsafe(frame) and not self.in_project_scope(frame):
            return True
        return is_filtered(self, frame, *rest)

    patches.set_attribute(tracer_class, "_internal_get_file_type", file_type_with_nbsafe_as_pydevd)
    patches.set_attribute(tracer_class, "apply_files_filter", is_filtered_or_called_by_nbsafe)


def _is_called_by_nbsafe(frame: FrameType | None) -> bool:
    """Whether nbsafe stands between this frame and the cell, as it does for `ast` while a definition is recorded."""
    while frame is not None and frame.f_globals.get("__name__") != "__main__":
        if frame.f_code.co_filename.startswith(_NOTEBOOK_FOLDER):
            return True
        frame = frame.f_back
    return False


def _mention_idle_breakpoints(breakpoints: dict[str, list[object]], history: History, mentioned: set[str]) -> None:
    """Says, once, which cells must run again before their breakpoints can stop.

    A breakpoint belongs to a file that is named by a hash of the cell's text. The fix adds a marker without running
    the cell, so its functions go on running from the file of the old text.
    """
    for path, lines in list(breakpoints.items()):
        if not lines or path in history.files or path in mentioned or not os.path.isfile(path):
            continue
        shown = Path(path).read_text(encoding="utf-8", errors="replace")
        run = next((run for run in reversed(history.cells) if code_lines(run.raw) == code_lines(shown)), None)
        if run is not None and marker_in(shown) and not marker_in(run.raw):
            mentioned.add(path)
            print(f"Breakpoints in {cell_label(run.count)} cannot stop until you run it again with its new marker.")
