"""`%%portable` and `%portable`: reads each command's words, and hands the work to the module that does it.

Those modules are imported at the first command, so that `%load_ext nbsafe` stays quick.
"""

from __future__ import annotations

import inspect

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets.config import Config

from nbsafe.definitions.source.marker import SETUP, marker_in
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.guarding import check_expression
from nbsafe.notebook.recording import recorder
from nbsafe.notebook.variables import not_defined

_USAGE = (
    "add [NAME ...], auto, auto off, check EXPR, export FILE.py [NAME ...] [--force], clean [--dry-run] [--all], "
    "debug [NUMBER], withdraw N"
)


def install(patches: Patches, cells: Cells) -> None:
    """Adds the magics. IPython has no way to remove what `register_magics` adds, so they go into its tables here."""
    magics, manager = PortableMagics(cells), cells.shell.magics_manager
    for kind, table in magics.magics.items():
        patches.set_item(manager.magics[kind], "portable", table["portable"])
    patches.on_undo(lambda: cells.shell.configurables.remove(magics))


@magics_class
class PortableMagics(Magics):
    """The docstrings of the two magics are their `--help`."""

    def __init__(self, cells: Cells) -> None:
        super().__init__(cells.shell)
        self._cells = cells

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
        if options in (["--help"], ["-h"], ["help"]):
            return print(inspect.getdoc(self.mark))
        if options not in ([], [SETUP]):
            raise UsageError(f"%%portable takes only {SETUP}, not `{line}`. Commands go after `%portable`, with one %.")
        if (marker := marker_in(cell)) and marker.is_half_setup:
            raise UsageError(
                f"only a part of this cell is marked {SETUP}, and workers run the whole of a set-up cell. "
                "Split the cell at its second marker, or keep one marker, on the first line."
            )
        # Only `run_cell_magic` gets here. A typed marker is taken out before IPython looks for magics.
        result = self._cells.shell.run_cell(f"%%portable {' '.join(options)}\n{cell}")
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
        from nbsafe.notebook import adding
        from nbsafe.notebook.magics import cleaning, debugging, export, listing

        cells, rest = self._cells, "".join(line.strip().split(maxsplit=1)[1:])
        match line.partition("#")[0].split():
            case []:
                listing.show_listing(cells)
            case ["help"] | ["--help" | "-h"] | [_, "--help" | "-h"]:
                print(inspect.getdoc(self.command))
            case ["add", *words]:
                print(*adding.add(" ".join(words).replace(",", " ").split(), cells), sep="\n")
            case ["auto", *words] if words in ([], ["on"], ["off"]):
                print(self._switch_auto(on=words != ["off"]))
            case ["check", *_]:
                try:
                    check_expression(cells.shell, rest)
                except (NameError, SyntaxError, AttributeError) as error:  # a slip gets one line, and no traceback
                    if type(error) is NameError and error.name:
                        raise UsageError(not_defined(error.name, cells.origin)) from None
                    raise UsageError(f"`{rest}` raised {type(error).__name__}: {error}") from None
            case ["debug", *words]:
                return debugging.run_again(words)
            case ["export", *_]:
                print(export.export(cells.origin, cells.shell.var_expand(rest, depth=1)))
            case ["clean", *words] if set(words) <= {"--dry-run", "--all"}:
                print(cleaning.clean(cells.origin, everything="--all" in words, dry_run="--dry-run" in words))
            case ["withdraw", *words]:
                print(self._withdraw([f"In [{word}]" for word in dict.fromkeys(words)]))
            case [name] if name in cells.origin.namespace:
                raise UsageError(f"`{name}` is no command. Did you mean `%portable add {name}`?")
            case _:
                raise UsageError(f"%portable does not take `{line.strip()}`. It takes nothing, or: {_USAGE}.")
        return None

    def _switch_auto(self, *, on: bool) -> str:
        """`%portable auto`. It sets the setting as `%config` does, since any `%config` applies the old ones again."""
        history = self._cells.history
        history.settings.update_config(Config({"NBSafe": {"auto": on}}))
        if not on:
            return "From the next cell on, only cells with `%%portable` are portable. What is portable now stays so."
        # Nothing need be rewritten again: marked or not, this cell's statements already report to a recorder.
        for running in [each for each in recorder.running.values() if each.code.run is history.current]:
            self._cells.make_portable(running)
        earlier = "For what was defined earlier, use `%portable add NAME`."
        return f"Every cell is portable from here on; `%portable auto off` ends that.\n{earlier}"

    def _withdraw(self, labels: list[str]) -> str:
        """`%portable withdraw`, for front ends that do not say when a set-up cell is edited or deleted."""
        origin = self._cells.origin
        setups = {setup.cell: setup for setup in origin.setups}
        if not labels or not setups.keys() >= set(labels):
            known = f"The set-up cells are {', '.join(setups)}." if setups else "There is none."
            raise UsageError(f"give the number of a set-up cell, as in `%portable withdraw 3` for In [3]. {known}")
        for label in labels:
            origin.setups.withdraw(setups[label])
        origin.revision += 1
        return f"Workers will no longer run {', '.join(labels)}. What it has done, in any process, stays."
