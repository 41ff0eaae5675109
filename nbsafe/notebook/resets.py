"""Sees the statements that reset a global, as they run in the kernel.

A pool's worker keeps what a task wrote to a global until the kernel changes that global. Comparing values cannot find
every change that the user means. In this loop the kernel's own `MEMO` is always empty, but the workers' are not:

    for RATE in (1, 2, 3):
        MEMO.clear()
        pool.map(cost, rows)

So a cell is rewritten before it runs. Each assignment or `del` that begins with a global's name, and each `.clear()`
or `.cache_clear()`, is followed by a statement that logs it:

    try:
        __nbsafe_resets__[False, "MEMO", "clear"] = None
    except NameError:  # the code was sent to a process without nbsafe
        pass

The log is a dict among the built-in names, so that an entry costs a loop no more than any other store. It is emptied
into the `Origin` before each snapshot and each fork. The functions of an unmarked cell are never rewritten.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import RESET_LOG
from nbsafe.definitions.source.cell import Cell
from nbsafe.definitions.source.effects import Effect, effect_of, effects_in
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import PROCESS
from nbsafe.notebook.history import History
from nbsafe.notebook.recording.makers import MAKERS
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.sending.origin import Origin

_NUMBA_WORDS = frozenset(MAKERS["numba"])
_WITH_TARGETS = (ast.For, ast.AsyncFor, ast.With, ast.AsyncWith)


class Resets:
    """One notebook's log of resets, and the rewriting that fills it."""

    def __init__(self, origin: Origin, history: History) -> None:
        self._origin, self._history = origin, history
        self._log: dict[tuple[Any, ...], None] = {}  # whether it rebound the name itself, and then the dotted name
        self._reachable: set[str] = set()  # the notebook's functions and classes, and the globals that they use
        self._cells_read = 0

    def install(self, patches: Patches) -> None:
        patches.set_attribute(builtins, RESET_LOG, self._log)
        patches.at_fork(before=self.count)

    def count(self) -> None:
        """Tells the origin of the resets that have run since the last call."""
        if PROCESS.pid != self._origin.pid:
            return  # in a forked worker, the log holds the writes of its own tasks
        for entry in list(self._log):
            self._log.pop(entry, None)
            is_rebinding, name, *attributes = entry
            self._origin.count_reset(name, *attributes, is_rebinding=is_rebinding)

    def _note_functions(self, tree: ast.Module) -> None:
        """Learns which globals a task could read, from this cell and from any earlier ones that were not read yet."""
        unread = self._history.cells[self._cells_read :]
        self._cells_read += len(unread)
        for run in unread:
            if run is not self._history.current:
                self._reachable.update(_names_in_functions(Cell(run.raw, None, None).tree))  # `run` would keep the tree
        self._reachable.update(_names_in_functions(tree))

    def instrument(self, tree: ast.Module, *, is_portable: bool, shows_last: bool) -> None:
        """Rewrites a cell's statements in place, so that each reset is logged as it runs.

        The top level of any cell is rewritten, and the bodies of functions only in a portable one. `shows_last` says
        that IPython displays the last statement even if it is an assignment.
        """
        self._note_functions(tree)
        body = tree.body
        last = body[-1] if shows_last or isinstance(body[-1], ast.Expr) else None
        for block in list(statements.blocks(body)):
            self._rewrite(block, set(), last, is_in_function=False)
        if is_portable:
            self._rewrite_functions(body, set())

    def _rewrite_functions(self, body: list[ast.stmt], outer_locals: set[str]) -> None:
        """Rewrites the functions and methods that these statements define, at any depth."""
        for statement in statements.in_scope(body):
            if isinstance(statement, ast.ClassDef):
                self._rewrite_functions(statement.body, outer_locals)
            elif isinstance(statement, statements.FUNCTIONS) and not _is_for_numba(statement):
                local = _local_names(statement, outer_locals)
                for block in list(statements.blocks(statement.body)):
                    self._rewrite(block, local, None, is_in_function=True)
                if _NUMBA_WORDS.isdisjoint(_words_in(statement)):  # else it may compile them, as in `njit(inner)`
                    self._rewrite_functions(statement.body, local)

    def _rewrite(self, block: list[ast.stmt], local: set[str], last: ast.stmt | None, *, is_in_function: bool) -> None:
        """Adds the logging to one list of statements. Names in `local` are not globals, and are not logged.

        The logging follows its statement, so that one which raises is not counted. For a `for` or a `with` it opens the
        body instead. It goes before `last`, which is the statement whose value IPython displays, if any.
        """
        rewritten: list[ast.stmt] = []
        for statement in block:
            resets = [each for each in _resets_by(statement) if each.names[0] not in local]
            logging = [_logging(each, statement) for each in resets if is_in_function or self._may_matter(each)]
            if not logging:
                rewritten.append(statement)
            elif isinstance(statement, _WITH_TARGETS):
                statement.body[:0] = logging
                rewritten.append(statement)
            elif statement is last:
                rewritten += [*logging, statement]  # it must stay last, for its value to be displayed
            else:
                # IPython runs each top-level statement by itself. As two, a breakpoint on this line would stop twice.
                joined = ast.If(ast.Constant(True), [statement, *logging], [])
                rewritten.append(ast.fix_missing_locations(ast.copy_location(joined, statement)))
        block[:] = rewritten

    def _may_matter(self, reset: Effect) -> bool:
        """Whether a task could see this reset: a function names the global, a snapshot has held it, or it is a cache.

        A loop that stores into any other variable is left as fast as it was.
        """
        name = reset.names[0]
        return name in self._reachable or GLOBAL + name in self._origin.read_keys or reset.names[-1] == "cache_clear"


def _resets_by(statement: ast.stmt) -> Iterator[Effect]:
    """What has certainly been reset once the statement has run or, for a `for` or `with`, once its body begins."""
    targets: list[ast.expr] = []
    match statement:
        case ast.Assign() | ast.Delete():
            targets = statement.targets
        case ast.AugAssign() | ast.For() | ast.AsyncFor() | ast.AnnAssign(value=ast.expr()):
            targets = [statement.target]
        case ast.With() | ast.AsyncWith():
            targets = [item.optional_vars for item in statement.items if item.optional_vars]
        case ast.Expr(value=value):
            for call in value.elts if isinstance(value, ast.Tuple) else [value]:
                effect = effect_of(ast.Expr(call))
                is_clearing = effect and len(effect.names) > 1 and effect.names[-1] in ("clear", "cache_clear")
                if effect and (is_clearing or effect.kind == "attribute"):  # the latter is `setattr`
                    yield effect
    for target in targets:
        yield from effects_in(target)


def _logging(reset: Effect, statement: ast.stmt) -> ast.stmt:
    """The statement that logs a reset, placed at the start of the user's own so that it adds no line."""
    is_rebinding = reset.kind == "name" and not isinstance(statement, ast.AugAssign)
    entry = (is_rebinding, *reset.names)
    logging = ast.parse(f"try: {RESET_LOG}[{entry!r}] = None\nexcept NameError: pass").body[0]
    for node in ast.walk(logging):
        node.lineno = node.end_lineno = statement.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = statement.col_offset  # type: ignore[attr-defined]
    return logging


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, outer_locals: set[str]) -> set[str]:
    """The names that do not mean a global inside the function."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    body = function.body if isinstance(function.body, list) else []
    declarations = [each for each in statements.in_scope(body) if isinstance(each, ast.Global)]
    declared_global = {name for each in declarations for name in each.names}
    return (outer_locals | parameters | set(statements.names_bound_by(body))) - declared_global


def _names_in_functions(tree: ast.Module) -> Iterator[str]:
    """The names of the tree's functions and classes, and the globals that its functions use."""
    pending: list[tuple[ast.AST, set[str] | None]] = [(tree, None)]  # each with its local names, if in a function
    while pending:
        node, local = pending.pop()
        if local is None and isinstance(node, statements.SCOPES):
            yield node.name
        if isinstance(node, (*statements.FUNCTIONS, ast.Lambda)):
            local = _local_names(node, local or set())
        elif local is not None and isinstance(node, ast.Name) and node.id not in local:
            yield node.id
        pending += [(child, local) for child in ast.iter_child_nodes(node)]


def _is_for_numba(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether the function has a decorator such as `njit`, or an `objmode` block, and so must not be rewritten.

    numba compiles from bytecode, and could not compile the logging. The cell has not run, so only spelling can tell.
    """
    return not _NUMBA_WORDS.isdisjoint(_words_in(*function.decorator_list)) or "objmode" in _words_in(function)


def _words_in(*trees: ast.AST) -> set[str | None]:
    return {getattr(node, "id", None) or getattr(node, "attr", None) for tree in trees for node in ast.walk(tree)}
