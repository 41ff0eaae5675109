"""NB402: a very large global goes with every task.

## What it does
Weighs the globals that the library copies with each task or batch.

## Why is this bad?
Copying may take longer than the work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.walk.findings import Visit
from nbsafe.guard.walk.paths import ObjectPath

LARGE_GLOBAL_BYTES = 50_000_000


def check(call: CheckedCall) -> Iterator[Problem]:
    if call.route.starts_process:  # then it goes once
        return
    sizes: Counter[str] = Counter()
    paths: dict[str, ObjectPath] = {}
    for visit, size in call.found.sizes:
        if _is_copied_each_time(call, visit) and (path := visit.path.nearest_global()):
            sizes[str(path.key)] += size
            paths[str(path.key)] = path
    for name, size in sizes.items():
        if size < LARGE_GLOBAL_BYTES:
            continue
        reader = paths[name].parent or paths[name]
        advice = f"so that each worker gets it once, {marking(call, [(reader.obj, reader)]).help}"
        message = f"`{name}` ({size / 1e6:,.0f} MB) is copied again and again as the tasks go"
        note = "copying it may take longer than the work"
        yield Problem("NB402", (name,), message, call.namer.parts(paths[name]), (note,), advice)


def _is_copied_each_time(call: CheckedCall, visit: Visit) -> bool:
    """Whether this block of data is pickled again for each task or batch, as cloudpickle does with globals.

    A portable task's globals go to each worker once, and joblib maps large arrays from a file.
    """
    is_memory_mapped = call.route.call.startswith("joblib") and type(visit.obj).__module__ == "numpy"
    return visit.way == "cloudpickle" and (call.route.pickler == "dask" or not is_memory_mapped)
