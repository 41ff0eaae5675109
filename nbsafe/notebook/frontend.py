"""The kernel's side of the JupyterLab extension.

The extension asks a question by opening a comm, gets one message in answer, and closes the comm. Nothing is kept
between questions, so a page reload or a second browser tab needs no handling.
"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nbsafe.runtime.faults import log_fault
from nbsafe.runtime.patches import Patches

if TYPE_CHECKING:
    from nbsafe.notebook.history import History

COMM_TARGET = "nbsafe"

MISSING_EXTENSION = (
    "nbsafe was installed without its JupyterLab extension, so its warnings have no underline and no one-click fix.\n"
    "To get them, install Node.js (20.19+, 22.13+ or 24+) and run your `pip install` command again with\n"
    "`--force-reinstall --no-deps --no-cache-dir`. Then reload the page. This is said only once."
)


def install(patches: Patches, shell: Any, history: History) -> None:
    manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)
    if manager is None:
        return  # terminal IPython

    def reply(comm: Any, message: dict[str, Any]) -> None:
        try:
            comm.send({"answer": _answer(message["content"]["data"], history)})
        except Exception:
            log_fault("answering JupyterLab")
            comm.send({"answer": None})

    patches.set_item(manager.targets, COMM_TARGET, reply)
    if find_spec("jupyterlab") is not None and not _extension_is_installed():
        _mention_missing_extension(patches, shell)


def _answer(question: dict[str, Any], history: History) -> dict[str, Any] | None:
    if question["about"] == "diagnostic":
        # Anyone can write a saved output, so the extension edits and runs only what this copy says.
        from nbsafe.diagnostics.issued import lookup

        return lookup(question["id"])
    if question["about"] == "cell":
        run = history.runs_by_id.get(question["id"])
        if run is not None and run.portable:
            from nbsafe.notebook.magics.listing import summarize

            return {"source": run.raw, **summarize(list(run.definitions.values()))}
    return None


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

    from nbsafe.storage.store import private_folder

    try:
        name = xxhash.xxh64_hexdigest(os.fsencode(sys.prefix))
        (private_folder("notices") / f"no-extension-{name}").touch(exist_ok=False)
    except OSError:  # said already, or there is nowhere to remember it, and then it would be said every time
        return False
    return True
