"""Sees the statements that reset a global, as they run in the kernel.

A pool's worker keeps what a task wrote to a global until the kernel changes that global. Comparing values cannot find
every change that the user means. In this loop the kernel's own `MEMO` is always empty, but the workers' are not:

    for RATE in (1, 2, 3):
        MEMO.clear()
        pool.map(cost, rows)

So a cell is rewritten before it runs. Each assignment or `del` that begins with a global's name, and each `.clear()`,
`.pop()` or `.cache_clear()`, is followed by a statement that logs it:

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
from typing import Any

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import RESET_LOG
from nbsafe.definitions.source.effects import Effect, effect_of, effects_in
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import PROCESS
from nbsafe.notebook.recording.makers import MAKERS
from nbsafe.snapshot.records import GLOBAL
from nbsafe.snapshot.sending.origin import Origin

_CLEARING = (".clear", ".pop", ".cache_clear")


class Resets:
    """One notebook's log of resets, and the rewriting that fills it."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._log: dict[tuple[Any, ...], None] = {}  # whether it rebound the name itself, and then the dotted name
        self._reachable: set[str] = set()  # the notebook's functions and classes, and the globals that they use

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

    def note_functions(self, tree: ast.Module) -> None:
        """Learns which globals a task could read: a cell's functions and classes, and those that its functions use."""
        pending: list[tuple[ast.AST, set[str] | None]] = [(tree, None)]  # each with its local names, if in a function
        for node, local in pending:  # the list grows as it is read
            if local is None and isinstance(node, statements.SCOPES):
                self._reachable.add(node.name)
            if isinstance(node, (*statements.FUNCTIONS, ast.Lambda)):
                local = _local_names(node, local or set())
            elif local is not None and isinstance(node, ast.Name) and node.id not in local:
                self._reachable.add(node.id)
            pending += [(child, local) for child in ast.iter_child_nodes(node)]

    def instrument(self, tree: ast.Module, *, is_portable: bool, shows_last: bool) -> None:
        """Rewrites a cell's statements in place, so that each reset is logged as it runs.

        The top level of any cell is rewritten, and the bodies of functions only in a portable one. `shows_last` says
        that IPython displays the last statement even if it is an assignment.
        """
        last = tree.body[-1] if shows_last or isinstance(tree.body[-1], ast.Expr) else None
        self._rewrite(tree.body, None, last)
        if is_portable:
            self._rewrite_functions(tree.body, set())

    def _rewrite_functions(self, body: list[ast.stmt], outer_locals: set[str]) -> None:
        """Rewrites the functions and methods that these statements define, at any depth.

        numba compiles from bytecode, and could not compile the logging. The cell has not run, so only spelling can tell
        which functions it will get: those with a decorator such as `njit` or an `objmode` block, and those inside a
        function that may compile them, as in `njit(inner)`.
        """
        for statement in statements.in_scope(body):
            if isinstance(statement, ast.ClassDef):
                self._rewrite_functions(statement.body, outer_locals)
            elif isinstance(statement, statements.FUNCTIONS):
                words, local = _words_in(statement), _local_names(statement, outer_locals)
                if "objmode" not in words and MAKERS["numba"].isdisjoint(_words_in(*statement.decorator_list)):
                    self._rewrite(statement.body, local)
                    self._rewrite_functions([] if MAKERS["numba"] & words else statement.body, local)

    def _rewrite(self, body: list[ast.stmt], local: set[str] | None, last: ast.stmt | None = None) -> None:
        """Adds the logging to the body of a cell, or to that of a function with these `local` names.

        The logging follows its statement, so that one which raises is not counted. For a `for` or a `with` it opens the
        body instead. It goes before `last`, whose value IPython displays.
        """
        for block in list(statements.blocks(body)):
            for index, statement in list(enumerate(block)):
                logging = [_logging(each, statement) for each in _resets_by(statement) if self._may_matter(each, local)]
                if isinstance(statement, ast.For | ast.AsyncFor | ast.With | ast.AsyncWith):
                    statement.body[:0] = logging
                elif statement is last:
                    block[index:index] = logging
                elif logging:
                    # IPython runs each top-level statement by itself. As two, a breakpoint here would stop twice.
                    joined = ast.If(ast.Constant(True), [statement, *logging], [])
                    block[index] = ast.fix_missing_locations(ast.copy_location(joined, statement))

    def _may_matter(self, reset: Effect, local: set[str] | None) -> bool:
        """Whether a task could see this reset: a function names the global, a snapshot has held it, or it is a cache.

        A loop that stores into any other variable is left as fast as it was.
        """
        name = reset.names[0]
        if local is not None:
            return name not in local
        return name in self._reachable or GLOBAL + name in self._origin.read_keys or reset.names[-1] == "cache_clear"


def _resets_by(statement: ast.stmt) -> list[Effect]:
    """What has certainly been reset once the statement has run or, for a `for` or `with`, once its body begins."""
    match statement:
        case ast.Assign(targets, value):  # the value may be `MEMO.pop(key, None)`
            return [*_resets_by(ast.Expr(value)), *(effect for target in targets for effect in effects_in(target))]
        case ast.Delete(targets):
            return [effect for target in targets for effect in effects_in(target)]
        case ast.AugAssign(target) | ast.For(target) | ast.AsyncFor(target) | ast.AnnAssign(target, value=ast.expr()):
            return list(effects_in(target))
        case ast.With(items) | ast.AsyncWith(items):
            return [effect for item in items if item.optional_vars for effect in effects_in(item.optional_vars)]
        case ast.Expr(value):  # `MEMO.clear()` or `setattr(...)`, or several with commas between them
            calls = filter(None, map(effect_of, map(ast.Expr, value.elts if isinstance(value, ast.Tuple) else [value])))
            return [each for each in calls if each.kind == "attribute" or ".".join(each.names).endswith(_CLEARING)]
    return []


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
    return (outer_locals | parameters | set(statements.bound_names(*body))) - declared_global


def _words_in(*trees: ast.AST) -> set[str | None]:
    return {getattr(node, "id", None) or getattr(node, "attr", None) for tree in trees for node in ast.walk(tree)}
