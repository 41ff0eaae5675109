"""NB305: tasks will not see what the initializer set.

## What it does
Finds globals that a pool's initializer sets and a task reads, when the library sends either function by value.

## Why is this bad?
Each function then has its own copy of the globals, so the task reads the kernel's value and not the initializer's.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    notebook,
)
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import INITIALIZERS


def check(case: Case) -> Iterator[Problem]:
    for read in case.survey.reads:
        setter = case.pool.initialized.get(read.name)
        if setter is None or read.reader is None or read.trail.root in INITIALIZERS:
            continue
        if not setter.has_own_copy and read.means != "cloudpickle":
            continue
        reader = case.namer.name(read.reader)
        remedy = marking(case, [(setter.function, None), (read.reader, read.trail.parent)], new_pool=True)
        instead = "the kernel's value instead" if read.name in notebook() else "no such name"
        yield Problem(
            "NB305",
            (read.name,),
            f"`{reader}` will not see the `{read.name}` that `{case.namer.name(setter.function)}` sets",
            case.namer.parts(read.trail),
            (f"{case.route.call} sends each function with globals of its own, so `{reader}` finds {instead}",),
            remedy.help,
            remedy.places,
            remedy,
        )
