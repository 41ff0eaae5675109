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

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nbsafe.hooks.faults import log_fault, surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook import debugger, edits
from nbsafe.notebook.history import History, listen

if TYPE_CHECKING:
    from nbsafe.notebook.cells import Cells

COMM_TARGET = "nbsafe"

MISSING_EXTENSION = (
    "nbsafe was installed without its JupyterLab extension, so its warnings have no underline and no one-click fix.\n"
    "To get them, install Node.js (20.19+, 22.13+ or 24+) and run your `pip install` command again with\n"
    "`--force-reinstall --no-deps --no-cache-dir`. Then reload the page. This is said only once."
)


def install(patches: Patches, shell: Any, cells: Cells, history: History) -> None:
    """Starts answering the extension. Terminal IPython has no comms, and gets none of this."""
    manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)
    if manager is None:
        return

    def reply(comm: Any, message: dict[str, Any]) -> None:
        answer = None
        with surviving("answering JupyterLab"):
            answer = _answer(message["content"]["data"], cells, history)
        comm.send({"answer": answer})

    manager.register_target(COMM_TARGET, reply)
    patches.on_undo(lambda: manager.unregister_target(COMM_TARGET, reply))
    debugger.install(patches, shell, history)
    if find_spec("jupyterlab") is not None and not _extension_is_installed():
        _mention_missing_extension(patches, shell)


def _answer(question: object, cells: Cells, history: History) -> object:
    """The answer to one question, as JSON. None for one that this version does not know."""
    # Imported at the first question, so that `%load_ext nbsafe` stays quick.
    from nbsafe.diagnostics import issued
    from nbsafe.notebook.magics.cell_summary import tooltip

    match question:
        case {"about": "diagnostic", "id": str(identifier)}:
            return issued.find(identifier) is not None
        case {"about": "fix" | "adding" as about, "ids": [str(), *_] as identifiers}:
            return _fix(identifiers, cells, history, add=about == "adding")
        case {"about": "cell", "id": str(identifier), "source": str(source)}:
            return tooltip(identifier, source, history, cells.origin)
        case {"about": "marker", "id": str(identifier), "source": str(source)} if identifier in history.runs_by_id:
            run = history.runs_by_id[identifier]
            run.lines_added = edits.lines_added(run.raw, source)
    return None


def _fix(identifiers: list[str], cells: Cells, history: History, *, add: bool) -> dict[str, Any] | None:
    """Plans the fix for a cell's cards, of which the first was clicked, and with `add` carries it out.

    Anyone can write a saved output, so only this kernel's own copies of the diagnostics count.
    """
    from nbsafe.diagnostics import issued
    from nbsafe.notebook.fix import propose

    clicked, *others = map(issued.find, identifiers)
    if clicked is None or clicked.fix is None:
        return None
    of_the_same_run = [each for each in others if each and each.fix and each.fix.rerun == clicked.fix.rerun]
    try:
        return propose([clicked, *of_the_same_run], history, cells, add=add)
    except Exception as error:
        log_fault("making definitions portable for JupyterLab's button")
        return {"refusal": f"The fix failed inside nbsafe ({type(error).__name__}). `%portable add` shows where."}


def _extension_is_installed() -> bool:
    """Whether the built extension is in any of the folders from which this environment's JupyterLab loads them."""
    from jupyter_core.paths import jupyter_path  # which JupyterLab has, but IPython alone may lack

    return any(os.path.isfile(path) for path in jupyter_path("labextensions", "nbsafe", "package.json"))


def _mention_missing_extension(patches: Patches, shell: Any) -> None:
    """Says that the extension was not built, and how to get it. pip hides the build hook's own warning."""
    is_due = True

    def mention(*_: object) -> None:
        nonlocal is_due
        if is_due and _first_time_in_this_environment():
            print(MISSING_EXTENSION)
        is_due = False

    if shell.parent_header:
        mention()
    else:  # loaded from a configuration file, and nobody sees what is printed before the first cell
        listen(patches, shell, "post_run_cell", mention)


def _first_time_in_this_environment() -> bool:
    """True once for each Python environment. An empty file in the store remembers it."""
    import xxhash

    from nbsafe.definitions.store import private_folder

    try:
        name = xxhash.xxh64_hexdigest(os.fsencode(sys.prefix))
        (private_folder("notices") / f"no-extension-{name}").touch(exist_ok=False)
    except OSError:  # said already, or there is nowhere to remember it, and then it would be said every time
        return False
    return True
