"""NB401: a task writes to a global.

## What it does
Finds globals that a task changes and never reads.

## Why is this bad?
Each worker changes its own copy, so the kernel's stays as it was.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions.source.effects import changes
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    ATOMS,
    is_a,
    is_notebook_function,
    notebook,
)
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import INITIALIZERS

_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "pandas")


def check(case: Case) -> Iterator[Problem]:
    """Only for a global that the task never consults: one that it also reads is the worker's cache."""
    functions = [(function, visit) for function, visit in case.survey.functions if is_notebook_function(function)]
    consulted = set(case.pool.initialized)
    for function, visit in functions:
        if visit.trail.root in INITIALIZERS:
            continue
        for name in sorted(changes(function.__code__).changed - consulted):
            if _is_private_to_process(notebook().get(name)):
                writer = case.namer.name(function)
                yield Problem(
                    "NB401",
                    (name,),
                    f"the kernel will not see what `{writer}` writes to `{name}`",
                    [*case.namer.parts(visit.trail), name],
                    (f"each worker changes its own copy of `{name}`",),
                    f"return the value from `{writer}` instead, and collect the results of the call",
                )


def _is_private_to_process(value: Any) -> bool:
    """False for proxies, shared memory and memory maps, through which a worker's writes do arrive."""
    numpy = sys.modules.get("numpy")
    while numpy is not None and type(value) is numpy.ndarray:
        value = value.base
    is_shared = is_a(value, memoryview) or type(value).__name__ == "memmap"
    return type(value) in ATOMS or (type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES and not is_shared)
