# 30 joblib calls in a loop; each task predicts with a fitted forest
# peer: unmarked
# needs: sklearn
# %% portable
import numpy as np
from sklearn.ensemble import RandomForestRegressor

FEATURES = np.random.default_rng(0).normal(size=(2000, 5))
FOREST = RandomForestRegressor(int(50 * SCALE), random_state=0).fit(FEATURES, FEATURES.sum(axis=1))


def shifted_mean(column, shift):
    return FOREST.predict(FEATURES[:200] + shift * (np.arange(5) == column)).mean()


# %%
from joblib import Parallel, delayed


def job():
    with Parallel(n_jobs=2) as parallel:
        return [parallel(delayed(shifted_mean)(column, n / 30) for column in range(5)) for n in range(30)]
