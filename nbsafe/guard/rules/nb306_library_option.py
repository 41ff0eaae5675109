"""NB306: a library option was set in the kernel alone.

## What it does
Finds an option that changes results, of a library that the task uses, when a cell has moved it from its default and it
does not follow the task. It also finds an environment variable that the task reads, and that stays behind on a remote
cluster.

## Why is this bad?
Each worker starts with the defaults, and gives another type or precision than the kernel.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from nbsafe.definitions.source.effects import environment_reads
from nbsafe.diagnostics.wording import quoted
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.rules.advice import advice_to_mark_task, advice_to_move
from nbsafe.guard.sources import CellLine
from nbsafe.tasks.settings import GROUPS, SettingsGroup, is_same
from nbsafe.tasks.settings.comparing import KernelSettings


def check(call: CheckedCall) -> Iterator[Problem]:
    """Reports each group of options (see `nbsafe.tasks.settings`) that a cell has set and workers will not have."""
    libraries = {name.partition(".")[0]: visit for name, visit in reversed(call.found.modules.items())}
    if "sklearn.utils.parallel" in call.found.modules:
        del libraries["sklearn"]  # scikit-learn's own `Parallel` hands its configuration to each task
    for group in GROUPS.values():
        if not (group.set_by and group.module in libraries and (keys := _changed_options(group))):
            continue
        # Without such a line it was an import that set it, and workers will import that too.
        word, place = _last_line_with(call, group.set_by)
        if place and word not in call.found.names | call.pool.initializer.mentions and word not in call.setup_source:
            message = f"workers will not have the kernel's {quoted(keys)} in {group.name}"
            note = f"it was set in {place}, but each worker starts with the defaults of `{group.module}`"
            advice = (
                f"a portable task takes it along: {advice_to_mark_task(call)}"
                if call.can_take_settings
                else advice_to_move(call)
            )
            yield Problem("NB306", message, libraries[group.module].words(word), [note], advice, {word: place})


def _changed_options(group_class: type[SettingsGroup]) -> list[str]:
    """Those that change results and are not as a new process has them."""
    group = group_class(sys.modules[group_class.module])
    defaults, values = group.defaults(), group.read().items()
    return [key for key, value in values if group.changes_results(key, value) and not is_same(value, defaults.get(key))]


def _last_line_with(call: CheckedCall, words: tuple[str, ...]) -> tuple[str, CellLine | None]:
    """The latest line that has run and that calls or assigns one of these words, with that word."""
    pattern = re.compile(rf"\b({'|'.join(words)})(?:\(|[\w.]*\s*=(?!=))")
    for cell in reversed(call.sources.cells):
        for number, line in reversed(list(enumerate(cell.lines, 1))):
            if (found := pattern.findall(line.partition("#")[0])) and call.has_run(CellLine(cell, number)):
                return found[-1], CellLine(cell, number)
    return "", None


def environment_stays(call: CheckedCall) -> Iterator[Problem]:
    """Finds the changed environment variables that a task reads, and that will not reach a remote Dask cluster.

    The environment follows a task to Dask's workers only on this machine, since it holds passwords.
    """
    if call.route.pickler != "dask" or call.route.pool is None:
        return
    from nbsafe.libraries.dask import client  # it needs Dask

    reads = {name: visit for visit in call.found.functions for name in environment_reads(visit.obj.__code__)}
    for name in sorted(reads.keys() & KernelSettings.here().changed_variables()):
        if name not in call.setup_source and not client.is_on_this_machine(call.route.pool):
            message = f"workers will not have the kernel's value of the environment variable `{name}`"
            note = "the environment holds passwords, so it goes only to a `LocalCluster` on the loopback address"
            advice = "pass the value to the task as an argument; or, if the workers were started with it, ignore this"
            yield Problem("NB306", message, reads[name].words(f'os.environ["{name}"]'), [note], advice)
