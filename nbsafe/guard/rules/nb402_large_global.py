"""NB402: a very large global goes with every task.

## What it does
Weighs the globals that the library copies with each task or batch.

## Why is this bad?
Copying may take longer than the work.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.rules.advice import marking
from nbsafe.snapshot.pickling.arrays import is_array

LARGE_GLOBAL_BYTES = 50_000_000


def check(call: CheckedCall) -> Iterator[Problem]:
    """Adds up the large blocks in each global. joblib maps large arrays from a file, so there those do not count."""
    blocks = [
        (visit.nearest_global(), size)
        for visit, size in call.found.sizes
        if not (call.uses_joblibs_workers and is_array(visit.obj))
    ]
    for name, read in {read.key: read for read, _ in blocks if read}.items():
        size = sum(size for each, size in blocks if each and each.key == name)
        if size >= LARGE_GLOBAL_BYTES and read.parent:
            message = f"`{name}` ({size / 1e6:,.0f} MB) is copied again and again as the tasks go"
            advice = f"so that each worker gets it once, {marking(call, [read.parent]).text}"
            yield Problem("NB402", message, read.words(), ["copying it may take longer than the work"], advice)
