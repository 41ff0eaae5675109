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
from nbsafe.guard.objects import notebook
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.walk.findings import INITIALIZERS


def check(call: CheckedCall) -> Iterator[Problem]:
    for read in call.found.reads:
        setter = call.pool.initializer.setters.get(read.name)
        if setter is None or read.reader is None or read.path.root in INITIALIZERS:
            continue
        if setter.has_own_copy or read.way == "cloudpickle":
            reader = call.namer.name(read.reader)
            remedy = marking(call, [(setter.function, None), (read.reader, read.path.parent)], new_pool=True)
            message = f"`{reader}` will not see the `{read.name}` that `{call.namer.name(setter.function)}` sets"
            instead = "the kernel's value instead" if read.name in notebook() else "no such name"
            note = f"{call.route.call} sends each function with globals of its own, so `{reader}` finds {instead}"
            path = call.namer.parts(read.path)
            yield Problem("NB305", (read.name,), message, path, (note,), remedy.help, remedy.places, remedy)
