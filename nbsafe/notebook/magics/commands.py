"""`%%portable` and `%portable`."""

from __future__ import annotations

from typing import Any

from IPython.core.error import UsageError

from nbsafe.analysis.marker import SETUP
from nbsafe.notebook.history import History
from nbsafe.runtime.patches import Patches
from nbsafe.sending.origin import Origin

_COMMANDS = "auto, auto off, check EXPR, export FILE.py [--force], clean [--dry-run] [--all]"


def install(patches: Patches, shell: Any, origin: Origin, history: History) -> None:
    magics = _Magics(shell, origin, history)
    patches.set_item(shell.magics_manager.magics["cell"], "portable", magics.mark)
    patches.set_item(shell.magics_manager.magics["line"], "portable", magics.command)


class _Magics:
    def __init__(self, shell: Any, origin: Origin, history: History) -> None:
        self._shell, self._origin, self._history = shell, origin, history

    def mark(self, line: str, cell: str) -> None:
        """Make this cell's functions and classes work in worker processes.

        %%portable
            The cell runs as usual. Its definitions, and the globals they read, then go to any worker that needs them.
        %%portable --setup
            The whole cell also runs once in each worker: use it for library options and connections.

        The comment `# nbsafe: portable` does the same. See also `%portable?`.
        """
        options = line.partition("#")[0].split()
        if options not in ([], [SETUP]):
            hint = (
                " Did you mean `%portable`, with one %?" if options[0] in ("auto", "check", "export", "clean") else ""
            )
            raise UsageError(f"%%portable does not take `{' '.join(options)}`; its only option is {SETUP}.{hint}")
        # A typed marker never gets here: it is taken out before IPython looks for magics.
        result = self._shell.run_cell(f"%%portable {' '.join(options)}\n{cell}")
        if (error := result.error_before_exec or result.error_in_exec) is not None:
            error._render_traceback_ = list  # it has been shown; it is raised again only to stop the caller
            raise error

    def command(self, line: str) -> None:
        """List and manage portable definitions.

        %portable
            List what is portable, and the globals that it takes along.
        %portable auto, %portable auto off
            Treat every later cell as portable, or stop doing so.
        %portable check EXPR
            Load an object in a newly spawned process, as Windows and macOS would, and report.
        %portable export FILE.py [--force]
            Write the definitions as a plain module. --force replaces an existing file.
        %portable clean [--dry-run] [--all]
            Show what the store holds and free it. --all also removes what saved files may need.
        """
        name, _, rest = line.strip().partition(" ")
        words = rest.partition("#")[0].split()
        if not name or name.startswith("#"):
            from nbsafe.notebook.magics.listing import listing

            print(listing(self._origin, auto=self._history.auto))
        elif name == "auto" and words in ([], ["on"], ["off"]):
            self._history.auto = words != ["off"]
        elif name == "check":
            from nbsafe.notebook.guarding import check_expression

            check_expression(self._shell, rest)
        elif name == "export":
            from nbsafe.notebook.magics.export import export

            print(export(self._origin, self._shell.var_expand(rest, depth=1)))
        elif name == "clean" and set(words) <= {"--dry-run", "--all"}:
            from nbsafe.notebook.magics.cleaning import clean

            print(clean(self._origin, everything="--all" in words, dry_run="--dry-run" in words))
        else:
            hint = " To mark a cell, put %%portable, with two %, on its first line." if name == SETUP else ""
            raise UsageError(f"%portable does not take `{line.strip()}`. It takes nothing, or: {_COMMANDS}.{hint}")

    setattr(command, "_ipython_magic_no_var_expand", True)  # noqa: B010  (braces in an expression are Python's)
