# Two new joblib workers run a numba pipeline that the kernel has compiled
# peer: unmarked
# needs: joblib numba
# %% portable
import numpy as np
from numba import njit


@njit
def despike(signal):
    centre = np.median(signal)
    spread = np.median(np.abs(signal - centre))
    return np.where(np.abs(signal - centre) > 6 * spread, centre, signal)


@njit
def smooth(signal, width):
    return np.convolve(signal, np.hanning(width) / np.hanning(width).sum())[width:-width]


@njit
def peaks(signal, most):
    slope = np.diff(signal)
    found = np.nonzero((slope[:-1] > 0) & (slope[1:] <= 0))[0] + 1
    return np.sort(found[np.argsort(-signal[found])[:most]])


@njit
def describe(gaps):
    counts, _ = np.histogram(gaps, 8)
    return np.concatenate((np.percentile(gaps, np.array([25.0, 50.0, 75.0])), counts / counts.sum()))


@njit
def pipeline(signal):
    return describe(np.diff(peaks(smooth(despike(signal), 15), 50)).astype(np.float64))


# %%
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

signals = np.random.default_rng(0).normal(size=(8, int(5000 * SCALE)))


def prepare():
    pipeline(signals[0])
    get_reusable_executor(reuse=True).shutdown(wait=True)


def job():
    return Parallel(n_jobs=2)(delayed(pipeline)(signal) for signal in signals)
