# 200 joblib tasks that read a 100 MB array, which has just been made
# peer: unmarked
# needs: joblib
# %% portable
import numpy as np

FIELD = np.random.default_rng(0).random(int(12_500_000 * SCALE))


def sample(start):
    return FIELD[start::1000].mean()


# %%
from joblib import Parallel, delayed


def job():
    return Parallel(n_jobs=2)(delayed(sample)(start) for start in range(200))
