"""`%%portable` and `%portable`: reads each command's words, and hands the work to the module that does it.

Those modules are imported when a command is first used, so that `%load_ext nbsafe` stays quick.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import traceback
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from nbsafe.definitions.source.marker import SETUP, marker_in
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import History

_COMMANDS = ("add", "auto", "check", "debug", "export", "clean", "withdraw")
_USAGE = (
    "add [NAME ...], auto, auto off, check EXPR, export FILE.py [NAME ...] [--force], clean [--dry-run] [--all], "
    "debug [NUMBER], withdraw N"
)
_HELP = ("--help", "-h", "help")


def install(patches: Patches, shell: Any, cells: Cells, history: History) -> None:
    magics = PortableMagics(shell, cells, history)
    shell.register_magics(magics)

    def unregister() -> None:  # IPython has no function for this
        shell.configurables.remove(magics)
        shell.magics_manager.registry.pop(type(magics).__name__, None)
        for table in shell.magics_manager.magics.values():
            table.pop("portable", None)

    patches.on_undo(unregister)


@magics_class
class PortableMagics(Magics):
    """The docstrings of the two magics are their `--help`."""

    def __init__(self, shell: Any, cells: Cells, history: History) -> None:
        super().__init__(shell)
        self._shell, self._cells, self._origin, self._history = shell, cells, cells.origin, history

    @cell_magic("portable")  # type: ignore[arg-type]
    def mark(self, line: str, cell: str) -> None:
        """Make this cell's functions and classes work in worker processes.

        %%portable
            The cell runs as usual. Its definitions, and the globals they read, then go to any worker that needs them.
        %%portable --setup
            The whole cell also runs once in each worker: use it for library options and connections.

        The comment `# nbsafe: portable` does the same. See also `%portable --help`.
        """
        options = line.partition("#")[0].split()
        if options and options[0] in _HELP:
            return print(inspect.getdoc(self.mark))
        if options not in ([], [SETUP]):
            hint = " Did you mean `%portable`, with one %?" if options[0] in _COMMANDS else ""
            raise UsageError(f"%%portable does not take `{' '.join(options)}`; its only option is {SETUP}.{hint}")
        source = f"%%portable {' '.join(options)}\n{cell}"
        if (marker := marker_in(source)) and marker.is_half_setup:
            raise UsageError(
                f"only a part of this cell is marked {SETUP}, and workers run the whole of a set-up cell. "
                "Split the cell at its second marker, or keep one marker, on the first line."
            )
        # A typed marker never gets here: it is taken out before IPython looks for magics.
        result = self._shell.run_cell(source)
        if (error := result.error_before_exec or result.error_in_exec) is not None:
            error._render_traceback_ = list  # it has been shown; it is raised again only to stop the caller
            raise error
        return None

    @line_magic("portable")  # type: ignore[arg-type]
    @no_var_expand  # braces in an expression are Python's
    def command(self, line: str) -> object:
        """List and manage portable definitions.

        %portable
            List what is portable, and the globals that it takes along.
        %portable add [NAME ...]
            Make existing functions and classes portable, with those that they need. Nothing is run again.
            Without a name, it takes what the latest warning named.
        %portable auto, %portable auto off
            Treat the rest of this cell and every later cell as portable, or stop doing so.
        %portable check EXPR
            Load an object in a newly spawned process, as Windows and macOS would, and report.
        %portable debug [NUMBER]
            Run the task that failed in a worker again, in the kernel, so that %debug can look into it.
        %portable export FILE.py [NAME ...] [--force]
            Write these names, and what they need, as a module that works without nbsafe.
            Without a name, it writes every portable definition. --force replaces an existing file.
        %portable clean [--dry-run] [--all]
            Show what the store holds and free it. --all also removes what saved files may need.
        %portable withdraw N
            Stop workers from running the set-up cell In [N].

        To mark one cell, put %%portable on its first line. See also `%%portable --help`.
        """
        __tracebackhide__ = True
        name = line.split()[0] if line.strip() else ""
        rest = line.strip().removeprefix(name).strip()
        words = rest.partition("#")[0].split()
        if not name or name.startswith("#"):
            from nbsafe.notebook.magics.listing import show_listing

            show_listing(self._origin, self._history)
        elif name in _HELP or (name in _COMMANDS and words in (["--help"], ["-h"])):
            print(inspect.getdoc(self.command))
        elif name == "add":
            print(self._add(" ".join(words).replace(",", " ").split()))
        elif name == "auto" and words in ([], ["on"], ["off"]):
            print(self._switch_auto(on=words != ["off"]))
        elif name == "check":
            self._check(rest)
        elif name == "debug":
            from nbsafe.notebook.magics.debugging import run_again

            return run_again(words)
        elif name == "export":
            from nbsafe.notebook.magics.export import export

            print(export(self._origin, self._shell.var_expand(rest, depth=1)))
        elif name == "clean" and set(words) <= {"--dry-run", "--all"}:
            from nbsafe.notebook.magics.cleaning import clean

            print(clean(self._origin, everything="--all" in words, dry_run="--dry-run" in words))
        elif name == "withdraw":
            from nbsafe.notebook.magics.withdrawing import withdraw

            print(withdraw(self._origin, words))
        else:
            raise UsageError(
                f"%portable does not take `{line.strip()}`.{self._hint(name)} It takes nothing, or: {_USAGE}."
            )
        return None

    def _add(self, names: list[str]) -> str:
        """`%portable add`. Without names, it takes those of the latest warning."""
        from nbsafe.diagnostics import issued
        from nbsafe.notebook.adding import CannotAdd, add_names
        from nbsafe.notebook.fix import pool_state

        warning = None if names else issued.latest_fix()
        fix = warning.fix if warning else None
        if not names and not (fix and fix.add):
            raise UsageError("no warning has named anything to add. Say what, as in `%portable add my_function`.")
        try:
            lines = add_names(fix.add if fix else names, self._history, self._cells)
        except CannotAdd as error:
            raise UsageError(str(error)) from None
        broken = [name for name, value in list(self._origin.namespace.items()) if pool_state(value) == "broken"]
        lines += [f"`{name}` is broken. Make a new pool before you use it again." for name in broken]
        if fix and fix.new_pool and not broken:
            lines.append("The pool's workers are out of date. Make a new pool.")
        return "\n".join(lines)

    def _switch_auto(self, *, on: bool) -> str:
        self._history.auto = on
        if not on:
            return "From the next cell on, only cells with `%%portable` are portable. What is portable now stays so."
        with surviving("making the rest of a cell portable", "what the rest of this cell defines may not be portable"):
            self._cells.make_rest_of_cell_portable()
        return (
            "Every cell is portable from here on; `%portable auto off` ends that.\n"
            "For what was defined earlier, use `%portable add NAME`."
        )

    def _check(self, expression: str) -> None:
        """`%portable check`. A slip in the expression gets one line, and no traceback."""
        from nbsafe.notebook.guarding import check_expression
        from nbsafe.notebook.variables import not_defined

        try:
            ast.parse(expression or "None", mode="eval")
        except (SyntaxError, ValueError):
            raise UsageError(f"`{expression}` is not an expression. Try `%portable check my_function`.") from None
        try:
            check_expression(self._shell, expression)
        except Exception as error:
            steps = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if steps[-1].f_code.co_name != "<module>" or steps[-1].f_globals is not self._origin.namespace:
                raise  # not the expression's own fault, so the traceback is worth seeing
            if isinstance(error, NameError):
                raise UsageError(not_defined(str(error.name), self._origin)) from None
            raise UsageError(f"`{expression}` raised {type(error).__name__}: {error}") from None

    def _hint(self, word: str) -> str:
        """A guess at what was meant by a word that is no command."""
        if word == SETUP:
            return " To mark a cell, put %%portable, with two %, on its first line."
        if word not in _COMMANDS and word in self._origin.namespace:
            return f" Did you mean `%portable add {word}`?"
        similar = [] if word in _COMMANDS else difflib.get_close_matches(word, _COMMANDS, n=1)
        return f" Did you mean `{similar[0]}`?" if similar else ""
