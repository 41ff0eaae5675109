"""NB401: a task writes to a global.

## What it does
Names each global that a worker saw its first task change (see `../look.py`). Where no worker can look, it names those
that the task's source assigns or appends to.

## Why is this bad?
Each worker changes its own copy, so the kernel's stays as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import ATOMS, is_a, is_notebook_function, notebook
from nbsafe.guard.walk.findings import INITIALIZERS, Visit
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending import inspection

_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "pandas")


def notes_by_global(call: CheckedCall) -> dict[str, Problem]:
    """A note for each global that the task may turn out to change. They are made now, as the call is not kept."""
    notes: dict[str, Problem] = {}
    for visit in _task_functions(call):
        for name in global_use(visit.obj.__code__).names:
            # The note names the function that writes, if the source shows one, and else the first that reads.
            is_better = name not in notes or name in changes(visit.obj.__code__).changed
            if is_better and not _is_workers_own(call, name):
                notes[name] = _note(call, visit, name)
    return notes


def from_source(call: CheckedCall) -> Iterator[Problem]:
    """Notes for the globals that the task's source changes. This is for a call at which no worker can look."""
    for visit in _task_functions(call):
        for name in sorted(changes(visit.obj.__code__).changed):
            if not _is_workers_own(call, name) and _is_private_to_process(notebook().get(name)):
                yield _note(call, visit, name)


def _task_functions(call: CheckedCall) -> list[Visit]:
    return [
        each for each in call.found.functions if is_notebook_function(each.obj) and each.path.root not in INITIALIZERS
    ]


def _is_workers_own(call: CheckedCall, name: str) -> bool:
    """Whether an initializer or a set-up cell made the global. Nobody expects the kernel to see a change to that."""
    return name in call.pool.initializer.setters or inspection.is_bound_by_setup(name)


def _is_private_to_process(value: object) -> bool:
    """Whether it is plain data, so that a worker's write to it is sure to be lost.

    False for proxies, shared memory and memory maps, through which a worker's writes do arrive, and for unknown types.
    """
    is_plain = type(value) in ATOMS or type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES
    return is_plain and not (
        is_a(value, memoryview) or is_a(value, ModuleType) or (arrays.is_array(value) and arrays.shares_memory(value))
    )


def _note(call: CheckedCall, writer: Visit, name: str) -> Problem:
    function = call.namer.name(writer.obj)
    message = f"the kernel will not see what `{function}` writes to `{name}`"
    note = f"each worker changes its own copy of `{name}`"
    advice = f"return the value from `{function}` instead, and collect the results of the call"
    return Problem("NB401", (name,), message, [*call.namer.parts(writer.path), name], (note,), advice)
