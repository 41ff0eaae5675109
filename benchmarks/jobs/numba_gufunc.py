# A gufunc as the task, 100 times, on warm joblib workers
# peer: unmarked
# needs: joblib numba
# %% portable
from numba import guvectorize


@guvectorize(["f8[:], f8, f8[:]"], "(n),()->(n)")
def ewma(series, alpha, out):
    out[0] = series[0]
    for i in range(1, len(series)):
        out[i] = alpha * series[i] + (1 - alpha) * out[i - 1]


# %%
import numpy as np
from joblib import Parallel, delayed

blocks = np.random.default_rng(0).normal(size=(int(100 * SCALE), 10, 250))


def job():
    return [each.sum() for each in Parallel(n_jobs=2)(delayed(ewma)(block, 0.1) for block in blocks)]


prepare = job
