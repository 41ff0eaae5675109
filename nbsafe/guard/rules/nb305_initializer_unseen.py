"""NB305: tasks will not see what the initializer set.

## What it does
Finds globals that a pool's initializer sets and a task reads, when the library sends either function by value.

    def start():
        global MODEL
        MODEL = load()                    # sets it in the globals that came with `start`
    def task(x): return MODEL(x)          # reads those that came with `task`

## Why is this bad?
Each function then has its own copy of the globals, so the task reads the kernel's value and not the initializer's.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import name_of
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.walk.paths import INITIALIZERS


def check(call: CheckedCall) -> Iterator[Problem]:
    for read in call.found.reads:
        setter = call.pool.initializer.setters.get(read.key)
        if setter and read.parent and "cloudpickle" in (setter.way, read.way) and read.root not in INITIALIZERS:
            message = f"`{name_of(read.holder)}` will not see the `{read.key}` that `{name_of(setter.obj)}` sets"
            note = f"{call.route.call} sends each function with its own copy of the kernel's globals"
            yield Problem("NB305", message, read.words(), [note], marking(call, [setter, read.parent]))
