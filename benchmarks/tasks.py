"""What it costs a tiny task to take the kernel's settings along, and to be able to talk back."""

import contextlib
from functools import partial
from pathlib import Path

from benchmarks.timing import marked, paired, row
from tests.kernel import Kernel

SETTINGS = """
import concurrent.futures, gc, logging, multiprocessing, time, warnings
import distributed, joblib, matplotlib, numpy, pandas

logging.basicConfig(level=logging.INFO)
matplotlib.rcParams["figure.figsize"] = (3, 2)
pandas.set_option("display.precision", 3)
warnings.filterwarnings("error", category=RuntimeWarning)
spawn = multiprocessing.get_context("spawn")
"""
TIMED = """
def timed():
    items = range({count})
    gc.collect()  # or a full collection comes every second round, and so always on one side
    start = time.perf_counter()
    results = list({call})
    seconds = time.perf_counter() - start
    assert results == [x * x for x in items]
    return seconds
"""
SWITCH = """
from nbsafe.tasks.kernel.host import Host

def timed_with(orders):
    Host.here().shell = get_ipython() if orders else None
    Host.here().revision += 1
    return timed()
"""
CLIENT = (
    "distributed.Client(n_workers=2, threads_per_worker=1, host='127.0.0.1', dashboard_address=None, silence_logs=40)"
)
# For each: the number of tasks, what makes the pool, and the call.
WORK = {
    "Pool.imap": (10_000, "spawn.Pool(2)", "pool.imap(square, items)"),
    "ProcessPoolExecutor.submit": (
        3_000,
        "concurrent.futures.ProcessPoolExecutor(2, spawn)",
        "future.result() for future in [pool.submit(square, x) for x in items]",
    ),
    "joblib.Parallel": (10_000, "joblib.Parallel(2)", "pool(joblib.delayed(square)(x) for x in items)"),
    "Dask's Client.map": (500, CLIENT, "pool.gather(pool.map(square, items, pure=False))"),
}
NAMES = dict(zip(("imap", "submit", "joblib", "dask"), WORK, strict=True))


def cells_for(name: str) -> list[str]:
    count, pool, call = WORK[name]
    timed = f"pool = {pool}" + TIMED.format(count=count, call=call) + "timed()"
    return [*marked("\ndef square(x):\n    return x * x\n"), SETTINGS, timed]


def tiny_tasks(folder: Path, name: str) -> list[dict]:
    with contextlib.closing(Kernel(folder)) as kernel:
        for cell in [*cells_for(name), SWITCH]:
            kernel.run(cell)
        turns = ["timed_with(True), timed_with(False)", "(timed_with(False), timed_with(True))[::-1]"]
        rounds = [kernel.value(turn) for turn in turns * (15 if "Dask" in name else 50)][2:]
    ours, theirs = paired(rounds)
    work, against = f"{WORK[name][0]:,} tiny tasks, {name}", "the same, without settings or output"
    return [row(work, against, ours, theirs, "at most 10% more", ours <= 1.1 * theirs)]


PARTS = {part: partial(tiny_tasks, name=name) for part, name in NAMES.items()}
