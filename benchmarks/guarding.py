"""What `%load_ext nbsafe` costs a notebook in which all is well."""

import statistics
from functools import partial
from pathlib import Path

from benchmarks.timing import paired, row, side_by_side
from tests.kernel import run_script

# Both sides run in one kernel, since two kernels that are alike can differ by more than the target.
TASKS = """
import multiprocessing, statistics, time
from concurrent.futures import ProcessPoolExecutor
from operator import neg
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

def negate(x):
    return -x

numbers, spawn = range(10_000), multiprocessing.get_context("spawn")

def once(workers):
    started = time.perf_counter()
    results = {call}
    seconds = time.perf_counter() - started
    assert results == [-x for x in numbers]
    return seconds

def with_new_workers():
    with {workers} as workers:
        seconds = [once(workers) for _ in range(1 + {repeats})]
    get_reusable_executor().shutdown(wait=True)
    return statistics.median(seconds[1:])

def timed():
    get_ipython().run_line_magic("load_ext", "nbsafe")
    ours = with_new_workers()
    get_ipython().run_line_magic("unload_ext", "nbsafe")
    return ours, with_new_workers()
"""
CALLS = {
    "joblib.Parallel": ("Parallel(n_jobs=2)", "workers(delayed(negate)(x) for x in numbers)"),
    "Pool.imap": ("spawn.Pool(2)", "list(workers.imap(neg, numbers))"),
    "ProcessPoolExecutor.submit": (
        "ProcessPoolExecutor(2, mp_context=spawn)",
        "[future.result() for future in [workers.submit(neg, x) for x in numbers]]",
    ),
}
NAMES = dict(zip(("joblib", "imap", "submit"), CALLS, strict=True))

CELLS = """
import statistics, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell({first!r}).raise_error()
seconds = []
for number in range(300):
    started = time.perf_counter()
    shell.run_cell({cell!r}.replace("NUMBER", str(number)), store_history=True).raise_error()
    seconds.append(time.perf_counter() - started)
    assert shell.user_ns["total"] == 3 * number
print(statistics.median(seconds))
"""
ORDINARY = """
import math

def scaled(values, factor):
    return [factor * value for value in values]

class Sample:
    sizes = {"small": 1, "large": 2}

total = math.fsum(scaled(Sample.sizes.values(), NUMBER))
"""
KINDS_OF_CELL = {
    "an ordinary cell": ORDINARY,
    "a cell that the guard reads first": ORDINARY + "if not total + 1:\n    Parallel(n_jobs=2)(tasks)\n",
}


def tasks_cell(name: str) -> str:
    workers, call = CALLS[name]
    return TASKS.format(workers=workers, call=call, repeats=1 if "submit" in name else 7)


def tiny_tasks(folder: Path, name: str) -> list[dict]:
    [rounds] = side_by_side(folder, {"both": [tasks_cell(name)]}, rounds=11).values()
    ours, theirs = paired(rounds)
    return [row(f"10,000 tiny tasks, {name}", "without nbsafe", ours, theirs, "at most 5% more", ours <= 1.05 * theirs)]


def cells(folder: Path) -> list[dict]:
    rows = []
    for name, cell in KINDS_OF_CELL.items():
        scripts = [CELLS.format(first=first, cell=cell) for first in ("%load_ext nbsafe", "pass")]
        rounds = [[float(run_script(folder, script).split()[-1]) for script in scripts] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        rows.append(row(f"Running {name}", "without nbsafe", ours, theirs, "at most 2 ms more", ours - theirs <= 0.002))
    return rows


PARTS = {
    **{part: partial(tiny_tasks, name=name) for part, name in NAMES.items()},
    "cells": cells,
}
