"""The kernel's side of the JupyterLab extension.

The extension asks a question by opening a comm, gets one message in answer, and closes the comm. Nothing is kept
between questions, so a page reload or a second browser tab needs no handling.
"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nbsafe.hooks.faults import log_fault
from nbsafe.hooks.patches import Patches
from nbsafe.notebook import debugger

if TYPE_CHECKING:
    from nbsafe.notebook.cells import Cells
    from nbsafe.notebook.history import History

COMM_TARGET = "nbsafe"

MISSING_EXTENSION = (
    "nbsafe was installed without its JupyterLab extension, so its warnings have no underline and no one-click fix.\n"
    "To get them, install Node.js (20.19+, 22.13+ or 24+) and run your `pip install` command again with\n"
    "`--force-reinstall --no-deps --no-cache-dir`. Then reload the page. This is said only once."
)


def install(patches: Patches, shell: Any, cells: Cells, history: History) -> None:
    manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)
    if manager is None:
        return  # terminal IPython

    def reply(comm: Any, message: dict[str, Any]) -> None:
        try:
            comm.send({"answer": _answer(message["content"]["data"], cells, history)})
        except Exception:
            log_fault("answering JupyterLab")
            comm.send({"answer": None})

    patches.set_item(manager.targets, COMM_TARGET, reply)
    debugger.install(patches)
    if find_spec("jupyterlab") is not None and not _extension_is_installed():
        _mention_missing_extension(patches, shell)


def _answer(question: object, cells: Cells, history: History) -> dict[str, Any] | None:
    match question:
        case {"about": "diagnostic" | "fix" | "adding" as about, "id": str(identifier)}:
            # Anyone can write a saved output, so nothing is added, edited or run but what this copy says.
            from nbsafe.diagnostics.issued import lookup

            warning = lookup(identifier)
            if about == "diagnostic" or warning is None or warning["fix"] is None:
                return warning if about == "diagnostic" else None
            return _fix(warning, cells, history, add=about == "adding")
        case {"about": "cell", "id": str(identifier)} if identifier in history.runs_by_id:
            from nbsafe.notebook.magics.cell_summary import CellSummary

            run = history.runs_by_id[identifier]
            summary = CellSummary(run, history, cells.origin)
            return summary.as_json() if run.portable or summary.portable else None
    return None


def _fix(warning: dict[str, Any], cells: Cells, history: History, *, add: bool) -> dict[str, Any]:
    from nbsafe.notebook.in_place.fix import propose
    from nbsafe.notebook.in_place.timeline import Timeline

    try:
        return propose(warning, Timeline(history), cells, add=add)
    except Exception as error:
        log_fault("making definitions portable for JupyterLab's button")
        return {"refusal": f"The fix failed inside nbsafe ({type(error).__name__}). `%portable add` shows where."}


def _extension_is_installed() -> bool:
    from jupyter_core.paths import jupyter_path

    return any(os.path.isfile(path) for path in jupyter_path("labextensions", "nbsafe", "package.json"))


def _mention_missing_extension(patches: Patches, shell: Any) -> None:
    """pip hides the warning of the build hook, so it is given again here."""

    def mention(*_: object) -> None:
        if _first_time_in_this_environment():
            print(MISSING_EXTENSION)

    def mention_late(*_: object) -> None:
        waiting.undo()
        mention()

    if shell.parent_header:
        mention()
        return
    # Loaded from a configuration file: nobody sees what is printed before the first cell.
    waiting = Patches()
    waiting.add(shell.events.callbacks["post_run_cell"], mention_late)
    patches.on_undo(waiting.undo)


def _first_time_in_this_environment() -> bool:
    import xxhash

    from nbsafe.definitions.store import private_folder

    try:
        name = xxhash.xxh64_hexdigest(os.fsencode(sys.prefix))
        (private_folder("notices") / f"no-extension-{name}").touch(exist_ok=False)
    except OSError:  # said already, or there is nowhere to remember it, and then it would be said every time
        return False
    return True
