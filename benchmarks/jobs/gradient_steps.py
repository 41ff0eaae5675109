# 100 gradient steps on a forked pool, each of which reads a 16 MB array
# peer: unmarked
# %% portable
import numpy as np

FEATURES = np.random.default_rng(0).normal(size=(int(40_000 * SCALE), 50))
TARGET = FEATURES @ np.arange(50)


def gradient(part, weights):
    rows = FEATURES[part::4]
    return np.einsum("ij,i", rows, np.einsum("ij,j", rows, weights) - TARGET[part::4])


# %%
import multiprocessing


def job():
    weights = np.zeros(50)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for _ in range(100):
            weights -= 0.1 * sum(pool.starmap(gradient, [(part, weights) for part in range(4)])) / len(FEATURES)
    return weights
