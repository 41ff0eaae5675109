"""How long workers take to answer with numba code that the kernel has compiled already."""

import statistics
from pathlib import Path

from benchmarks.timing import marked, medians, row, side_by_side

PIPELINE = """
import numpy as np
from numba import njit

@njit{options}
def despike(signal):
    centre = np.median(signal)
    spread = np.median(np.abs(signal - centre))
    return np.where(np.abs(signal - centre) > 6 * spread, centre, signal)

@njit{options}
def smooth(signal, width):
    return np.convolve(signal, np.hanning(width) / np.hanning(width).sum())[width:-width]

@njit{options}
def peaks(signal, most):
    slope = np.diff(signal)
    found = np.nonzero((slope[:-1] > 0) & (slope[1:] <= 0))[0] + 1
    return np.sort(found[np.argsort(-signal[found])[:most]])

@njit{options}
def describe(gaps):
    counts, _ = np.histogram(gaps, 8)
    return np.concatenate((np.percentile(gaps, np.array([25.0, 50.0, 75.0])), counts / counts.sum()))

@njit{options}
def pipeline(signal):
    return describe(np.diff(peaks(smooth(despike(signal), 15), 50)).astype(np.float64))

def run(signal):
    return pipeline(signal)
"""
# Tasks call `run`, which goes by name. numba would send its own function by value, and leave its cache behind.
TRIVIAL = """
from numba import njit

@njit(cache=True)
def pipeline(signal):
    return signal[0]

def run(signal):
    return pipeline(signal)
"""
NEW_WORKERS = """
import os, tempfile, time
import numpy as np
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

def task(function, signal, meeting):
    from numba.core import event

    with event.install_recorder("numba:compile") as compiled:
        result = function(signal)
    open(os.path.join(meeting, str(os.getpid())), "w").close()
    while len(os.listdir(meeting)) < 2:  # or else the quicker worker would take both tasks
        time.sleep(0.002)
    return result, len(compiled.buffer) // 2

def timed():
    signals = np.random.default_rng(0).normal(size=(2, 5000))
    expected = [run(signal) for signal in signals]
    meeting = tempfile.mkdtemp(dir=".")
    start = time.perf_counter()
    answers = Parallel(n_jobs=2)(delayed(task)(run, signal, meeting) for signal in signals)
    seconds = time.perf_counter() - start
    get_reusable_executor(reuse=True).shutdown(wait=True)
    np.testing.assert_array_equal([result for result, _ in answers], expected)
    return seconds, sum(count for _, count in answers)
"""
GUFUNC = """
from numba import guvectorize

@guvectorize(["f8[:], f8, f8[:]"], "(n),()->(n)")
def ewma(series, alpha, out):
    out[0] = series[0]
    for i in range(1, len(series)):
        out[i] = alpha * series[i] + (1 - alpha) * out[i - 1]
"""
WARM_WORKERS = """
import time
import numpy as np
from joblib import Parallel, delayed

blocks = np.random.default_rng(0).normal(size=(100, 10, 250))

def timed():
    start = time.perf_counter()
    results = Parallel(n_jobs=2)(delayed(ewma)(block, 0.1) for block in blocks)
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(results, ewma(blocks, 0.1))
    return seconds

timed()
"""
PORTABLE_PIPELINE = [*marked(PIPELINE.format(options="")), NEW_WORKERS]
PORTABLE_GUFUNC = [*marked(GUFUNC), WARM_WORKERS]


def new_workers(folder: Path) -> list[dict]:
    (folder / "trivial.py").write_text(TRIVIAL, encoding="utf-8")
    (folder / "cached.py").write_text(PIPELINE.format(options="(cache=True)"), encoding="utf-8")
    source = PIPELINE.format(options="")
    results = side_by_side(
        folder,
        {
            "ours": PORTABLE_PIPELINE,
            "unmarked": [source, NEW_WORKERS],
            "trivial": ["from trivial import run", NEW_WORKERS],
            "cached": ["from cached import run", NEW_WORKERS],
        },
        rounds=3,
    )
    ours, unmarked, trivial, cached = (statistics.median(seconds for seconds, _ in each) for each in results.values())
    compilations = sum(count for _, count in results["ours"])
    assert not any(count for _, count in results["trivial"] + results["cached"]), "a peer did not use its cache"
    work = "two new joblib workers, a numba pipeline that the kernel has compiled"
    return [
        row(
            work,
            "the same, unmarked",
            ours,
            unmarked,
            "10 times faster, and no compilation in a worker",
            10 * ours <= unmarked and compilations == 0,
        ),
        row(
            work,
            "workers that load one trivial function from numba's own cache",
            ours,
            trivial,
            "at most 1.5 times as long",
            ours <= 1.5 * trivial,
        ),
        row(work, "a real module with cache=True", ours, cached, "none: a peer", True),
    ]


def gufunc_tasks(folder: Path) -> list[dict]:
    ours, unmarked = medians(folder, {"ours": PORTABLE_GUFUNC, "unmarked": [GUFUNC, WARM_WORKERS]}, 3)
    work = "a gufunc as the task, 100 times, warm joblib workers"
    return [row(work, "the same, unmarked", ours, unmarked, "10 times faster", 10 * ours <= unmarked)]


PARTS = {"pipeline": new_workers, "gufunc": gufunc_tasks}
