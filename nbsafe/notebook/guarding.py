"""Connects the guard to a shell: to its settings, to its log of cells, and to the start of each cell.

The guard is asked at two moments, both in the kernel. An adapter asks it as a parallel call is made. And before a cell
that seems to use a pool runs, the guard reads its source, and warns of a call that is sure to fail.

The checks themselves are imported only once a cell or a call needs them, which keeps `%load_ext` quick.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from nbsafe.diagnostics.output import Policy, publish
from nbsafe.guard.sources import ShellSources, Sources
from nbsafe.hooks.patches import Patches
from nbsafe.notebook.history import CellRun, history_of
from nbsafe.notebook.settings import NBSafe

if TYPE_CHECKING:
    from nbsafe.guard.guard import Guard

# Most cells do not match, and so need not be parsed.
_MAY_USE_WORKERS = re.compile(r"(?:Parallel|(?:[pP]ool|[eE]xecutor)(?:\.\w+)?)\(")


def install(patches: Patches, shell: Any, settings: NBSafe) -> Callable[[], Guard | None]:
    """Connects the guard, and returns the function by which adapters get it. That gives None while the guard is off."""
    history, policy = history_of(shell), Policy.here()

    def before_run(run: CellRun) -> None:
        policy.start_cell()
        # A portable cell may bind the task anew, so its calls are left until they are made.
        if settings.guard != "off" and not run.portable and _MAY_USE_WORKERS.search(run.raw):
            from nbsafe.guard import upcoming_calls

            upcoming_calls.check(_guard_of(shell), run)

    patches.set_attribute(ShellSources.here(), "sources", Sources(history))
    patches.set_attribute(policy, "shell_process", os.getpid())
    patches.set_attribute(policy, "silences", lambda code: settings.guard == "off" or code in settings.ignore)
    patches.add(history.before_run, before_run)
    return lambda: None if settings.guard == "off" else _guard_of(shell)


@functools.cache
def _guard_of(shell: Any) -> Guard:
    """The shell's guard. It outlasts `%reload_ext`, as do the workers whose state it remembers."""
    from nbsafe.guard.guard import Guard

    history = history_of(shell)
    return Guard(Sources(history), history.settings)


def check_expression(shell: Any, expr: str) -> None:
    """`%portable check EXPR`: evaluates the expression, tries its value in a new process, and shows the outcome."""
    from nbsafe.guard.check import check

    if not expr.strip():
        raise UsageError("say what to check, as in `%portable check my_function`")
    settings = next(each for each in shell.configurables if isinstance(each, NBSafe))
    report = check(shell.ev(expr.strip()), timeout=settings.check_timeout)
    for diagnostic in report.diagnostics:
        publish(diagnostic)
    if report:
        print(report)
