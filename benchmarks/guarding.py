"""What `%load_ext nbsafe` costs a notebook in which all is well."""

import statistics
from pathlib import Path

from benchmarks.timing import medians, row
from tests.kernel import run_script

TASKS = """
import multiprocessing, time
from concurrent.futures import ProcessPoolExecutor
from operator import neg
from joblib import Parallel, delayed

def negate(x):
    return -x

numbers, spawn = range(10_000), multiprocessing.get_context("spawn")
workers = {workers}

def timed():
    started = time.perf_counter()
    results = {call}
    seconds = time.perf_counter() - started
    assert results == [-x for x in numbers]
    return seconds

timed()
"""
CALLS = {
    "joblib.Parallel": ("Parallel(n_jobs=2)", "workers(delayed(negate)(x) for x in numbers)"),
    "Pool.imap": ("spawn.Pool(2)", "list(workers.imap(neg, numbers))"),
    "ProcessPoolExecutor.submit": (
        "ProcessPoolExecutor(2, mp_context=spawn)",
        "[future.result() for future in [workers.submit(neg, x) for x in numbers]]",
    ),
}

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


def measure(folder: Path) -> list[dict]:
    rows = []
    for name, (workers, call) in CALLS.items():
        cell = TASKS.format(workers=workers, call=call)
        ours, theirs = medians(
            folder,
            {"ours": ["%load_ext nbsafe", cell], "theirs": [cell]},
            rounds=101 if name != "ProcessPoolExecutor.submit" else 21,
        )
        work = f"10,000 tiny tasks, {name}"
        rows.append(row(work, "without nbsafe", ours, theirs, "at most 5% more", ours <= 1.05 * theirs))
    for name, cell in KINDS_OF_CELL.items():
        scripts = [CELLS.format(first=first, cell=cell) for first in ("%load_ext nbsafe", "pass")]
        rounds = [[float(run_script(folder, script).split()[-1]) for script in scripts] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        rows.append(row(f"Running {name}", "without nbsafe", ours, theirs, "at most 2 ms more", ours - theirs <= 0.002))
    return rows
