"""Connects the guard to a shell. The checks themselves are imported only once a cell or a call needs them."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.cell_log import ShellLog
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History, history_of
from nbsafe.notebook.settings import NBSafe

if TYPE_CHECKING:
    from nbsafe.diagnostics.model import ParallelCallError
    from nbsafe.guard.watch import Guard

_MAY_USE_WORKERS = re.compile(r"(?:Parallel|Process|(?:[pP]ool|[eE]xecutor)(?:\.\w+)?)\(")


def install(patches: Patches, shell: Any, settings: NBSafe) -> Callable[[], Guard | None]:
    """Gives the function by which adapters get the guard."""
    history, policy = history_of(shell), Policy.here()
    connection = _Connection(shell, history, settings)
    patches.set_attribute(ShellLog.here(), "log", history)
    patches.set_attribute(policy, "shell_process", os.getpid())
    patches.set_attribute(policy, "silences", lambda code: settings.guard == "off" or code in settings.ignore)
    patches.add(history.before_run, connection.before_run)
    patches.add(shell.events.callbacks["post_run_cell"], connection.after_run)
    return connection.guard


def check_expression(shell: Any, expr: str) -> None:
    """`%portable check EXPR`"""
    from IPython.core.error import UsageError

    from nbsafe.guard import check, locating
    from nbsafe.guard.sources import Sources

    if not expr.strip():
        raise UsageError("say what to check, as in `%portable check my_function`")
    obj, sources = shell.ev(expr.strip()), Sources(history_of(shell))
    settings = next(each for each in shell.configurables if isinstance(each, NBSafe))
    report = check.examine(obj, settings.check_timeout, sources, locating.sites_of(sys._getframe(), sources))
    for diagnostic in report.diagnostics:
        publish(diagnostic)
    if report:
        print(report)


class _Connection:
    """Makes the guard when it is first needed, and has it read each cell before that runs."""

    def __init__(self, shell: Any, history: History, settings: NBSafe) -> None:
        self._shell, self._history, self._settings = shell, history, settings
        self._for_this_cell = Patches()

    @functools.cached_property
    def _guard(self) -> Guard:
        from nbsafe.guard.sources import Sources
        from nbsafe.guard.watch import Guard

        return Guard(Sources(self._history), self._settings)

    def guard(self) -> Guard | None:
        return None if self._settings.guard == "off" else self._guard

    def before_run(self, run: CellRun) -> None:
        Policy.here().start_cell()
        if _MAY_USE_WORKERS.search(run.raw) and (guard := self.guard()):
            from nbsafe.guard import upcoming_calls

            if error := upcoming_calls.check(guard, run):
                refusal = _Refusal(error, self._for_this_cell)
                self._for_this_cell.add(self._shell.ast_transformers, refusal, first=True)

    def after_run(self, result: object) -> None:
        self._for_this_cell.undo()


class _Refusal:
    """Keeps a cell from running. IPython lets only an AST transformer do that, and only by `InputRejected`."""

    def __init__(self, error: ParallelCallError, patches: Patches) -> None:
        self._error, self._patches = error, patches

    def visit(self, tree: object) -> None:
        from IPython.core.error import InputRejected

        self._patches.undo()
        cls = type(self._error)
        raise type(cls.__name__, (cls, InputRejected), {"__module__": cls.__module__})(self._error.diagnostic)
