"""NB402: a very large global goes with every task.

## What it does
Weighs the globals that the library copies with each task or batch.

## Why is this bad?
Copying may take longer than the work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    notebook,
)
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.survey import Visit
from nbsafe.guard.walk.trail import Trail

LARGE_GLOBAL_BYTES = 50_000_000


def check(case: Case) -> Iterator[Problem]:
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
                reader = trails[name].parent or trails[name]
                advice = f"so that each worker gets it once, {marking(case, [(reader.obj, reader)]).help}"
            message = f"`{name}` ({size / 1e6:,.0f} MB) is copied again and again as the tasks go"
            note = "copying it may take longer than the work"
            yield Problem("NB402", (name,), message, case.namer.parts(trails[name]), (note,), advice)


def _is_copied_each_time(case: Case, visit: Visit) -> bool:
    if visit.means == "carried":  # local workers read it from one temporary file
        return case.route.pickler == "dask" and not visit.if_marked
    is_memory_mapped = case.route.call.startswith("joblib") and type(visit.trail.obj).__module__ == "numpy"
    return visit.means == "cloudpickle" and (case.route.pickler == "dask" or not is_memory_mapped)


def _global_that_holds(trail: Trail) -> Trail | None:
    steps = (step for step in trail.upwards() if step.step == "name" and notebook().get(str(step.key)) is step.obj)
    return next(steps, None)
