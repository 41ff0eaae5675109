"""NB401: a task writes to a global.

## What it does
Names each global that a worker saw its first task change (see `../look.py`). Where no worker can look, it names those
that the task's source assigns or appends to.

## Why is this bad?
Each worker changes its own copy, so the kernel's stays as it was.
"""

from __future__ import annotations

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import has_class, is_notebook_function, module_name, name_of, notebook
from nbsafe.guard.walk.paths import INITIALIZERS
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending import inspection

_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "pandas")


def notes_by_global(call: CheckedCall) -> dict[str, Problem]:
    """A note for each global that the task may turn out to change. They are made now, as the call is not kept.

    A note names the function that writes, if the source shows one, and else the first that reads. There is none for
    what an initializer or a set-up cell made, since nobody expects the kernel to see a change to that.
    """
    notes: dict[str, Problem] = {}
    for visit in call.found.functions:
        code, function = visit.obj.__code__, name_of(visit.obj)
        for name in (
            global_use(code).names if is_notebook_function(visit.obj) and visit.root not in INITIALIZERS else ()
        ):
            is_workers_own = name in call.pool.initializer.setters or inspection.is_bound_by_setup(name)
            if not is_workers_own and (name not in notes or name in changes(code).changed):
                message = f"the kernel will not see what `{function}` writes to `{name}`"
                note = f"each worker changes its own copy of `{name}`"
                advice = f"return the value from `{function}` instead, and collect the results of the call"
                notes[name] = Problem("NB401", message, ["task", function, name], [note], advice, subjects=[name])
    return notes


def from_source(call: CheckedCall) -> list[Problem]:
    """Notes for the globals that the task's source changes. This is for a call at which no worker can look."""
    lost = [name for name in call.found.writes().changed if _is_private_to_process(notebook().get(name))]
    return [note for name, note in notes_by_global(call).items() if name in lost] if lost else []


def _is_private_to_process(value: object) -> bool:
    """Whether it is plain data, so that a worker's write to it is sure to be lost.

    False for proxies, shared memory and memory maps, through which a worker's writes do arrive, and for unknown types.
    """
    is_shared = has_class(value, r"builtins\.(memoryview|module)$") or (
        arrays.is_array(value) and arrays.shares_memory(value)
    )
    return module_name(type(value)).partition(".")[0] in _PLAIN_PACKAGES and not is_shared
