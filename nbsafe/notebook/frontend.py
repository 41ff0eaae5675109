"""The kernel's side of the JupyterLab extension.

The extension asks a question by opening a comm, gets one message in answer, and closes the comm. Nothing is kept
between questions, so a page reload or a second browser tab needs no handling. labextension/src/kernel.ts asks them,
and has the types of the answers.

    about         with          answer
    diagnostic    id            whether this kernel issued it
    fix           ids           what fixing those diagnostics would come to
    adding        ids           the same, after making their definitions portable
    cell          id, source    what the cell's tooltip shows
    marker        id, source    none: the cell got or lost its marker without being run
"""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from importlib.util import find_spec
from typing import Any

from nbsafe.definitions.source.marker import code_lines
from nbsafe.definitions.store import private_folder
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook import debugger
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import listen

COMM_TARGET = "nbsafe"
MISSING_EXTENSION = (
    "nbsafe was installed without its JupyterLab extension, so its warnings have no underline and no one-click fix.\n"
    "To get them, install Node.js (20.19+, 22.13+ or 24+) and run your `pip install` command again with\n"
    "`--force-reinstall --no-deps --no-cache-dir`. Then reload the page. This is said only once."
)


def install(patches: Patches, cells: Cells) -> None:
    """Starts answering the extension. Terminal IPython has no comms, and gets none of this."""
    manager = getattr(getattr(cells.shell, "kernel", None), "comm_manager", None)
    if manager is None:
        return

    def reply(comm: Any, message: dict[str, Any]) -> None:
        answer = None
        with surviving("answering JupyterLab"):
            answer = _answer(message["content"]["data"], cells)
        comm.send({"answer": answer})

    manager.register_target(COMM_TARGET, reply)
    patches.on_undo(lambda: manager.unregister_target(COMM_TARGET, reply))
    debugger.install(patches, cells.shell, cells.history)
    if find_spec("jupyterlab") is not None:
        from jupyter_core.paths import jupyter_path  # which JupyterLab has, but IPython alone may lack

        if not any(map(os.path.isfile, jupyter_path("labextensions", "nbsafe", "package.json"))):
            listen(patches, cells.shell, "post_run_cell", _mention_missing_extension)


def _answer(question: object, cells: Cells) -> object:
    """The answer to one question, as JSON. None for one that this version does not know."""
    # Imported at the first question, so that `%load_ext nbsafe` stays quick.
    from nbsafe.diagnostics import issued
    from nbsafe.notebook import fix
    from nbsafe.notebook.magics import listing

    match question:
        case {"about": "diagnostic", "id": str(identifier)}:
            return issued.find(identifier) is not None
        case {"about": "fix" | "adding" as about, "ids": [str(), *_] as identifiers}:
            with surviving("making definitions portable for JupyterLab's button"):
                return fix.propose(identifiers, cells, add=about == "adding")
            return {"refusal": "The fix failed inside nbsafe. `%portable add` shows where."}
        case {"about": "cell", "id": str(identifier), "source": str(source)}:
            return listing.tooltip(identifier, source, cells)
        case {"about": "marker", "id": str(key), "source": str(source)} if run := cells.history.runs_by_id.get(key):
            moved = len(source.rstrip().splitlines()) - len(run.raw.rstrip().splitlines())
            run.lines_added = moved if code_lines(source) == code_lines(run.raw) else 0
    return None


def _mention_missing_extension(result: object) -> None:
    """Says, once for each Python environment, that the extension was not built. pip hides the build's own warning.

    It waits for the end of a cell: if a configuration file loads nbsafe, nobody sees what is printed before that.
    """
    with contextlib.suppress(OSError):  # said already; or there is nowhere to remember it, and it would never stop
        (private_folder("notices") / f"no-extension-{zlib.crc32(os.fsencode(sys.prefix)):x}").touch(exist_ok=False)
        print(MISSING_EXTENSION)
