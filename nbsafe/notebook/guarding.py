"""Connects the guard to a shell: to its settings, to its log of cells, and to the start of each cell.

The guard is asked at two moments, both in the kernel. An adapter asks it as a parallel call is made. And before a cell
that seems to use a pool runs, the guard reads its source, and may refuse the whole cell.

The checks themselves are imported only once a cell or a call needs them, which keeps `%load_ext` quick.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.error import InputRejected, UsageError

from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.sources import ShellLog, Sources
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, History, history_of
from nbsafe.notebook.settings import NBSafe

if TYPE_CHECKING:
    from nbsafe.diagnostics.model import ParallelCallError
    from nbsafe.guard.guard import Guard

# Most cells do not match, and so need not be parsed.
_MAY_USE_WORKERS = re.compile(r"(?:Parallel|(?:[pP]ool|[eE]xecutor)(?:\.\w+)?)\(")


def install(patches: Patches, shell: Any, settings: NBSafe) -> Callable[[], Guard | None]:
    """Connects the guard, and returns the function by which adapters get it. That gives None while the guard is off."""
    history, policy = history_of(shell), Policy.here()
    connection = _GuardConnection(shell, history, settings)
    patches.set_attribute(ShellLog.here(), "log", history)
    patches.set_attribute(policy, "shell_process", os.getpid())
    patches.set_attribute(policy, "silences", lambda code: settings.guard == "off" or code in settings.ignore)
    patches.add(history.before_run, connection.before_run)
    patches.add(shell.events.callbacks["post_run_cell"], connection.after_run)
    return connection.guard


def check_expression(shell: Any, expr: str) -> None:
    """`%portable check EXPR`: evaluates the expression, tries its value in a new process, and shows the outcome."""
    from nbsafe.guard import check, locating

    if not expr.strip():
        raise UsageError("say what to check, as in `%portable check my_function`")
    obj, sources = shell.ev(expr.strip()), Sources(history_of(shell))
    settings = next(each for each in shell.configurables if isinstance(each, NBSafe))
    sites = locating.sites_of(sys._getframe(), sources)
    report = check.examine(obj, settings.check_timeout, sources, sites, expr.strip())
    for diagnostic in report.diagnostics:
        publish(diagnostic)
    if report:
        print(report)


class _GuardConnection:
    """Makes the guard when it is first needed, and has it read each cell before that runs."""

    def __init__(self, shell: Any, history: History, settings: NBSafe) -> None:
        self._shell, self._history, self._settings = shell, history, settings
        self._for_this_cell = Patches()

    @functools.cached_property
    def _guard(self) -> Guard:
        from nbsafe.guard.guard import Guard

        return Guard(Sources(self._history), self._settings)

    def guard(self) -> Guard | None:
        return None if self._settings.guard == "off" else self._guard

    def before_run(self, run: CellRun) -> None:
        """Has the guard read the cell. If that gives an error, it sets up a transformer that refuses this one cell."""
        Policy.here().start_cell()
        if _MAY_USE_WORKERS.search(run.raw) and (guard := self.guard()):
            from nbsafe.guard import upcoming_calls

            if error := upcoming_calls.check(guard, run):
                refusal = _CellRefusal(error, self._for_this_cell)
                self._for_this_cell.add(self._shell.ast_transformers, refusal, first=True)

    def after_run(self, result: object) -> None:
        self._for_this_cell.undo()


class _CellRefusal:
    """Keeps a cell from running. IPython lets only an AST transformer do that, and only by `InputRejected`."""

    def __init__(self, error: ParallelCallError, patches: Patches) -> None:
        self._error, self._patches = error, patches

    def visit(self, tree: object) -> None:
        """Removes itself, and raises the guard's error as a class that is an `InputRejected` too.

        IPython takes any other exception from a transformer for a bug in that, and goes on to run the cell.
        """
        self._patches.undo()
        cls = type(self._error)
        both = type(cls.__name__, (cls, InputRejected), {"__module__": cls.__module__})  # it is shown as the first
        raise both(self._error.diagnostic)
