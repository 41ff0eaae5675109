"""Follows each cell through IPython, in the kernel.

1. An input transformer turns the marker into a comment, so that the cell runs as any other.
2. An AST transformer rewrites the cell, so that its resets (`resets.py`) and definitions (`recording/`) are seen as
   they run. Every cell is recorded; a portable one's definitions are also published.
3. After the cell, nbsafe lets go of whatever the notebook no longer has.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import itertools
from typing import TYPE_CHECKING, Any

from IPython.core.compilerop import CachingCompiler

from nbsafe.definitions import modules, registry
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.source import statements, strings
from nbsafe.definitions.source.marker import SETUP, marker_in, remove_marker
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History, ParsedCode, listen
from nbsafe.notebook.recording import recorder
from nbsafe.notebook.recording.candidates import CellCode, instrument
from nbsafe.notebook.recording.makers import Names
from nbsafe.notebook.recording.unmarked import Recordings
from nbsafe.notebook.resets import Resets
from nbsafe.snapshot.sending.origin import Origin

if TYPE_CHECKING:  # these need the picklers, which are imported only once some code is portable
    from nbsafe.notebook.recording.module_files import ModuleFiles
    from nbsafe.notebook.recording.publishing import Publisher

_TIMED_FILES = ("<timed exec>", "<timed eval>")  # the names under which `%time` compiles every body
_NOT_PORTABLE = "what this cell defines may not be portable"
_NOT_CURRENT = "workers and saved files may miss what this cell changed"


class Cells:
    """Rewrites one shell's cells as they run, and keeps the `Origin` from which snapshots of that notebook are built.

    It outlives `%reload_ext`, so that what was portable stays so. It is itself the AST transformer: see `visit`.
    """

    def __init__(self, shell: Any, history: History) -> None:
        self.origin = Origin(shell.user_global_ns)
        self.recordings = Recordings(self.origin)
        self._shell, self._history = shell, history
        self._resets = Resets(self.origin, history)
        self._unread: list[str] = []  # cells with imports that ran before nbsafe was loaded
        self._until_cell_ends = Patches()
        self._timed_cells = itertools.count(1)
        self.origin.shell_values = shell.user_ns_hidden
        self.origin.before_snapshot = self._resets.count
        registry.origins[self.origin.session] = self.origin

    def install(self, patches: Patches) -> None:
        shell = self._shell
        self._unread = [source for source in shell.history_manager.input_hist_parsed if "import" in source]
        patches.add(shell.input_transformer_manager.cleanup_transforms, remove_marker, first=True)
        patches.add(shell.ast_transformers, self, first=True)
        patches.add(self._history.when_deleted, self._withdraw_deleted_setup)
        listen(patches, shell, "post_run_cell", self._after_run)
        listen(patches, shell, "post_execute", self._after_silent_run)
        patches.on_undo(self.origin.imports.patches.undo)
        self._resets.install(patches)
        self._follow_reset_magic(patches)
        if self._history.current is not None and not self._history.current.is_recorded:
            self._record_rest_of_cell(patches, self._history.current)

    def _follow_reset_magic(self, patches: Patches) -> None:
        """Makes `%reset` forget the set-up cells and portable names too. IPython has no event for it."""
        clear_namespace = self._shell.reset

        def reset(*args: Any, **named: Any) -> None:
            clear_namespace(*args, **named)
            self.origin.namespace.setdefault("__spec__", None)  # multiprocessing reads it to start any process
            self.origin.forget_cells()
            self._tidy()

        patches.set_attribute(self._shell, "reset", reset)

    def _record_rest_of_cell(self, patches: Patches, run: CellRun) -> None:
        """Covers the statements below `%load_ext nbsafe` in its own cell.

        IPython has run its AST transformers on that cell already. But it compiles each statement only when its turn
        comes, so until the cell ends they are rewritten there.
        """
        compile_statement = CachingCompiler.__call__

        def rewrite_and_compile(compiler: Any, tree: Any, filename: str, *rest: Any, **named: Any) -> Any:
            if filename in run.files and isinstance(tree, ast.Module | ast.Interactive):
                statement = ast.Module(tree.body, [])  # it shares the list, which is rewritten in place
                self._history.parsed[statement] = ParsedCode(run.files[filename], filename, is_whole=False)
                self.visit(statement)
            return compile_statement(compiler, tree, filename, *rest, **named)

        self._until_cell_ends.set_attribute(CachingCompiler, "__call__", rewrite_and_compile)
        patches.on_undo(self._until_cell_ends.undo)

    def visit(self, tree: ast.Module) -> ast.Module:
        """The AST transformer. IPython calls it on each cell, and on the body of magics such as `%%time`."""
        run = self._history.current or CellRun("", None, None, auto=self._history.auto)
        with surviving("preparing a cell", _NOT_PORTABLE if run.portable else ""):
            if isinstance(tree, ast.Module) and (parsed := self._history.parsed.pop(tree, None)):
                self._prepare(tree, parsed, run)
        return tree

    def _prepare(self, tree: ast.Module, parsed: ParsedCode, run: CellRun) -> None:
        """Rewrites a tree that is about to run as part of this cell.

        One cell may bring several trees. Under `%%time` the first is only a call of the magic, and the second is the
        magic's body. Each tree with code of its own gets a `Recorder`, which publishes if the code is portable.
        """
        run.is_recorded = True
        self._tell_origin(tree, parsed.source, run)
        if not tree.body or (len(tree.body) == 1 and parsed.source.startswith("get_ipython().run_cell_magic(")):
            return  # if the magic runs its body as Python, that comes here in turn
        marker = marker_in(parsed.source)
        is_portable = run.portable or self._history.auto or marker is not None
        running = self._start_recorder(tree, parsed, run)
        # Above another cell magic the marker is dropped from the source. The first tree with code is then the set-up.
        is_setup = parsed.is_whole and (SETUP in marker.options if marker else run.setup and not run.has_begun_setup)
        if is_portable:
            self._make_portable(running)
        else:
            self.origin.portable_names.difference_update(running.code.binds)
        if is_setup:
            run.has_begun_setup = True
            self.publisher_of(running.code).begin_setup(tree)
        # Resets matter only once something is portable, which a `%portable` in this very code may bring about.
        if registry.any_portable() or "portable" in parsed.source:
            shows_last = self._shell.ast_node_interactivity == "last_expr_or_assign"
            self._resets.instrument(tree, is_portable=is_portable, shows_last=shows_last)
        instrument(tree, running.code, running.number, is_setup=is_setup)

    def _tell_origin(self, tree: ast.Module, source: str, run: CellRun) -> None:
        """Passes on what later snapshots must know of this code, whether or not it is portable."""
        origin = self.origin
        while self._unread:
            with contextlib.suppress(SyntaxError, ValueError):
                _note_imports(statements.parse_quietly(self._unread.pop(0)), origin)
        _note_imports(tree, origin)
        origin.lists_subclasses |= "__subclasses__" in source
        if "@" in source or "~" in source:
            _note_strings(tree, origin)
        origin.running_cell = tree
        origin.revision += 1
        if not run.setup:
            origin.setups.remove_cell(run.cell_id)  # it may have been a set-up cell when it last ran

    def _start_recorder(self, tree: ast.Module, parsed: ParsedCode, run: CellRun) -> recorder.Recorder:
        """Finds the tree's candidate statements, and makes the recorder to which they will report."""
        filename = parsed.filename
        if filename is None:  # a name of its own, so that a worker's traceback can show the right cell's lines
            filename = f"<timed cell {next(self._timed_cells)}>"
            self._history.add_file(run, filename, parsed.source)
        code = CellCode(run, parsed.source, filename, tree, Names(self.origin))
        return recorder.Recorder(code, self.recordings)

    def _make_portable(self, running: recorder.Recorder) -> None:
        """From now on its definitions are published, and its lambdas and local functions go by value."""
        self.add_portable_code(running.code.filename)
        self.origin.portable_names.update(running.code.binds)
        running.publisher = self.publisher_of(running.code)

    def make_rest_of_cell_portable(self) -> None:
        """Publishes what the running cell defines from its next statement on, for `%portable auto`.

        Nothing need be rewritten again: marked or not, the statements already report to a recorder.
        """
        for running in list(recorder.running.values()):
            if running.code.run is self._history.current and running.publisher is None:
                self._make_portable(running)

    def add_portable_code(self, filename: str, lines: range | None = None) -> None:
        """Lets the functions that were compiled from these lines, or from the whole file, go to workers by value."""
        importlib.import_module(PACKAGE)
        registry.add_portable_file(filename, lines)
        # That name is nbsafe's own. The kernel's code objects carry the name that `%time` compiled them under.
        if filename.startswith("<timed cell"):
            for shared_name in _TIMED_FILES:
                registry.add_portable_file(shared_name, lines)
        self.origin.revision += 1

    def publisher_of(self, code: CellCode) -> Publisher:
        """The one publisher for that code, so that all its definitions share a generated module."""
        from nbsafe.notebook.recording.publishing import Publisher

        publisher: Publisher = code.publisher or Publisher(self.origin, code, self._module_files)
        code.publisher = publisher
        return publisher

    @functools.cached_property
    def _module_files(self) -> ModuleFiles:
        from nbsafe.notebook.recording.module_files import ModuleFiles

        files = ModuleFiles(self.origin)
        modules.Modules.here().file_writers.append(files.write)
        return files

    def _withdraw_deleted_setup(self, cell_id: str) -> None:
        """Stops workers from running a set-up cell that is no longer in the notebook, and says so."""
        if setup := self.origin.setups.of_cell(cell_id):
            self.origin.setups.withdraw(setup)
            self.origin.revision += 1
            print(
                f"Workers no longer run the set-up cell {setup.cell}, which was deleted or merged. "
                "If you merged it, run the new cell."
            )

    def _after_run(self, result: object) -> None:
        """Counts the cell's resets, and lets go of what it no longer needs.

        It runs after each cell, and after a magic's body that ran as one. Only in the second case is there still a
        current cell, since the log's own callback has run first.
        """
        if self._history.running is self._history.current:  # else the tree may be that of another subshell's cell
            self.origin.running_cell = None  # it takes a hundred times the memory of its text
        if self._history.running is None:
            self._until_cell_ends.undo()
        with surviving("finishing a cell", _NOT_CURRENT if registry.any_portable() else ""):
            if self._history.current is None:
                recorder.forget_finished()
            self._resets.count()
            self._tidy()

    def _after_silent_run(self) -> None:
        """Does the same after a silent request, such as a variable inspector's, which fires no `post_run_cell`."""
        if self._history.current is None:
            self._after_run(None)

    def _tidy(self) -> None:
        """Lets go of what the notebook no longer has, and writes the files of new generated modules."""
        self.recordings.purge()
        if registry.any_portable():
            from nbsafe.snapshot.sending import forks, snapshots

            modules.write_files()
            snapshots.tidy(self.origin)
            forks.release()


def _note_imports(tree: ast.Module, origin: Origin) -> None:
    """Notes where each imported name comes from, before the cell runs, so that a worker can import it too."""
    imports = origin.imports
    for statement in statements.in_scope(tree.body):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                imports.expect(alias.name)
                _note_statement(ast.Import([alias]), origin)
                package, _, submodule = alias.name.rpartition(".")
                if package:
                    imports.submodules.add(alias.name)
                if package and alias.asname:
                    imports.names[alias.asname] = (package, submodule)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports.expect(statement.module)
            for alias in statement.names:
                if alias.name != "*":
                    _note_statement(ast.ImportFrom(statement.module, [alias], 0), origin)
                    imports.names[alias.asname or alias.name] = (statement.module, alias.name)
                elif statement.module not in imports.stars:
                    imports.stars.insert(0, statement.module)  # the latest wins


def _note_statement(statement: ast.stmt, origin: Origin) -> None:
    """Keeps the text of an import of one name, under the name that it binds."""
    [name] = statements.bound_names(statement)
    origin.imports.bound.add(name)
    origin.import_statements[name] = ast.unparse(statement)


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
