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
from nbsafe.tasks.kernel.host import Host

def timed(with_orders):
    Host.here().shell = get_ipython() if with_orders else None
    Host.here().revision += 1
    items = range({count})
    gc.collect()  # or a full collection comes every second round, and so always on one side
    start = time.perf_counter()
    results = list({call})
    seconds = time.perf_counter() - start
    assert results == [x * x for x in items]
    return seconds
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


def tiny_tasks(folder: Path, name: str) -> list[dict]:
    count, pool, call = WORK[name]
    with contextlib.closing(Kernel(folder)) as kernel:
        for cell in [*marked("\ndef square(x):\n    return x * x\n"), SETTINGS]:
            kernel.run(cell)
        kernel.run(f"pool = {pool}" + TIMED.format(count=count, call=call))
        turns = ["timed(True), timed(False)", "(timed(False), timed(True))[::-1]"]
        rounds = [kernel.value(turn) for turn in turns * (15 if "Dask" in name else 50)][2:]
    ours, theirs = paired(rounds)
    work, against = f"{count:,} tiny tasks, {name}", "the same, without settings or output"
    return [row(work, against, ours, theirs, "at most 10% more", ours <= 1.1 * theirs)]


PARTS = {
    part: partial(tiny_tasks, name=name) for part, name in zip(("imap", "submit", "joblib", "dask"), WORK, strict=True)
}
