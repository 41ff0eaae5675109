"""Notes about calls that work, but probably not as the user expects (NB401, NB402)."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbsafe.guard.code import changes
from nbsafe.guard.objects import ATOMS, is_a, is_notebook_function, notebook
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.survey import INITIALIZERS, Visit, Way
from nbsafe.guard.trail import Trail

LARGE_GLOBAL_BYTES = 50_000_000
_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "pandas")


def lost_writes(case: Case) -> Iterator[Problem]:
    """Only for a global that the task never consults: one that it also reads is the worker's cache."""
    functions = [(function, visit) for function, visit in case.survey.functions if is_notebook_function(function)]
    consulted = set(case.pool.initialized).union(*(changes(function.__code__).consulted for function, _ in functions))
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


def large_globals(case: Case) -> Iterator[Problem]:
    if case.route.starts_process:  # then it goes once
        return
    sizes: Counter[str] = Counter()
    trails: dict[str, Trail] = {}
    for visit, size in case.survey.sizes:
        if _is_copied_each_time(case, visit) and (trail := _global_that_holds(visit.trail)):
            sizes[str(trail.key)] += size
            trails[str(trail.key)] = trail
    for name, size in sizes.items():
        if size >= LARGE_GLOBAL_BYTES:
            if case.route.pickler == "dask":
                advice = f"send it once with `client.scatter({name})`, and pass what that returns as an argument"
            else:
                advice = "put `%%portable` at the top of the task's cell, so that each worker gets it once"
            message = f"`{name}` ({size / 1e6:,.0f} MB) is copied again and again as the tasks go"
            note = "copying it may take longer than the work"
            yield Problem("NB402", (name,), message, case.namer.parts(trails[name]), (note,), advice)


def _is_copied_each_time(case: Case, visit: Visit) -> bool:
    if visit.way is Way.CARRIED:  # local workers read it from one temporary file
        return case.route.pickler == "dask" and not visit.if_marked
    is_memory_mapped = case.route.call.startswith("joblib") and type(visit.trail.obj).__module__ == "numpy"
    return visit.way is Way.CLOUDPICKLE and (case.route.pickler == "dask" or not is_memory_mapped)


def _global_that_holds(trail: Trail) -> Trail | None:
    steps = (step for step in trail.upwards() if step.step == "name" and notebook().get(str(step.key)) is step.obj)
    return next(steps, None)
