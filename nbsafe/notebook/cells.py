"""Follows each cell through IPython: takes the marker out, rewrites the cell if it is portable, and tidies up."""

from __future__ import annotations

import ast
import importlib
import itertools
from typing import TYPE_CHECKING, Any

from nbsafe.definitions import registry
from nbsafe.definitions.module_names import PACKAGE
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.marker import SETUP, marker_in, remove_marker
from nbsafe.definitions.source.text import split_lines
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History, listen
from nbsafe.notebook.recording.imports import note_imports
from nbsafe.notebook.resets import Resets
from nbsafe.snapshot.sending.origin import Origin

if TYPE_CHECKING:
    from nbsafe.notebook.recording.module_files import ModuleFiles

_TIMED = "<timed exec>"  # the file name under which `%%time` compiles its body
_NOT_PORTABLE = "what this cell defines may not be portable"
_NOT_CURRENT = "workers and saved files may miss what this cell changed"


class Cells:
    """Outlives `%reload_ext`, so that what was portable stays so."""

    def __init__(self, shell: Any, history: History) -> None:
        self.origin = Origin(shell.user_global_ns)
        registry.origins[self.origin.session] = self.origin
        self._shell, self._history = shell, history
        self._resets = Resets(self.origin, history)
        self._unread: list[str] = []  # cells that ran before nbsafe was loaded
        self._files: ModuleFiles | None = None
        self._numbers = itertools.count()
        self.origin.shell_values = shell.user_ns_hidden
        self.origin.before_snapshot = self._resets.count

    def install(self, patches: Patches) -> None:
        shell, reset = self._shell, self._shell.reset
        self._unread = [source for source in shell.history_manager.input_hist_parsed if "import" in source]

        def reset_and_keep_spawning(*args: Any, **named: Any) -> None:
            reset(*args, **named)
            self.origin.namespace.setdefault("__spec__", None)  # multiprocessing reads it to start any process
            self.origin.forget_cells()
            _tidy(self.origin)

        patches.add(shell.input_transformer_manager.cleanup_transforms, remove_marker, first=True)
        patches.add(shell.ast_transformers, self, first=True)
        listen(patches, shell, "post_run_cell", self._after_run)
        listen(patches, shell, "post_execute", self._after_silent_run)
        patches.on_undo(self.origin.imports.patches.undo)
        self._resets.install(patches)
        patches.set_attribute(shell, "reset", reset_and_keep_spawning)

    def visit(self, tree: ast.Module) -> ast.Module:
        """IPython calls this on each cell, and on the body of magics such as `%%time`."""
        run = self._history.current
        with surviving("preparing a cell", _NOT_PORTABLE if run is not None and run.portable else ""):
            if isinstance(tree, ast.Module) and (parsed := self._history.parsed.pop(tree, None)):
                self._prepare(tree, parsed.source, parsed.filename or _TIMED)
                if tree.body and (registry.any_portable() or "portable" in parsed.source):
                    self._resets.note_functions(tree)
                    self._resets.instrument(
                        tree.body,
                        is_portable=self._current_run().portable,
                        shows_last=self._shell.ast_node_interactivity == "last_expr_or_assign",
                        is_local=parsed.is_local,
                    )
        return tree

    def _prepare(self, tree: ast.Module, source: str, filename: str) -> None:
        run = self._current_run()
        marker = marker_in(source)
        is_portable = run.portable or marker is not None
        while is_portable and self._unread:
            note_imports(_parse_if_possible(self._unread.pop(0)), self.origin)
        note_imports(tree, self.origin)
        self.origin.lists_subclasses |= "__subclasses__" in source
        self.origin.running_cell = tree
        self.origin.revision += 1
        if not run.setup:
            self.origin.setups.remove_cell(run.cell_id)
        if self.origin.portable_names and not is_portable:
            self.origin.portable_names -= _names_bound_by(tree)
        if is_portable and tree.body and not source.startswith("get_ipython().run_cell_magic("):
            is_setup = SETUP in marker.options if marker else run.setup and not run.has_begun_setup
            run.has_begun_setup |= is_setup
            self.make_portable(tree, source, filename, is_setup=is_setup)

    def _current_run(self) -> CellRun:
        return self._history.current or CellRun("", None, None, auto=self._history.auto)

    def module_files(self) -> ModuleFiles:
        if self._files is None:
            from nbsafe.definitions import modules
            from nbsafe.notebook.recording.module_files import ModuleFiles

            importlib.import_module(PACKAGE)
            self._files = ModuleFiles(self.origin)
            modules.Modules.here().file_writers.append(self._files.write)
        return self._files

    def make_portable(self, tree: ast.Module, source: str, filename: str, *, is_setup: bool = False) -> None:
        """Rewrites `tree`, which is about to run as part of the current cell, so that its definitions are recorded."""
        from nbsafe.notebook.recording import recorder, registrars
        from nbsafe.notebook.recording.candidates import Candidate, instrument
        from nbsafe.notebook.recording.module_files import ModuleFile

        files, run = self.module_files(), self._current_run()
        registry.add_portable_file(filename)
        binds = _names_bound_by(tree)
        self.origin.portable_names |= binds
        lines = split_lines(source)
        shaped = dict(enumerate(statements.candidates(tree)))
        naming = {i for i, each in shaped.items() if registrars.names_module(each, self.origin)}
        defined = {statements.name_of(shaped[i]) for i in naming} - {""}
        chosen = {
            i: each for i, each in shaped.items() if i in naming or registrars.may_hand_over(each, self.origin, defined)
        }
        if not chosen and not is_setup:
            return
        found = {index: Candidate(statement, lines) for index, statement in chosen.items()}
        file = ModuleFile(files, source, [found[index] for index in found if index in naming], binds)
        number = next(self._numbers)
        filename = f"<timed cell {number}>" if filename == _TIMED else filename
        cell = recorder.running[number] = recorder.PortableCell(self.origin, run, file, source, filename, found)
        if is_setup:
            cell.begin_setup(tree)
        instrument(tree, chosen, number, is_setup=is_setup)

    def _after_run(self, result: Any) -> None:
        if self._history.running is self._history.current:  # else the tree may be that of another shell's cell
            self.origin.running_cell = None  # it takes a hundred times the memory of its text
        with surviving("finishing a cell", _NOT_CURRENT if registry.any_portable() else ""):
            self._resets.count()
            if registry.any_portable():
                from nbsafe.notebook.recording import recorder
                from nbsafe.snapshot.sending import saving

                recorder.forget_finished()
                saving.flush()
                _tidy(self.origin)

    def _after_silent_run(self) -> None:
        if self._history.current is None:
            self._after_run(None)


def _tidy(origin: Origin) -> None:
    from nbsafe.snapshot.sending import forks, snapshots

    snapshots.tidy(origin)
    forks.release()


def _names_bound_by(tree: ast.Module) -> set[str]:
    return {name for statement in tree.body for name in statements.bound_names(statement)}


def _parse_if_possible(source: str) -> ast.Module:
    try:
        return statements.parse_quietly(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])
