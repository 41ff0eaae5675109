"""Follows each cell through IPython, in the kernel.

1. An input transformer turns the marker into a comment, so that the cell runs as any other.
2. An AST transformer rewrites the cell, so that its resets (`resets.py`) and definitions (`recording/`) are seen as
   they run. Every cell is recorded; a portable one's definitions are also published.
3. After the cell, nbsafe lets go of whatever the notebook no longer has.
"""

from __future__ import annotations

import ast
import importlib
from threading import get_ident
from typing import Any

from IPython.core.compilerop import CachingCompiler

from nbsafe.definitions import modules, registry
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.source import statements, strings
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.marker import SETUP, marker_in, remove_marker
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, ParsedCode, history_of, listen
from nbsafe.notebook.recording import recorder
from nbsafe.notebook.recording.candidates import CellCode
from nbsafe.notebook.recording.unmarked import Recording
from nbsafe.notebook.resets import Resets
from nbsafe.snapshot.sending.origin import Origin

_NOT_CURRENT = "workers and saved files may miss what this cell changed"


class Cells:
    """Rewrites one shell's cells as they run, and keeps the `Origin` from which snapshots of that notebook are built.

    It outlives `%reload_ext`, so that what was portable stays so. It is itself the AST transformer: see `visit`.
    """

    def __init__(self, shell: Any) -> None:
        self.shell, self.history, self.origin = shell, history_of(shell), Origin(shell.user_global_ns)
        self.recordings: dict[object, Recording] = {}  # of unmarked statements, in the order in which they ran
        self._resets = Resets(self.origin)
        self._until_cell_ends = Patches()
        self.origin.shell_values = shell.user_ns_hidden
        self.origin.before_snapshot = self._resets.count
        self.history.when_deleted = self._withdraw_deleted_setup
        registry.origins[self.origin.session] = self.origin

    def install(self, patches: Patches) -> None:
        """Reads the cells that have run so far, and starts to follow the rest."""
        shell, current = self.shell, self.history.current
        for run in self.history.cells:
            with surviving("reading the cells that ran before nbsafe was loaded"):
                self._read(Cell(run.raw, None, None).tree, run.raw)  # `run` would keep the tree
        patches.add(shell.input_transformer_manager.cleanup_transforms, remove_marker, first=True)
        patches.add(shell.ast_transformers, self, first=True)
        listen(patches, shell, "post_run_cell", lambda result: self._after_run())
        # A silent request, such as a variable inspector's, has no current cell and fires no `post_run_cell`.
        listen(patches, shell, "post_execute", lambda: None if self.history.current else self._after_run())
        patches.on_undo(self.origin.imports.patches.undo)
        patches.on_undo(self._until_cell_ends.undo)
        self._resets.install(patches)
        clear_namespace = shell.reset

        def reset(*args: Any, **named: Any) -> None:
            """Makes `%reset` forget the set-up cells and portable names too. IPython has no event for it."""
            clear_namespace(*args, **named)
            self.origin.namespace.setdefault("__spec__", None)  # multiprocessing reads it to start any process
            self.origin.forget_cells()
            self._tidy()

        patches.set_attribute(shell, "reset", reset)
        if current is not None and not current.is_recorded:
            self._record_rest_of_cell(current)

    def _record_rest_of_cell(self, run: CellRun) -> None:
        """Covers the statements below `%load_ext nbsafe` in its own cell.

        IPython has run its AST transformers on that cell already. But it compiles each statement only when its turn
        comes, so until the cell ends they are rewritten there.
        """
        compile_statement = CachingCompiler.__call__

        def rewrite_and_compile(compiler: Any, tree: Any, filename: str, *rest: Any, **named: Any) -> Any:
            if filename in run.files and isinstance(tree, ast.Module | ast.Interactive):
                statement = ast.Module(tree.body, [])  # it shares the list, which is rewritten in place
                self.history.parsed[statement] = ParsedCode(run.files[filename], filename, is_whole=False)
                self.visit(statement)
            return compile_statement(compiler, tree, filename, *rest, **named)

        self._until_cell_ends.set_attribute(CachingCompiler, "__call__", rewrite_and_compile)

    def visit(self, tree: ast.Module) -> ast.Module:
        """The AST transformer. IPython calls it on each cell, and on the body of magics such as `%%time`."""
        run = self.history.current or CellRun("", None, None, auto=self.history.settings.auto)
        with surviving("preparing a cell", "what this cell defines may not be portable" if run.portable else ""):
            if isinstance(tree, ast.Module) and (parsed := self.history.parsed.pop(tree, None)):
                self._prepare(tree, parsed, run)
        return tree

    def _prepare(self, tree: ast.Module, parsed: ParsedCode, run: CellRun) -> None:
        """Rewrites a tree that is about to run as part of this cell.

        One cell may bring several trees. Under `%%time` the first is only a call of the magic, and the second is the
        magic's body. Each tree with code of its own gets a `Recorder`, which publishes if the code is portable.
        """
        origin, (source, filename, is_whole) = self.origin, parsed
        run.is_recorded, origin.running_cell = True, tree
        self._read(tree, source)
        if not run.setup:
            origin.setups.remove_cell(run.cell_id)  # it may have been a set-up cell when it last ran
        if not tree.body or (len(tree.body) == 1 and source.startswith("get_ipython().run_cell_magic(")):
            return  # if the magic runs its body as Python, that comes here in turn
        if filename is None:  # a name of its own, so that a worker's traceback can show the right cell's lines
            filename = f"<timed cell {len(self.history.files)}>"
            self.history.add_file(run, filename, source)
        running = recorder.Recorder(CellCode(origin, run, source, filename, tree), self.recordings)
        marker = marker_in(source)
        if run.portable or self.history.settings.auto or marker:
            self.make_portable(running)
        else:
            origin.portable_names.difference_update(running.code.binds)
        # Above another cell magic the marker is dropped from the source. The first tree with code is then the set-up.
        if is_whole and (SETUP in marker.options if marker else run.setup and not run.has_begun_setup):
            from nbsafe.notebook.recording.publishing import SetupCell  # it needs the picklers

            run.has_begun_setup, running.setup = True, SetupCell(running.code, tree)
        # Resets matter only once something is portable, which a `%portable` in this very code may bring about.
        if registry.any_portable() or "portable" in source:
            shows_last = self.shell.ast_node_interactivity == "last_expr_or_assign"
            self._resets.instrument(tree, is_portable=running.is_portable, shows_last=shows_last)
        running.instrument(tree)

    def _read(self, tree: ast.Module, source: str) -> None:
        """Notes what later snapshots must know of this code, whether or not it is portable."""
        for statement in statements.in_scope(tree.body):
            if isinstance(statement, ast.Import) or (isinstance(statement, ast.ImportFrom) and not statement.level):
                _note_import(statement, self.origin)
        if "@" in source or "~" in source:
            _note_strings(tree, self.origin)
        self._resets.note_functions(tree)
        self.origin.lists_subclasses |= "__subclasses__" in source
        self.origin.revision += 1

    def make_portable(self, running: recorder.Recorder) -> None:
        """From its next statement on, the code's definitions are published, and its lambdas go by value."""
        self.add_portable_code(running.code.filename)
        self.origin.portable_names.update(running.code.binds)
        running.is_portable = True

    def add_portable_code(self, filename: str, lines: range | None = None) -> None:
        """Lets the functions that were compiled from these lines, or from the whole file, go to workers by value."""
        importlib.import_module(PACKAGE)
        # The name of a timed cell is nbsafe's own. The kernel's code carries the one that `%time` gives every body.
        for name in (filename, "<timed exec>", "<timed eval>") if filename.startswith("<timed cell") else [filename]:
            registry.add_portable_file(name, lines)
        self.origin.revision += 1

    def _withdraw_deleted_setup(self, cell_id: str) -> None:
        """Stops workers from running a set-up cell that is no longer in the notebook, and says so."""
        if setup := self.origin.setups.of_cell(cell_id):
            self.origin.setups.withdraw(setup)
            self.origin.revision += 1
            advice = "If you merged it, run the new cell."
            print(f"Workers no longer run the set-up cell {setup.cell}, which was deleted or merged. {advice}")

    def _after_run(self) -> None:
        """Counts the cell's resets, and lets go of what it no longer needs.

        It runs after each cell, and after a magic's body that ran as one. Only in the second case is there still a
        current cell, since the log's own callback has run first. Another subshell may be running one on its own thread.
        """
        if self.history.running is self.history.current:
            self.origin.running_cell = None  # it takes a hundred times the memory of its text
        if self.history.running is None:
            self._until_cell_ends.undo()
        for number, running in list(recorder.running.items()):
            if running.thread == get_ident() and self.history.current is None:
                del recorder.running[number]
        with surviving("finishing a cell", _NOT_CURRENT if registry.any_portable() else ""):
            self._resets.count()
            self._tidy()

    def _tidy(self) -> None:
        """Lets go of what the notebook no longer has, and writes the files of new generated modules."""
        for key in [key for key, recording in list(self.recordings.items()) if recording.made() is ABSENT]:
            self.recordings.pop(key, None)
        if registry.any_portable():
            from nbsafe.snapshot.sending import forks, snapshots

            modules.write_files()
            snapshots.tidy(self.origin)
            forks.release()


def _note_import(statement: ast.Import | ast.ImportFrom, origin: Origin) -> None:
    """Notes where each imported name comes from, before the cell runs, so that a worker can import it too."""
    imports, module = origin.imports, getattr(statement, "module", None)
    for alias, (name, full_name) in zip(statement.names, statements.imports_of(statement), strict=True):
        imports.expect(module or alias.name)
        if module and name == "*":
            imports.stars[:] = dict.fromkeys([module, *imports.stars])  # the latest wins
            continue
        origin.import_statements[name] = (f"from {module} import " if module else "import ") + ast.unparse(alias)
        package, _, attribute = full_name.rpartition(".")
        if package:
            imports.names[name] = (package, attribute)
        if not module and "." in alias.name:
            imports.submodules.add(alias.name)


def _note_strings(tree: ast.Module, origin: Origin) -> None:
    """Notes the names in the queries and formulas that a cell spells out, since a task may get one as its argument.

    Taking them from the source spares each call a look through all of its arguments' strings.
    """
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "_" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            text = node.value
        else:
            continue
        origin.names_in_queries.update(strings.names_in_query(text))
        origin.names_in_formulas.update(strings.words_in(text) if strings.is_a_formula(text) else ())
